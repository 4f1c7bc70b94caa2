"""Just enough Markdown to tell a marker that is only shown from a real one (rules 9, 18 and 22)."""

import re

from msgspec import Struct

_FENCE_CHARS = ("`", "~")
_SHORTEST_FENCE = 3
CODE_INDENT = 4
_BACKTICKS_OR_NOT = re.compile("`+|[^`]+").findall


class Lines(Struct, gc=False):
    """Watches a part's text go by, and keeps a few counters about it."""

    _fence: tuple[str, int] = ("", 0)  # the character and length of the fence that opened the current block
    _last: str = "\n"
    _span: int = 0  # how many backticks opened inline code that is still open, in this paragraph
    _in_quote: bool = False  # an earlier line of this paragraph was a block quote, which goes on to its end
    _run: int = 0  # the backticks that the text ends with, which `_span` doesn't count yet
    # The rest is about the current line.
    _line_span: int = 0  # `_span`, if this line were the paragraph's first
    _ticks: int = 0
    _blank: bool = True
    _indent: int = 0
    _lead: str = ""  # its first character after that
    _lead_size: int = 0  # how many of them, if it is a fence's
    _leading: bool = False  # that run may still grow
    _more: bool = False  # other text follows it

    def see(self, text: str) -> None:
        self._last = text[-1]
        if "\n" not in text:
            return self._extend(text)
        *whole, rest = text.split("\n")
        for line in whole:
            if line:
                self._extend(line)
            self._end_line()
        if rest:
            self._extend(rest)

    def _end_line(self) -> None:
        self._indent = 0
        if self._blank:
            self._span, self._in_quote = 0, False
            return
        fence = self._fence_after_line()
        is_code = fence[0] or self._fence[0]
        self._span, self._in_quote = (0, False) if is_code else (self._after_run(self._span), self.quoted)
        self._run = self._line_span = 0
        self._fence, self._ticks, self._blank = fence, 0, True
        self._lead, self._lead_size, self._leading, self._more = "", 0, False, False

    def _extend(self, text: str) -> None:
        if self._run or "`" in text:
            self._count_backticks(text)
        if self._blank:
            space, text = text, text.lstrip()
            self._indent += len(space[: len(space) - len(text)].expandtabs(CODE_INDENT))
            if text:
                self._blank, self._lead, self._leading = False, text[0], text[0] in _FENCE_CHARS
        if self._leading:
            rest = text.lstrip(self._lead)
            self._lead_size += len(text) - len(rest)
            self._leading, text = not rest, rest
        if text and not text.isspace():
            self._more = True

    def _count_backticks(self, text: str) -> None:
        for piece in _BACKTICKS_OR_NOT(text):
            if piece[0] == "`":
                self._run += len(piece)
                self._ticks += len(piece)
            else:
                self._span, self._line_span = self._after_run(self._span), self._after_run(self._line_span)
                self._run = 0

    def _after_run(self, span: int) -> int:
        """Inline code ends at as many backticks as it began with."""
        return 0 if self._run == span else span or self._run

    def _fence_after_line(self) -> tuple[str, int]:
        if not self._lead_size:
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
    def in_inline_code(self) -> bool:
        """A backtick has opened code, by the count of this paragraph or, after a stray one, of this line."""
        is_open = self._after_run(self._span) or self._after_run(self._line_span)
        return bool(is_open) and not (self._fence[0] or self.fenced)

    @property
    def indented(self) -> bool:
        return self._indent >= CODE_INDENT

    @property
    def quoted(self) -> bool:
        return self._in_quote or self._lead == ">"

    @property
    def in_example(self) -> bool:
        """Markdown marks this place as code or as a quotation."""
        return self.indented or self.quoted or self.fenced or self.in_inline_code

    @property
    def at_start(self) -> bool:
        return self._last == "\n"

    @property
    def after_backtick(self) -> bool:
        return self._last == "`"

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
