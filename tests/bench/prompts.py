"""The CPU time from an agent's request body to its token ids: on the first turn, and on the next.

    python -m tests.bench.prompts [--json FILE] [--template FILE]

The conversation is a coding agent's: a system prompt, a dozen tools, and one call and result a turn. The
results are the source of Python's standard library. The baseline is what a server built on transformers
does: `json.loads`, then `apply_chat_template` on the whole conversation.
"""

import argparse
import inspect
import json
import time
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from tests.support.hub import THINKING_MODEL, load_tokenizer
from thinkroute.router.adapters import CHAT
from thinkroute.router.prompts.renderer import Renderer

TURNS = (20, 50, 100, 200)
RESULT_CHARACTERS = 2000
REPEATS = 7
CONTEXT = 262_144

LIBRARY = Path(inspect.__file__).parent
SOURCE = "".join(
    (LIBRARY / f"{name}.py").read_text(encoding="utf-8")
    for name in ("argparse", "inspect", "tarfile", "typing", "difflib")
)
VERBS = ("read", "write", "edit", "list", "find", "grep", "move", "copy", "run", "test", "diff", "undo")


def tool(verb, description):
    keys = {
        "path": {"type": "string", "description": "The file's path, from the project's root."},
        "offset": {"type": "integer", "description": "The first line, counted from 1."},
        "limit": {"type": "integer", "description": "How many lines at most."},
        "mode": {"type": "string", "enum": ["text", "binary"], "description": "How to treat the file."},
    }
    parameters = {"type": "object", "properties": keys, "required": ["path"]}
    return {
        "type": "function",
        "function": {"name": verb, "description": description, "parameters": parameters},
    }


def conversation(turns):
    """The body of a Chat Completions request, after so many calls."""
    guide = inspect.getdoc(inspect) + inspect.getdoc(argparse) + inspect.getdoc(json)
    messages = [{"role": "system", "content": guide}, {"role": "user", "content": "Why do the tests fail?"}]
    for n in range(turns):
        arguments = json.dumps({"path": f"lib/module_{n}.py", "offset": n * 60, "limit": 60})
        call = {
            "id": f"call_{n:04}",
            "type": "function",
            "function": {"name": "read", "arguments": arguments},
        }
        thought = f"Part {n} didn't show the cause. The traceback points further on, so I'll read the next."
        result = SOURCE[n * RESULT_CHARACTERS : (n + 1) * RESULT_CHARACTERS]
        messages += [
            {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    tools = [tool(verb, guide[n * 400 : (n + 1) * 400]) for n, verb in enumerate(VERBS)]
    return json.dumps({"model": "m", "messages": messages, "tools": tools}).encode()


def timed(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return (time.process_time() - start) * 1000, result


def measure(tokenizer, template):
    renderer, callers = Renderer(tokenizer, name="m", chat_template=template), count()

    decode = tokenizer.backend_tokenizer.decode

    def ours(body, caller):
        return renderer.render(replace(CHAT.read(body).request, caller=caller), CONTEXT).ids

    def baseline(body):
        asked = json.loads(body)
        for message in asked["messages"]:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return tokenizer.apply_chat_template(
            asked["messages"], tools=asked["tools"], chat_template=template, add_generation_prompt=True
        )

    for turns in TURNS:
        before, body = conversation(turns - 1), conversation(turns)
        times = []
        for _ in range(REPEATS):
            first, expected = timed(ours, body, str(next(callers)))
            caller = str(next(callers))
            ours(before, caller)
            following, ids = timed(ours, body, caller)
            if not ids == expected == tokenizer.encode(decode(ids, False), add_special_tokens=False):
                raise SystemExit(f"wrong ids after {turns} turns")
            times.append((timed(baseline, body)[0], first, following))
        best = dict(zip(("transformers", "first", "next"), map(min, zip(*times, strict=True)), strict=True))
        yield {"turns": turns, "tokens": len(ids), **best}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of SmolLM3's")
    options = parser.parse_args()
    template = options.template and options.template.read_text(encoding="utf-8")
    rows = list(measure(load_tokenizer(THINKING_MODEL), template))
    print("| Turns | Tokens | transformers, ms | First turn, ms | Next turn, ms | transformers ÷ next |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        figures = [row["transformers"], row["first"], row["next"], row["transformers"] / row["next"]]
        print(f"| {row['turns']} | {row['tokens']:,} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
