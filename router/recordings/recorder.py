"""Makes a recording of a live stream. It watches the stream's source, and changes nothing."""

import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from time import monotonic
from typing import Any

from msgspec.structs import replace

from thinkroute.actors.dialects.files import to_stored
from thinkroute.actors.parser.prompt import read_prompt
from thinkroute.actors.parser.vocabulary import Decoder, vocabulary_of
from thinkroute.actors.policies.guarantees import Guarantees
from thinkroute.router.recordings.replay import Recording
from thinkroute.schemas import Dialect, End, Event, Finished, Ids, Item, Options, Text, Tokens
from thinkroute.schemas.items import Rescue, Restart
from thinkroute.schemas.recording import FORMAT, VERSION, Header, Step

_KEPT = ("id", "model", "tools", "stop", "max_calls", "max_tokens", "input_tokens")


class Recorder:
    """Give one to `Model.open`, and `save` it when the stream has ended. Until then it only keeps items."""

    def __init__(self, title: str | None = None) -> None:
        self._title = title
        self._began = monotonic()
        self._items: list[tuple[float, Item]] = []
        self._published_after: list[int] = []  # how long the log was once each item had been parsed
        self._published: Sequence[Event] = ()

    async def tap(
        self, source: AsyncGenerator[Item, None], published: Sequence[Event] = ()
    ) -> AsyncGenerator[Item, None]:
        """The source's items, each noted on its way. `published` is the stream's growing log."""
        self._published = published
        async with aclosing(source):
            async for item in source:
                at = round(monotonic() - self._began, 3)
                self._items.append((at, item))
                yield item
                self._published_after.append(len(published))

    def describe(self, dialect: Dialect, **settings: Any) -> None:
        """Note the arguments of `Router.open`."""
        self._dialect = dialect
        self._settings = settings

    def save(self, path: str | os.PathLike[str], finished: Finished) -> None:
        """Decode the items and write the file. Blocks."""
        settings = self._settings
        header = Header(
            format=FORMAT,
            version=VERSION,
            dialect=to_stored(self._dialect),
            title=self._title,
            **{name: settings[name] for name in _KEPT if settings.get(name) is not None},
        )
        ending = Step(
            at=self._items[-1][0] if self._items else 0.0,
            end=finished.reason,
            usage=finished.usage,
            error=finished.error,
            stop_sequence=finished.stop_sequence,
            cause=finished.cause,
        )
        policies = settings.get("policies", ())
        if not all(isinstance(policy, Guarantees) for policy in policies):
            # A replay can't rebuild other policies, such as a chat upstream's. So it gets the events.
            header = replace(header, stop=(), max_calls=None, max_tokens=None)
            steps = []
            for at, item, events in self._history():
                steps += [Step(at=at, rescued=item.cause)] if isinstance(item, Rescue) else []
                steps += [Step(at=at, event=event) for event in events]
        else:
            header, decoder = self._for_parsing(header)
            header = replace(header, requirements=policies[0].requirements if policies else None)
            steps = self._steps(decoder)
            # A policy turned the source's stop into an error. It will do so again in the replay.
            last = self._items[-1][1] if self._items else None
            if isinstance(last, End) and (last.reason, finished.reason) == ("stop", "error"):
                ending = replace(ending, end="stop", error=None)
        Recording(header, [*steps, ending], self._dialect).write(path)

    def _history(self) -> Iterator[tuple[float, Item | None, Sequence[Event]]]:
        """Each item, with its time and the events that it caused. The ending's come last, with no item.

        If an item ended the stream, the ending's events are its own.
        """
        events, start, at = self._published[:-1], 0, 0.0
        for index, (at, item) in enumerate(self._items):
            stop = self._published_after[index] if index < len(self._published_after) else len(events)
            yield at, item, events[start:stop]
            start = stop
        yield at, None, events[start:]

    def _for_parsing(self, header: Header) -> tuple[Header, Decoder | None]:
        """The header with all that parsing the items again takes, and a decoder for their ids."""
        settings, dialect = self._settings, self._dialect
        tokenizer, options = settings.get("tokenizer"), settings.get("options") or Options()
        options = replace(options, tokens=False)  # `Tokens` are kept as they were published
        opening = read_prompt(
            dialect, settings.get("prompt") or "", options, lambda: vocabulary_of(tokenizer, dialect)
        )
        # Only the assistant's own turn is kept of the prompt, so that the file holds no user's message.
        prompt = None
        if opening.start == "undecided":
            prompt = (dialect.turn.open.rstrip() or dialect.result_end) + opening.tail
        elif opening.start != dialect.start or options.thinking is not None:
            options = replace(options, thinking=opening.start == "reasoning")
        header = replace(
            header,
            prompt=prompt,
            options=None if options == Options() else options,
            marker_tokens=_marker_tokens(tokenizer, dialect) if tokenizer else (),
        )
        if tokenizer is None:
            return header, None
        return header, opening.decoder or Decoder(vocabulary_of(tokenizer, dialect))

    def _steps(self, decoder: Decoder | None) -> list[Step]:
        steps = []
        latest: list[str] = []  # the pieces that hold the last id

        def settle() -> None:
            """Half a character that will never be whole stays with the id that began it."""
            if decoder and decoder.pending and latest:
                latest[-1] += decoder.flush()

        for at, item, events in self._history():
            # A replay has no tokenizer to make these again. They come first among an item's events.
            steps += [Step(at=at, event=event) for event in events if type(event) is Tokens]
            if isinstance(item, Ids):
                item = item.ids if item.read_as is None else Text(item.read_as, len(item.ids))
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
                pieces: list[str] = []
                for id in item:
                    if decoder.vocabulary.is_marker(id):
                        settle()
                    pieces.append(decoder.decode([id])[0])
                    latest = pieces
                steps.append(Step(at=at, ids=list(item), pieces=pieces))
        settle()
        return steps


def _marker_tokens(tokenizer: Any, dialect: Dialect) -> tuple[str, ...]:
    backend, vocabulary = (
        getattr(tokenizer, "backend_tokenizer", tokenizer),
        vocabulary_of(tokenizer, dialect),
    )
    think = (dialect.think.open, dialect.think.close) if dialect.think else ()
    tokens = {token.content for token in backend.get_added_tokens_decoder().values()} | {
        *think,
        *dialect.ends,
    }
    return tuple(sorted(token for token in tokens if vocabulary.is_marker(backend.token_to_id(token))))
