"""Files as the values of calls. `python -m tests.support.files` prints how many come back exactly."""

import random
from collections import Counter
from functools import cache

from tests.support.commands import ROOT
from tests.support.writing import CALLERS, calls_of, calls_text, prompt_of
from thinkroute.actors import get_dialect, parse
from thinkroute.actors.parser.lexicon import markers_of
from thinkroute.schemas import Options

FOLDERS = ("actors", "deploy", "docs", "examples", "schemas", "tests")
SUFFIXES = (".py", ".md", ".jsonl", ".yaml", ".svg")
_STRING = {"type": "string"}
_KEYS = {"write": ("path", "text"), "shell": ("cmd",), "read": ("path", "limit"), "status": ()}
TOOLS = [
    {"name": name, "parameters": {"properties": dict.fromkeys(keys, _STRING), "required": list(keys[:1])}}
    for name, keys in _KEYS.items()
]
EXAMPLES = [("shell", {"cmd": "rm -rf build"}), ("status", {}), ("read", {"path": "a", "limit": "5"})]
TWO_READINGS = "its middle"
"""A hunk from inside one call to inside another is written exactly as two other calls are."""
ELEMENTS = ["parameter", "param", "function", "invoke", "tool_call", "arg_value", "item", "servlet", "text"]


@cache
def own_files():
    paths = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    paths = [path for path in paths if path.suffix in SUFFIXES and "node_modules" not in path.parts]
    return [text for path in paths if (text := path.read_text(encoding="utf-8"))]


@cache
def files_with_markers(name):
    markers = markers_of(get_dialect(name))
    return [text for text in own_files() if any(marker in text for marker in markers)] or own_files()


def xml(rng, depth=0):
    """An ordinary XML element, with the names that call formats use too."""
    name, indent = rng.choice(ELEMENTS), rng.choice(["", "  " * depth])
    attribute = rng.choice(["", ' name="debug"', ' name="level"', ' name="path"', ' id="7" name="x"'])
    if depth < 3 and (not depth or rng.random() < 0.4):
        body = "\n" + "".join(xml(rng, depth + 1) for _ in range(rng.randint(1, 4))) + indent
    elif rng.random() < 0.15:
        return f"{indent}<{name}{attribute}/>\n"
    else:
        body = rng.choice(["true", "2", "", "\n  on\n"])
    return f"{indent}<{name}{attribute}>{body}</{name}>\n"


def manual(name, rng):
    """A page that shows calls in this dialect."""
    shown = (calls_text(name, rng.sample(EXAMPLES, rng.randint(1, 2))) for _ in range(rng.randint(1, 3)))
    return "".join(
        rng.choice(["{}\n", "Like so:\n```\n{}\n```\n", "Write `{}` then.\n"]).format(s) for s in shown
    )


def hunk(text, rng):
    """Some of the text's lines or, as an editing tool may be given, a part that starts and ends anywhere."""
    units = text.splitlines(keepends=True) if rng.random() < 0.5 else text
    start = rng.randrange(len(units))
    return "".join(units[start : start + rng.randint(1, 400 if units is text else 12)])


def values(name, rng):
    """One value of each kind."""
    for kind, text in (("own file", rng.choice(files_with_markers(name))), ("XML", xml(rng))):
        yield kind, text
        yield f"hunk of {kind}", hunk(text, rng)
    page = manual(name, rng)
    yield "page of calls", page
    yield "its start", page[: rng.randrange(len(page))]
    yield "its end", page[rng.randrange(len(page)) :]
    yield TWO_READINGS, hunk(page, rng)


def outputs(name, seed):
    """The kind of value, the calls that write it, and their text."""
    rng = random.Random(f"{name}:{seed}")
    for kind, text in values(name, rng):
        arguments = rng.sample([("path", "a.txt"), ("text", text)], 2)
        calls = [*[("read", {"path": "b"})] * rng.randint(0, 1), ("write", dict(arguments))]
        calls += [("shell", {"cmd": "ls"})] * rng.randint(0, 1)
        yield kind, calls, calls_text(name, calls)


def setup_of(name):
    return {"prompt": prompt_of(name), "tools": TOOLS, "options": Options(thinking=False)}


def verdict(calls, turn):
    got = calls_of(turn)
    if got == calls and not turn.content:
        return "exact"
    return (
        "lost"
        if got != calls and all(call in calls for call in got if isinstance(call[1], dict))
        else "wrong"
    )


if __name__ == "__main__":
    counts = Counter(
        (kind, verdict(calls, parse(name, output, **setup_of(name))))
        for name in CALLERS
        for seed in range(50)
        for kind, calls, output in outputs(name, seed)
    )
    verdicts = ("exact", "lost", "wrong")
    print(f"{'':24}", *(f"{title:>8}" for title in verdicts))
    for kind in dict.fromkeys(kind for kind, _ in counts):
        print(f"{kind:24}", *(f"{counts[kind, title]:8}" for title in verdicts))
