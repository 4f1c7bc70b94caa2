"""Decides how much of a streaming call's arguments a client may have, so that a bad call never looks whole.

A client runs whatever its own JSON parser accepts, and a call's status is known only at its end. So the text
that may be the closing brace waits for that status. Nothing here knows an API.
"""

import json

from thinkroute.actors.parser.json_text import is_object
from thinkroute.schemas import CallStatus


class ArgumentGate:
    """The arguments of one call. Open the call on the wire with the first text that comes out."""

    def __init__(self) -> None:
        self._passed: list[str] = []
        self._held: list[str] = []

    @property
    def passed(self) -> str:
        """All that has come out so far."""
        return "".join(self._passed)

    @property
    def written(self) -> str:
        """All that has gone in so far."""
        return "".join(self._passed + self._held)

    def more(self, text: str) -> str:
        """Take the next piece of the arguments, and return what may go out now."""
        # Blanks wait too, since a call whose arguments are empty looks whole.
        ready = text.rstrip("} \t\r\n")
        if not ready:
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
        arguments, rest = self.written, "".join(self._held)
        if not arguments.strip():
            rest = ""
        elif status == "malformed" and is_object(arguments):
            # Only its schema can be at fault. LangChain completes JSON that is merely open and runs the
            # call, but it gives up at a bracket that matches nothing.
            rest = "]"
        elif status != "ok" and _lenient_parser_accepts(arguments):
            rest = ""
        self._held = []
        self._passed.append(rest)
        return rest


def _lenient_parser_accepts(text: str) -> bool:
    """Python's own parser stands for them: it takes NaN, for example."""
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return False
    except RecursionError:
        return True  # What is too deep for us isn't too deep for every client.
    return True
