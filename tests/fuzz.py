"""Coverage-guided fuzzing of the parser in every dialect: `make fuzz`.

An input chooses a dialect, options, a prompt, a finish reason and an output in chunks. No output may
raise, the events must be in order, and the turn must not depend on the chunks. Replay a finding with
`python -m tests.fuzz FILE`.
"""

import sys
from functools import cache

import atheris

with atheris.instrument_imports(include=["thinkroute.actors.parser"]):
    from thinkroute.actors import dialect_names, get_dialect, parse

from tests.support.parsing import even_chunks, streamed
from tests.support.writing import CALLS, SAMPLE, prompt_of, tools_for
from thinkroute.actors.dialects.steering import markers
from thinkroute.schemas import Options

NAMES = dialect_names()
TOOLS = tools_for(SAMPLE)
WORDS = ["get", "now", "city", "tags", "item", "name", "arguments", "input", "final", "analysis", "word"]
WORDS += [
    "\n\n",
    "\n```\n",
    "~~~",
    "\u2003",
    "é",
    "🎉",
    '\\"',
    "\\u00",
    "\\ud83d",
    "NaN",
    "1e999",
    "None",
    "'''",
]


@cache
def pieces_of(name):
    """Bytes from 128 up stand for these, since mutation would take long to spell a marker."""
    call = CALLS.get(name, CALLS["minimax_m2"])(SAMPLE)
    step = len(call) // 24
    cuts = range(step, len(call), step)
    return [*markers(get_dialect(name)), *WORDS, call, *(call[:n] for n in cuts), *(call[n:] for n in cuts)]


def check(data):
    if len(data) < 6:
        return
    dialect, flags, setting, prefilled, size, *body = data
    name = NAMES[dialect % len(NAMES)]
    pieces = pieces_of(name)
    chunks = [chr(byte) if byte < 128 else pieces[(byte - 128) % len(pieces)] for byte in body]
    options = Options(
        thinking=(None, True, False)[setting % 3],
        unclosed=(None, "reasoning", "content")[setting // 3 % 3],
        stream_reasoning=not flags & 1,
        include_reasoning=not flags & 2,
        force_nonempty_content=bool(flags & 4),
        whitespace="preserve" if flags & 8 else "trim",
    )
    prompt = None
    if flags & 16:
        prompt, chunks = prompt_of(name) + "".join(chunks[: prefilled % 8]), chunks[prefilled % 8 :]
    setup = {"prompt": prompt, "tools": None if flags & 32 else TOOLS, "options": options}
    finish, output = "length" if flags & 64 else "stop", "".join(chunks)

    whole = parse(name, output, finish=finish, **setup)
    for chunking in (chunks, even_chunks(output, size % 8 + 1)):
        assert streamed(name, chunking, finish, **setup) == whole, (name, chunking, finish, setup)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=48", *sys.argv[1:]], check)
    atheris.Fuzz()
