"""The outputs that the parser benchmarks feed, and how a run is timed."""

import inspect
import json
import time
from pydoc_data.topics import topics
from typing import NamedTuple

from transformers import AutoTokenizer

from tests.support.parsing import token_texts
from tests.support.writing import prompt_of, write_turn
from thinkroute.actors import get_dialect

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"The {name} tool.",
            "parameters": {"type": "object", "properties": {key: {"type": "string"} for key in keys}},
        },
    }
    for name, keys in (("write_file", ("path", "content")), ("read_file", ("path",)))
]
KINDS = {"plain": "qwen3", "tools": "qwen3", "json": "qwen3", "xml": "qwen3_coder"}
# Generated text repeats itself, which could flatter us. These take theirs from Python's own files.
KINDS |= {"manual": "qwen3", "source": "qwen3"}


class Workload(NamedTuple):
    dialect: str
    prompt: str
    prompt_ids: list[int]
    tools: list[dict] | None
    ids: list[int]
    texts: list[str]
    expected: tuple

    def check(self, reasoning, content, calls):
        """Whitespace around a part is left out, since the parsers differ on it by design."""
        calls = [(name, json.loads(text) if isinstance(text, str) else text) for name, text in calls]
        if ((reasoning or "").strip(), (content or "").strip(), calls) != self.expected:
            raise SystemExit(f"wrong result on a {self.dialect} workload")


def load_tokenizer():
    return AutoTokenizer.from_pretrained(TOKENIZER, clean_up_tokenization_spaces=False)


def prose(tokens, first=0):
    line = "{0}. We check whether x < {1} holds, and then carry the remainder over to the next step."
    return "\n".join(line.format(n, n * 7 % 100) for n in range(first, first + tokens // 23))


def code(tokens):
    function = (
        "def step_{0}(items, limit={0}):\n"
        '    seen = {{"name": "step {0}", "count": 0}}\n'
        "    for item in items:\n"
        "        if item.size < limit:\n"
        "            seen['count'] += 1\n"
        "    return seen\n\n"
    )
    return "".join(function.format(n) for n in range(tokens // 54)).strip()


def beginning(tokenizer, text, tokens):
    return tokenizer.backend_tokenizer.decode(tokenizer.encode(text[: tokens * 8])[:tokens]).strip()


def workload(tokenizer, kind, tokens, dialect=None):
    """`plain`, `tools` and `manual` are half reasoning and half answer. The rest write a file in one call."""
    dialect = dialect or KINDS[kind]
    if kind in ("plain", "tools"):
        reasoning, content, calls = prose(tokens // 2), prose(tokens // 2, first=500), []
    elif kind == "manual":
        manual = "\n".join(topics.values())
        reasoning, content = (beginning(tokenizer, manual[start:], tokens // 2) for start in (0, 200_000))
        calls = []
    else:
        source = (
            beginning(tokenizer, inspect.getsource(inspect), tokens) if kind == "source" else code(tokens)
        )
        reasoning, content = "I will write the file.", ""
        calls = [("write_file", {"path": "steps.py", "content": source})]
    think = get_dialect(dialect).think
    opener = think.open if think else ""
    output = write_turn(dialect, f"{reasoning}\n", f"\n\n{content}", calls).removeprefix(opener)
    prompt = prompt_of(dialect) + opener + "\n"
    ids = tokenizer.encode(output, add_special_tokens=False)
    return Workload(
        dialect,
        prompt,
        tokenizer.encode(prompt, add_special_tokens=False),
        None if kind == "plain" else TOOLS,
        ids,
        token_texts(tokenizer, ids),
        (reasoning if think else "", content, calls),
    )


def best_times(runs, rounds, patience=3.0):
    """The least CPU time of each run. They take turns, so that a busy spell hits all alike.

    A turn repeats its run for 10 ms, so that a short one isn't timed only on the caches that
    another has left cold. A run that has used `patience` seconds gets no more turns.
    """
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            turn = []
            while sum(turn) < 0.01 and sum(times[name]) < patience:
                start = time.process_time()
                run()
                turn.append(time.process_time() - start)
            times[name] += turn
    return {name: min(seconds) for name, seconds in times.items()}
