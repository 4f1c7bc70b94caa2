"""Turns what a stream's source gave into the lines of a recording. It touches no file."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from thinkroute.actors.parser.vocabulary import Decoder, Vocabulary
from thinkroute.schemas import (
    ContentChunk,
    End,
    Event,
    Finished,
    Ids,
    Item,
    ReasoningChunk,
    Text,
    TokenPart,
    Tokens,
    ToolCallDelta,
    ToolCallStart,
)
from thinkroute.schemas.items import Rescue, Restart
from thinkroute.schemas.recording import Step


class Received(NamedTuple):
    """An item from the source, and the events that it caused. Those of the ending have no item."""

    at: float
    item: Item | None
    events: Sequence[Event]


def steps_to_parse(history: Iterable[Received], decoder: Decoder | None) -> list[Step]:
    """The items, for a replay to parse again."""
    steps = []
    latest: list[str] = []  # the pieces that hold the last id

    def settle() -> None:
        """Half a character that will never be whole stays with the id that began it."""
        if decoder and decoder.pending and latest:
            latest[-1] += decoder.flush()

    for at, item, events in history:
        # A replay has no tokenizer to make these again. They come first among an item's events.
        steps += [Step(at=at, event=event) for event in events if type(event) is Tokens]
        if isinstance(item, str | Text):
            text = Text(item) if isinstance(item, str) else item
            if text.text or text.tokens:
                steps.append(Step(at=at, text=text.text, tokens=text.tokens))
        elif isinstance(item, Restart):
            settle()
            steps.append(Step(at=at, restart=item))
        elif isinstance(item, Rescue):
            steps.append(Step(at=at, rescued=item.cause))
        elif item is None or isinstance(item, End | Finished | Tokens):
            continue
        elif isinstance(item, Event):
            steps.append(Step(at=at, event=item))
        elif decoder:
            item = item if isinstance(item, Ids) else Ids(item)
            ids, sampled = list(map(int, item.ids)), item.sampled
            if item.read_as is not None:
                raw = decoder.vocabulary.pieces(ids)
                steps.append(
                    Step(at=at, ids=ids, text=item.read_as, tokens=len(ids), raw=raw, sampled=sampled)
                )
                continue
            pieces: list[str] = []
            for id in ids:
                if decoder.vocabulary.is_marker(id):
                    settle()
                pieces.append(decoder.decode([id])[0])
                latest = pieces
            steps.append(Step(at=at, ids=ids, pieces=pieces, sampled=sampled))
    settle()
    return steps


def steps_as_parsed(history: Iterable[Received], vocabulary: Vocabulary | None) -> list[Step]:
    """The published events, for a replay to publish again. The items stand between them, only to be shown."""
    steps = []
    decoder = Decoder(vocabulary) if vocabulary else None
    for at, item, events in history:
        raw, ids = [], None
        parts = [found[1] for event in events if (found := text_of(event))]
        if isinstance(item, str | Text):
            raw = [item if isinstance(item, str) else item.text]
        elif isinstance(item, Rescue):
            steps.append(Step(at=at, rescued=item.cause))
        elif isinstance(item, Event):
            raw, parts = ([found[0]], [found[1]]) if (found := text_of(item)) else ([], [])
        elif decoder and not isinstance(item, End | Restart | None):
            ids = list(map(int, item.ids if isinstance(item, Ids) else item))
            raw = [decoder.decode([id])[0] for id in ids]
        if raw:
            sampled, part = getattr(item, "sampled", True), parts[-1] if parts else None
            steps.append(Step(at=at, ids=ids, text="", tokens=0, raw=raw, part=part, sampled=sampled))
        steps += [Step(at=at, event=event) for event in events]
    return steps


def text_of(event: Event) -> tuple[str, TokenPart] | None:
    """The text of the model's that an event adds, and its part."""
    match event:
        case ReasoningChunk():
            return event.text, "reasoning"
        case ContentChunk():
            return event.text, "content"
        case ToolCallStart():
            return event.name, "call"
        case ToolCallDelta():
            return event.text, "call"
    return None
