"""Makes a recording of a live stream. It watches the stream's source, and changes nothing."""

import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from time import monotonic
from typing import Any

from msgspec.structs import replace

from thinkroute.actors import fold, get_dialect
from thinkroute.actors.dialects.files import to_stored
from thinkroute.actors.parser.prompt import read_prompt, turn_opener
from thinkroute.actors.parser.vocabulary import Decoder, vocabulary_of
from thinkroute.actors.policies.guarantees import Guarantees
from thinkroute.actors.summary import call_outcomes
from thinkroute.router.recordings import requests
from thinkroute.router.recordings.replay import Recording
from thinkroute.router.recordings.steps import Received, steps_as_parsed, steps_to_parse
from thinkroute.schemas import Dialect, End, Event, Finished, Item, Options, ThinkrouteError
from thinkroute.schemas.recording import FORMAT, VERSION, Header, Outcome, RecordedRequest, Step

_KEPT = ("id", "model", "tools", "stop", "max_calls", "max_tokens", "input_tokens")


class Recorder:
    """Give one to `Model.open`, and `save` it when the stream has ended. Until then it only keeps items.

    With `prompts`, the file also holds the request and the rendered prompt, and so the user's messages.
    `request` is then the HTTP request to keep in place of the `Request`.
    """

    def __init__(
        self, title: str | None = None, *, prompts: bool = False, request: RecordedRequest | None = None
    ) -> None:
        self._title, self._keeps_prompts, self._http_request = title, prompts, request
        self._started, self._began = datetime.now(UTC), monotonic()
        self._ended: float | None = None
        self._items: list[tuple[float, Item]] = []
        self._published_after: list[int] = []  # how long the log was once each item had been parsed
        self._published: Sequence[Event] = ()
        self.describe("plain")

    async def tap(
        self, source: AsyncGenerator[Item, None], published: Sequence[Event] = ()
    ) -> AsyncGenerator[Item, None]:
        """The source's items, each noted on its way. `published` is the stream's growing log."""
        self._published = published
        async with aclosing(source):
            try:
                async for item in source:
                    at = round(monotonic() - self._began, 3)
                    self._items.append((at, item))
                    yield item
                    self._published_after.append(len(published))
            finally:
                self._ended = monotonic()

    def describe(self, dialect: str | Dialect, asked: requests.Asked | None = None, **settings: Any) -> None:
        """Note the arguments of `Router.open`, and the request behind them."""
        self._dialect, self._asked, self._settings = get_dialect(dialect), asked, settings

    def save(self, path: str | os.PathLike[str], finished: Finished) -> None:
        """Decode the items and write the file. Blocks."""
        self._recording(finished, self._outcome(finished)).write(path)

    def save_refusal(
        self, path: str | os.PathLike[str], error: Exception, *, status: int | None = None
    ) -> None:
        """Write the file of a request for which `Model.prepare` or `Model.open` raised `error`. Blocks."""
        is_ours = isinstance(error, ThinkrouteError)
        message = str(error) if is_ours else f"The request failed with {type(error).__name__}."
        finished = Finished(reason="error", error=message)
        self._recording(finished, replace(self._outcome(finished), refused=True, status=status)).write(path)

    def _outcome(self, finished: Finished) -> Outcome:
        return Outcome(
            reason=finished.reason,
            error=finished.error,
            calls=call_outcomes(self._published),
            duration=round((self._ended or monotonic()) - self._began, 3),
        )

    def _recording(self, finished: Finished, outcome: Outcome) -> Recording:
        header, tokenizer = self._header(), self._settings.get("tokenizer")
        ending = Step(
            at=self._items[-1][0] if self._items else 0.0,
            end=finished.reason,
            usage=finished.usage,
            error=finished.error,
            stop_sequence=finished.stop_sequence,
            cause=finished.cause,
            outcome=outcome,
        )
        policies = self._settings.get("policies", ())
        if not all(isinstance(policy, Guarantees) for policy in policies):
            # A replay can't rebuild other policies, such as a chat upstream's. So it gets the events.
            header = replace(header, parsed=True, stop=(), max_calls=None, max_tokens=None)
            steps = steps_as_parsed(self._history(), tokenizer and vocabulary_of(tokenizer, self._dialect))
        else:
            header, decoder = self._for_parsing(header)
            header = replace(header, requirements=policies[0].requirements if policies else None)
            steps = steps_to_parse(self._history(), decoder)
            # A policy turned the source's stop into an error. It will do so again in the replay.
            last = self._items[-1][1] if self._items else None
            if isinstance(last, End) and (last.reason, finished.reason) == ("stop", "error"):
                ending = replace(ending, end="stop", error=None)
        return Recording(header, [*steps, ending], self._dialect)

    def _header(self) -> Header:
        settings, asked, tokenizer = self._settings, self._asked, self._settings.get("tokenizer")
        header = Header(
            format=FORMAT,
            version=VERSION,
            dialect=to_stored(self._dialect),
            title=self._title,
            marker_tokens=_marker_tokens(tokenizer, self._dialect) if tokenizer else (),
            started=self._started,
            labels=dict(settings.get("labels") or {}),
            settings=requests.settings_of(asked.request) if asked else {},
            **{name: settings[name] for name in _KEPT if settings.get(name) is not None},
        )
        if not self._keeps_prompts:
            return header
        if asked is None:
            return replace(header, request=self._http_request)
        rendered = None
        if asked.is_rendered:
            turn = fold(self._published)
            rendered = requests.recorded_prompt(settings["prompt"], tokenizer, self._dialect, asked, turn)
        return replace(
            header,
            title=self._title or requests.title_of(asked.request),
            request=self._http_request or requests.as_recorded(asked.request),
            rendered=rendered,
        )

    def _history(self) -> Iterator[Received]:
        """If an item ended the stream, the ending's events are its own."""
        events, start, at = self._published[:-1], 0, 0.0
        for index, (at, item) in enumerate(self._items):
            stop = self._published_after[index] if index < len(self._published_after) else len(events)
            yield Received(at, item, events[start:stop])
            start = stop
        yield Received(at, None, events[start:])

    def _for_parsing(self, header: Header) -> tuple[Header, Decoder | None]:
        """The header with all that parsing the items again takes, and a decoder for their ids."""
        settings, dialect = self._settings, self._dialect
        tokenizer, options = settings.get("tokenizer"), settings.get("options") or Options()
        options = replace(options, tokens=False)  # `Tokens` are kept as they were published
        opening = read_prompt(
            dialect, settings.get("prompt") or "", options, lambda: vocabulary_of(tokenizer, dialect)
        )
        # The parser reads only the assistant's own turn, so `prompt` holds no user's message.
        prompt = None
        if opening.start == "undecided":
            prompt = turn_opener(dialect) + opening.tail
        elif opening.start != dialect.start or options.thinking is not None:
            options = replace(options, thinking=opening.start == "reasoning")
        header = replace(header, prompt=prompt, options=None if options == Options() else options)
        if tokenizer is None:
            return header, None
        return header, opening.decoder or Decoder(vocabulary_of(tokenizer, dialect))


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
