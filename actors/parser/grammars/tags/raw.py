"""Reads a raw value: text with no escapes, which may hold any of the format's own tags (rule 20).

At each such tag, `RawValue._step_at` decides whether it is markup or text. It tries a step of the machine
there, and keeps count of the tags that pair up inside the value.
"""

from functools import lru_cache
from typing import NamedTuple

from thinkroute.actors.parser.grammars.tags.lexer import OPENS_VALUE, Tags, Token
from thinkroute.actors.parser.grammars.tags.machine import TagStep, step
from thinkroute.actors.parser.grammars.tags.place import Place
from thinkroute.actors.parser.json_text import RAW, escape
from thinkroute.actors.parser.lexicon import VERBATIM
from thinkroute.actors.parser.reader import Reading, Sink

_LIKE_AN_ARGUMENT = ("key", "misspelt_key", "broken_key", "value_open")


class Output(NamedTuple):
    """Where a value's JSON goes: to the call, or to a buffer."""

    write: Sink
    pieces: list[str]
    """All that has been written."""

    @classmethod
    def buffer(cls) -> "Output":
        pieces: list[str] = []
        return cls(pieces.append, pieces)

    def ends_with(self, *texts: str) -> bool:
        return "".join(self.pieces[-max(map(len, texts)) :]).endswith(texts)


@lru_cache(maxsize=256)
def _leads(tags: Tags, newlines: int) -> tuple[tuple[str, ...], dict[str, str]]:
    """What a value is searched for, and the lead of each: the framing that may come before the tag itself."""
    spec = tags.spec
    lines = ["\n" * count for count in range(max(newlines, 1) + 1)]
    indent = spec.layout.after_value.rpartition("\n")[2]
    indented = [*lines, *(line + indent for line in lines if line)]
    leads = {tag: "" for tag in tags.own if tags.kinds[tag] != "text"}
    for tag in filter(None, (spec.value.close, spec.key.open, *tags.call_ends)):
        for lead in (*(lines if tag == spec.value.close else indented), spec.verbatim.close):
            leads[lead + tag] = lead
    return tuple(leads), leads


