"""Good calls with one marker dropped or doubled. `python -m tests.support.damage` prints how many recover."""

import re
from collections import Counter
from typing import NamedTuple

from tests.support.writing import CALLERS, call_spec, calls_of, calls_text, prompt_of, tools_for
from thinkroute.actors import get_dialect, parse
from thinkroute.actors.parser.lexicon import markers_of

GREP = ("grep", {"pattern": "TODO", "limit": 2})
WRITE = ("write", {"path": "a.txt", "text": "if a > b:\n    say('hi, you')\n"})
PLAN = ("plan", {"tags": ["x", "y"], "span": {"start": 3, "label": "top"}, "dry": True, "note": "last"})
STATUS = ("status", {})
TOOLS = tools_for([GREP, WRITE, PLAN, STATUS])
STRINGS = [
    "",
    "x",
    "TODO",
    " two words ",
    "line\n",
    "\na\n\nb",
    "12",
    "a, b",
    "x > y",
    '"q"',
    "{a: [1]}",
    "=1",
]
TURNS = [
    [GREP],
    [WRITE, GREP],
    [STATUS, PLAN, WRITE],
    [GREP, ("grep", {"limit": 7, "pattern": "x y"}), STATUS],
]


class Damaged(NamedTuple):
    output: str
    calls: list
    exempt: bool
    """A value's marker is doubled, which is also how a value that holds one looks."""


def value_markers_of(name):
    spec = call_spec(name)
    pairs = [getattr(spec, field) for field in ("value", "verbatim") if hasattr(spec, field)]
    return {getattr(spec, "delimiter", ""), *(marker for pair in pairs for marker in (pair.open, pair.close))}


def damage(name, text):
    """Every way of dropping or doubling one marker: the new text, and whether it is exempt."""
    longest_first = sorted(markers_of(get_dialect(name)), key=len, reverse=True)
    # A message's header is a marker too, and is made of the smaller ones that a model can really get wrong.
    atoms = [marker for marker in longest_first if sum(other in marker for other in longest_first) < 3]
    for found in re.finditer("|".join(map(re.escape, atoms)), text) if atoms else ():
        before, after = text[: found.start()], text[found.end() :]
        yield before + after, False
        yield before + found[0] * 2 + after, found[0] in value_markers_of(name)


def damaged(name):
    for calls in TURNS:
        for output, exempt in damage(name, calls_text(name, calls)):
            yield Damaged(output, calls, exempt)


def read(name, output, **setup):
    return parse(name, output, prompt=prompt_of(name), tools=TOOLS, **setup)


def wrong_calls(turn, calls):
    """The calls to a declared tool that would run, though the model didn't write them."""
    names = dict(calls)
    return [
        call
        for call in calls_of(turn)
        if call[0] in names and isinstance(call[1], dict) and call not in calls
    ]


def recovery(name):
    """Counts the damaged outputs by whether they are exempt, and whether they give the original calls."""
    return Counter((case.exempt, calls_of(read(name, case.output)) == case.calls) for case in damaged(name))


if __name__ == "__main__":
    counts = {name: recovery(name) for name in CALLERS}
    print(f"{'dialect':26}outputs  recovered  with doubled value markers")
    for name, count in [*counts.items(), ("all", sum(counts.values(), Counter()))]:
        if outputs := count[False, True] + count[False, False]:
            everything = (count[False, True] + count[True, True]) / count.total()
            print(f"{name:26}{outputs:7}{count[False, True] / outputs:11.0%}{everything:11.0%}")
