"""Just enough Markdown to tell a quoted marker from a real one (rules 9, 18 and 22)."""

from msgspec import Struct

_FENCE_CHARS = ("`", "~")
_SHORTEST_FENCE = 3


class Lines(Struct, gc=False):
    """Watches a part's text go by, and keeps a few counters about it."""

    _fence: tuple[str, int] = ("", 0)  # the character and length of the fence that opened the current block
    _last: str = "\n"
    # The rest is about the current line.
    _ticks: int = 0
    _blank: bool = True
    _lead: str = ""  # the fence character that it begins with
    _lead_size: int = 0  # how many of them
    _leading: bool = False  # that run may still grow
    _more: bool = False  # other text follows it

    def _new_line(self) -> None:
        self._ticks, self._blank = 0, True
        self._lead, self._lead_size, self._leading = "", 0, False
        self._more = False

    def see(self, text: str) -> None:
        self._last = text[-1]
        if "\n" not in text:
            return self._extend(text)
        if self._blank and text.isspace():
            return
        *whole, rest = text.split("\n")
        for line in whole:
            if line:
                self._extend(line)
            if not self._blank:
                self._fence = self._fence_after_line()
                self._new_line()
        if rest:
            self._extend(rest)

    def _extend(self, text: str) -> None:
        if "`" in text:
            self._ticks += text.count("`")
        if self._blank and (text := text.lstrip()):
            self._blank = False
            if text[0] in _FENCE_CHARS:
                self._lead, self._leading = text[0], True
        if self._leading:
            rest = text.lstrip(self._lead)
            self._lead_size += len(text) - len(rest)
            self._leading, text = not rest, rest
        if text and not text.isspace():
            self._more = True

    def _fence_after_line(self) -> tuple[str, int]:
        if not self._lead:
            return self._fence
        char, size = self._fence
        if char:
            closes = self._lead == char and self._lead_size >= size and not self._more
            return ("", 0) if closes else self._fence
        inline_code = self._lead == "`" and self._ticks > self._lead_size
        opens = self._lead_size >= _SHORTEST_FENCE and not inline_code
        return (self._lead, self._lead_size) if opens else self._fence

    @property
    def fenced(self) -> bool:
        return bool(self._fence_after_line()[0])

    @property
    def at_start(self) -> bool:
        return self._last == "\n"

    @property
    def quoting(self) -> bool:
        """The last character is a backtick that opens inline code."""
        return self._last == "`" and self._ticks % 2 == 1

    @property
    def outside_code(self) -> bool:
        """No inline code is open, so text without a backtick changes nothing about `quoting`."""
        return self._ticks % 2 == 0

    @property
    def mid_line(self) -> bool:
        """This line is no fence, so only a later line that begins like one can change `fenced`."""
        return not (self._blank or self._leading) and self._lead_size < _SHORTEST_FENCE
