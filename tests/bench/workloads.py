"""The outputs that the parser benchmarks feed, and how a run is timed."""

import inspect
import json
import time
from pydoc_data.topics import topics
from statistics import median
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
FRAMING_TOKENS = 36
KINDS = {"plain": "qwen3", "tools": "qwen3", "json": "qwen3", "xml": "qwen3_coder"}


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


def beginning(tokenizer, text, tokens):
    return tokenizer.backend_tokenizer.decode(tokenizer.encode(text[: tokens * 8])[:tokens]).strip()


def workload(tokenizer, kind, tokens, dialect=None):
    """An output of about `tokens` tokens, framing included. Its text is from Python's own files.

    `plain` and `tools` are half reasoning and half answer, from the reference manual, without and with
    tools. `json` and `xml` think for a sentence, and write a part of `inspect.py` to a file in one call.
    """
    dialect = dialect or KINDS[kind]
    if kind in ("plain", "tools"):
        manual = "\n".join(topics.values())
        reasoning, content = (beginning(tokenizer, manual[start:], tokens // 2) for start in (0, 200_000))
        calls = []
    else:
        reasoning, content = "I will write the file.", ""
        code = inspect.getsource(inspect)
        source = beginning(tokenizer, code[code.index("def ismodule") :], tokens - FRAMING_TOKENS)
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
    another has left cold. Its median counts, since a virtual machine's clock can miss a short run.
    A run that has used `patience` seconds gets no more turns.
    """
    times, used = {name: [] for name in runs}, dict.fromkeys(runs, 0.0)
    for _ in range(rounds):
        for name, run in runs.items():
            if used[name] >= patience:
                continue
            turn = []
            while sum(turn) < 0.01:
                start = time.process_time()
                run()
                turn.append(time.process_time() - start)
            times[name].append(median(turn))
            used[name] += sum(turn)
    return {name: min(seconds) for name, seconds in times.items()}
