"""The CPU time from an agent's request body to its token ids: on the first turn, and on the next.

    python -m tests.bench.prompts [--json FILE] [--template FILE]

The conversation is a coding agent's: a system prompt, a dozen tools, and one call and result a turn. The
results are the source of Python's standard library. The baseline is what a server built on transformers
does: `json.loads`, then `apply_chat_template` on the whole conversation. The last column is for
an agent whose turns all came from this server, which then puts their sampled ids into the prompt.
"""

import argparse
import inspect
import json
import time
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from tests.support.hub import THINKING_MODEL, load_tokenizer
from thinkroute import Options, ToolCall, Turn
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

    def answer(body, caller):
        """All that the server does for a prompt whose reply it will remember."""
        asked = replace(CHAT.read(body).request, caller=caller)
        rendered = renderer.render(asked, CONTEXT)
        return asked, rendered, renderer.awaited(rendered, "", asked, CONTEXT)

    def returned(turns):
        """The cheapest of a loop's last turns."""
        caller, times = str(next(callers)), []
        for number in range(turns + 1):
            spent, (asked, rendered, awaited) = timed(answer, conversation(number), caller)
            if rendered.exact_turns != number:
                raise SystemExit(f"{rendered.exact_turns} of {number} turns kept their ids")
            message = CHAT.read(conversation(number + 1)).request.messages[-2]
            [call] = message.tool_calls
            text = f'{{"name": "{call.name}", "arguments": {call.arguments}}}'
            text = f"<think>\n{message.reasoning}\n</think>\n\n<tool_call>\n{text}\n</tool_call><|im_end|>"
            made = ToolCall(index=0, id=call.id, name=call.name, arguments=call.arguments, status="ok")
            turn = Turn(reasoning=message.reasoning, tool_calls=[made], finish="stop")
            ids = tokenizer.encode(text, add_special_tokens=False)
            times.append(spent + timed(renderer.remember, asked, awaited, Options(), ids, turn)[0])
        return min(times[-REPEATS:])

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
        yield {"turns": turns, "tokens": len(ids), **best, "returned": returned(turns)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of SmolLM3's")
    options = parser.parse_args()
    template = options.template and options.template.read_text(encoding="utf-8")
    rows = list(measure(load_tokenizer(THINKING_MODEL), template))
    print("| Turns | Tokens | transformers, ms | First turn, ms | Next turn, ms | With sampled ids, ms |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        figures = [row["transformers"], row["first"], row["next"], row["returned"]]
        print(f"| {row['turns']} | {row['tokens']:,} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
