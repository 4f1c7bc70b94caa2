"""Decides what a client gets of a streaming call's arguments, so that it can never run a bad call.

A client runs whatever its own JSON parser accepts, and a call's status is known only at its end. So the text
that may be the closing brace waits for that status. Leaving it out isn't enough, since LangChain completes
JSON that is merely open. It gives up at a bracket that matches nothing, so bad arguments get one:

    truncated    {"path": "a.txt", "text": "Dear    becomes    {"path": "a.txt", "text": "Dear"}]
    malformed    {"path": a.txt}                    becomes    {"path": a.txt]
    no object    "{path: a.txt}"                    becomes    []] "{path: a.txt}"

Truncated ones are completed first, because the official SDKs parse arguments as they stream. They would raise
at a bracket inside the object, and so never report the cut. Nothing here knows an API.
"""

import re
from collections import deque

from thinkroute.actors.parser.lexicon import repeated
from thinkroute.schemas import CallStatus

_STRING = '"' + repeated(r'[^"\\]', r"\\.") + r'(?P<end>"|\\?\Z)'
_TOKEN = re.compile(_STRING + r'|[][{},:]|[^][{},:"\s]+', re.DOTALL)
# An escape that the text ends in the middle of. The first half of a surrogate pair needs its second.
_HALF_ESCAPE = re.compile(r"(\\ud[89ab]\w{0,2})?(\\(u\w{0,3})?)?\Z", re.IGNORECASE)
_LONGEST_ESCAPE = r"\ud800\udc00"


class ArgumentGate:
    """The arguments of one call. Open the call on the wire with the first text that comes out."""

    def __init__(self) -> None:
        self._passed: list[str] = []
        self._held: list[str] = []
        self._holds_all = False

    @property
    def passed(self) -> str:
        """All that has come out so far."""
        return "".join(self._passed)

    @property
    def written(self) -> str:
        """All that has gone in so far."""
        return "".join(self._passed + self._held)

    def hold_all(self) -> None:
        """Let nothing out before the end."""
        self._holds_all = True

    def more(self, text: str) -> str:
        """Take the next piece of the arguments, and return what may go out now."""
        # Blanks wait too, since a call whose arguments are empty looks whole.
        ready = text.rstrip("} \t\r\n")
        if ready and not self._passed and not ready.lstrip().startswith("{"):
            self.hold_all()  # This is no object. A client would parse it as a string or a list.
        if not ready or self._holds_all:
            self._held.append(text)
            return ""
        rest = text[len(ready) :]
        if self._held:
            ready = "".join(self._held) + ready
        self._held = [rest] if rest else []
        self._passed.append(ready)
        return ready

    def end(self, status: CallStatus) -> str:
        """Return the rest, now that the call has ended."""
        rest = "".join(self._held)
        if status != "ok" and not self._passed:
            # A parser that reads only the first value gets an empty list, which no tool takes.
            rest = "[]] " + rest if status == "malformed" and rest.strip() else ""
        elif status == "truncated":
            rest += "".join(_completion(self.written)) + "]"
        elif status == "malformed":
            string_end, _, closers = _completion(self.passed)
            rest = string_end + "]" * (closers.count("]") + 1)
        self._held = []
        self._passed.append(rest)
        return rest


def _completion(text: str) -> tuple[str, str, str]:
    """What makes the beginning of a JSON text whole: the rest of its string, its member and its brackets."""
    closers: list[str] = []
    latest: deque[re.Match[str]] = deque(maxlen=2)
    for token in _TOKEN.finditer(text):
        latest.append(token)
        if token[0] in ("{", "["):
            closers.append("}" if token[0] == "{" else "]")
        elif closers and token[0] == closers[-1]:
            closers.pop()
    before, last, in_object = latest[0][0], latest[-1][0], closers[-1:] == ["}"]
    string_end = member = ""
    if last.startswith('"'):
        string_end = "" if latest[-1]["end"] == '"' else _rest_of_escape(last) + '"'
        member = ": null" if in_object and before in ("{", ",") else ""
    elif last in (":", ","):
        member = '"": null' if in_object and last == "," else "null"
    elif last not in "[]{}" and not last[-1].isdigit():
        member = next((word[len(last) :] for word in ("true", "false", "null") if word.startswith(last)), "0")
    return string_end, member, "".join(reversed(closers))


def _rest_of_escape(string: str) -> str:
    half = _HALF_ESCAPE.search(string.replace("\\\\", "__")[-len(_LONGEST_ESCAPE) :])
    assert half
    return (_LONGEST_ESCAPE if half[1] else r"\u0000" if half[0] else "")[len(half[0]) :]