class RawValue:
    """The value of the last key. If it is `streamed`, its text is written as the inside of a JSON string."""

    __slots__ = (
        "_depth",
        "_enclosed",
        "_first_key",
        "_first_piece",
        "_in_example",
        "_out",
        "_passed_end",
        "_place",
        "_shows_call",
        "_streamed",
        "holds_tags",
    )

    def __init__(self, place: Place, out: Output, *, streamed: bool, enclosed: bool) -> None:
        self._place, self._out, self._streamed, self._enclosed = place, out, streamed, enclosed
        self._first_piece = len(out.pieces)
        self.holds_tags = False
        self._depth = 0  # the tags that have opened in it, and wait for the same closer as it does
        self._first_key = ""  # the outermost of those, if it could be the call's next key
        self._shows_call = False  # so only its own closer can end it
        self._in_example = False  # that call has begun and not ended
        self._passed_end = False  # what looked like the end of this call has been taken for text

    def read(self) -> Reading[TagStep]:
        """Read the value and what follows it. If the value never ends, the state is still `in_value`."""
        place, write = self._place, self._out.write
        spec, reader = place.spec, place.reader
        markers, leads = _leads(place.lexer.tags, place.newlines)
        run = reader.lexicon.run(markers, RAW if self._streamed else VERBATIM)
        encode = escape if self._streamed else str
        first = (yield from reader.peek("\n", *markers)) if spec.padded else None
        if first == "\n":
            reader.take()
        # A marker may have taken in the newline that opens the value.
        opening = reader.offset if first and first.startswith("\n") and first != "\n" else None
        while marker := (yield from reader.find(run, write)):
            start, lead = reader.offset, reader.accept(leads[marker])
            tag = yield from place.lexer.token()
            if tag.kind == "cut":
                return TagStep("in_value", Token("cut", start))
            place.starts_line, place.tag_end = "\n" in lead, max(reader.offset, start + len(marker))
            if following := (yield from self._step_at(tag, lead)):
                framing = spec.padded if tag.kind == "value_close" else place.newlines
                if kept := "\n" * (lead.count("\n") - framing - (start == opening)):
                    write(encode(kept))
                self._judge(following, tag, lead)
                return following
            reader.seek(place.tag_end)
            write(encode(reader.since(start + (start == opening))))
        return TagStep("in_value", Token("cut" if reader.cut else "stop", reader.offset))

    def _step_at(self, tag: Token, lead: str) -> Reading[TagStep | None]:
        """Markup or text? Gives the step that ends the value at this tag, or `None` if the tag is text."""
        place = self._place
        is_closer = tag.kind == "value_close" and tag.name in ("", place.key.name)
        may_pair = self._depth > 0 or self._in_example
        may_end = not self._enclosed or lead == place.spec.verbatim.close
        if not is_closer and (may_pair or self._shows_call or not may_end or tag.kind == "value_close"):
            yield from self._keep(tag)
            return None
        following = yield from step("in_value" if place.scope.key is None else "in_child", tag, place)
        ends = following.state != "broken"
        if is_closer and not ends:
            # If a damaged argument or the next call follows, this is where the call went wrong.
            token = following.token
            damaged = token.kind in _LIKE_AN_ARGUMENT or (token.kind == "call_open" and token.name != "")
            ends = token.kind in ("cut", "stop") or (damaged and not may_pair)
        # A closer belongs to a tag inside the value, unless the value would then have none of its own.
        if ends and may_end and not (may_pair and (yield from place.grammar.value_goes_on(place.tag_end))):
            return following
        # It is text. What it would have meant as markup may yet turn out to be a second reading.
        if is_closer and not self._in_example:
            self._passed_end |= following.state == "closed"
            if following.state == "after_key" and place.awaits(following.token.name):
                place.passed_keys.add(following.token.name)
        yield from self._keep(tag)
        return None

    def _keep(self, tag: Token) -> Reading[None]:
        """Count a tag that is a part of the value."""
        place = self._place
        reader, kind = place.reader, tag.kind
        reader.seek(place.tag_end)
        if kind in OPENS_VALUE:
            self.holds_tags = True
            if not self._depth:
                self._first_key = tag.name if place.awaits(tag.name) and place.key_stands_right else ""
            self._depth += 1
            opener = place.spec.value.open
            if opener and tag.name and (yield from reader.skip(opener)):
                place.tag_end = reader.offset
        elif kind == "value_close":
            self.holds_tags = True
            place.holds_unpaired |= not self._depth
            if not self._depth and tag.name not in ("", place.key.name):
                place.calls.doubt()  # It is another key's closer, so a tag is missing somewhere.
            self._depth = max(self._depth - 1, 0)
        elif kind in ("call_close", "block_close"):
            self._in_example = False
        elif kind == "call_open" and tag.name and (yield from place.lexer.token()).kind != "text":
            self._in_example = self._shows_call = True
            # If this call did end back there, the example is the next call, and has the last closer.
            if self._passed_end:
                place.calls.doubt()

    def _ends_in_word(self) -> bool:
        """Whether the value has text, and that ends with neither whitespace nor a tag."""
        ends = (" ", "\t", "\n", self._place.spec.value.close[-1])
        has_text = len(self._out.pieces) > self._first_piece
        return has_text and not self._out.ends_with(*ends, *map(escape, ends))

    def _judge(self, following: TagStep, tag: Token, lead: str) -> None:
        """The value has ended at this tag. Take note of all that speaks against that."""
        place, out = self._place, self._out
        spec, key = place.spec, place.key.name
        place.holds_tags |= self.holds_tags
        place.ends_in_example |= self._in_example
        if self._depth:
            place.holds_unpaired = True
            place.passed_keys.update(filter(None, [self._first_key]))
        if (
            # A child's closer may be that of its parent, which then has none.
            (self._depth and place.scope.key is not None)
            # The `]]>` of a section that has lost its opener.
            or (lead and lead == spec.verbatim.close and not self._enclosed)
            # The `city>` of a closer that has lost its `</`.
            or (spec.item and tag.kind != "value_close" and out.ends_with(key + spec.key.close))
            # After whitespace or another tag, the first of two closers is as likely a piece of XML.
            or ("spare_closer" in following.repairs and not self._ends_in_word())
        ):
            place.calls.doubt()
