"""The markup in the rest of a turn, which shows where a raw value really ends (rule 20).

A raw value has no escapes, so a file that is being written may hold the very tags that end it. What tells
those from the real ones comes later: if a value is ended too early, its real closer is left over. So a
grammar that is in doubt reads on to the end of the turn, and lists the markup there as *signs*. That happens
once for a turn, and each question then takes one search in a sorted list.
"""

from bisect import bisect_left
from typing import Literal, TypeAlias

Sign: TypeAlias = Literal["call", "open", "close", "inner_close", "either", "quoted", "other"]
"""
call          a call begins
open          a value begins
close         a closer that could end a value, since more markup or the turn's end follows it
inner_close   a closer that text follows
either        a delimiter that could as well begin a value as end one
quoted        the end of a call, which a backtick or a quote follows as it would in a file that shows calls
other         anything else that can't stand between two arguments, such as prose or the end of a call
"""
QUOTING = ("`", '"', "'")


class Outline:
    """`signs` have their offsets, and are all that come from `start` on. `cut` says how the turn ended."""

    __slots__ = ("_cut", "_in_call", "_in_prose", "_offsets", "_unpaired", "last_closer", "start")

    def __init__(self, start: int, signs: list[tuple[int, Sign]], *, cut: bool) -> None:
        self.start, self._cut = start, cut
        self._offsets = [offset for offset, _ in signs]
        self.last_closer = 0
        """The offset of the last closer that could end a value."""
        size = len(signs)
        # For each sign, what holds of the signs from there on. An index of 0 stands for none.
        unpaired = self._unpaired = [0] * (size + 1)  # the index after the first `close` with no `open`
        in_prose = self._in_prose = [False] * (size + 1)  # a `close` is left over, if prose is read here
        in_call = self._in_call = [False] * (size + 1)  # the same, if a call's next argument is read here
        waiting: list[int] = []  # for each closer that has no opener yet: `unpaired` as it is at that closer
        sign: Sign = "other"
        for index in reversed(range(size)):
            after, following, (offset, sign) = index + 1, sign, signs[index]
            if sign == "either":
                sign = "open" if waiting else "close"
            if sign == "close":
                waiting.append(after)
                self.last_closer = self.last_closer or offset
            elif sign == "inner_close":
                waiting.append(unpaired[after])
            elif sign == "open" and waiting:
                waiting.pop()
            unpaired[index] = waiting[-1] if waiting else 0
            begins_call = sign == "call" and following == "open"
            left_over = sign == "close" or (sign == "quoted" and self.last_closer > 0)
            in_prose[index] = left_over or (in_call if begins_call else in_prose)[after]
            if sign == "open":  # Reading goes on after its closer. Without one, the rest may all be its text.
                in_call[index] = in_call[unpaired[after] or size]
            else:  # A spare closer is the slip of its own call.
                in_call[index] = in_call[after] if sign == "close" else in_prose[index]

    def value_goes_on(self, offset: int) -> bool:
        """Whether a value that seems to end here has its own closer further on, or may have but for a cut."""
        index = bisect_left(self._offsets, offset)
        return self._cut or bool(self._unpaired[index]) or self._in_call[index]

    def has_leftover(self, offset: int) -> bool:
        """Whether a call that ends here is followed by a value's closer that belongs to no later call."""
        return self._in_prose[bisect_left(self._offsets, offset)]
