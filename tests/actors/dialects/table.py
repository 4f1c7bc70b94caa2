"""Writes the table in docs/dialects.md: `python -m tests.actors.dialects.table`."""

import re
from pathlib import Path

from thinkroute.actors import dialect_names, get_dialect

PAGE = Path(__file__).parents[3] / "docs/dialects.md"

_CONFIRMED = """
    apertus cohere_command4 deepseek_r1 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 functiongemma
    gemma4 gigachat3 glm45 glm47 gpt_oss granite granite33 granite4 granite_20b_fc hunyuan_a13b inkling
    internlm kimi_k2 kimi_k3 lfm2 ling3 llama3_json llama4 llama4_pythonic minicpm5 minimax_m2 minimax_m3
    mistral muse nemotron3 olmo3 phi4_mini_json plain poolside_v1 pythonic qwen3 qwen3_coder seed_oss
    solar_open spark25 xlam
"""
CONFIRMED = set(_CONFIRMED.split())
"""The dialects that are detected for a real template, which `test_corpus.py` checks."""


def row(name):
    dialect = get_dialect(name)
    mark = "" if name in CONFIRMED else "†"
    names = ", ".join([f"`{name}`{mark}", *(f"`{alias}`" for alias in dialect.aliases)])
    return [names, dialect.models, "" if dialect.start == "undecided" else dialect.start]


def page():
    head = ["Dialect", "Models", "Starts in"]
    rows = [head, ["---"] * len(head), *map(row, dialect_names())]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return re.sub(
        r"(?m)^\| Dialect .*\n(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"), count=1
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
