"""llama-server's own route, /completion: a request's body, and a reader for its reply. No I/O.

Its /v1/completions gives only text. This route gives each token's id, except for the tokens that end inside
a character, which `split_characters` finds again.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.router.engines.upstream.refusals import cant_honour
from thinkroute.router.engines.upstream.replies import (
    UNREADABLE,
    ReplyReader,
    ReportedDetails,
    ReportedUsage,
    likeliest_of,
)
from thinkroute.router.engines.upstream.servers import LLAMA_SERVER, constraint_fields
from thinkroute.router.engines.upstream.split_characters import SplitCharacter, spellings
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import EngineError, Ids, Item, Text
from thinkroute.schemas.wire.common import Json

_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}


def llama_body(job: TokenJob, model: str, sampling: Json) -> Json:
    """A request's body, given its sampling fields."""
    return {
        **sampling,
        "model": model,
        "prompt": job.ids,
        "max_tokens": job.max_tokens,
        "stream": True,
        "return_tokens": True,
        "preserved_tokens": job.markers,
        # With 0 it gives no log-probability at all. Exact ids need them too: see `SplitCharacter`.
        **({"n_probs": job.logprobs or 1} if job.token_field else {}),
        # Otherwise its last event repeats the whole prompt.
        "response_fields": _LlamaEvent.__struct_fields__,
        **constraint_fields(job, LLAMA_SERVER),
    }


class _Alternative(Struct, gc=False):
    id: int
    logprob: float | None = None


class _Probabilities(Struct, gc=False):
    logprob: float
    bytes: list[int] = []
    """The event's text exactly, even if it isn't UTF-8."""
    top_logprobs: list[_Alternative] = []


class _Timings(Struct, gc=False):
    cache_n: int | None = None


class _LlamaEvent(Struct, gc=False):
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    """How many tokens the reply has so far, with those that had no event."""
    completion_probabilities: list[_Probabilities] = []
    stop_type: str | None = None
    """Only the last event has it, and the fields after it."""
    tokens_evaluated: int | None = None
    timings: _Timings | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_LlamaEvent).decode


class LlamaReader(ReplyReader):
    """Gives token ids. Without the model's `tokenizer`, a character of several tokens comes as text."""

    continuable = True

    def __init__(self, job: TokenJob, tokenizer: Any) -> None:
        super().__init__()
        self.job = job
        self.held: list[Item | SplitCharacter] = []
        """The reply from the first character on that llama-server must be asked about."""
        self._tokenizer = tokenizer
        self._count = 0  # of the tokens that have been read
        self._unprinted: list[int] | Ids | None = None  # a special token, until the next event

    def read(self, events: Iterable[bytes]) -> list[Item]:
        items: list[Item] = []
        for data in events:
            try:
                event = _decode(data)
            except UNREADABLE:
                event = self._reread(data, _decode) or _LlamaEvent()
            if event.error is not None:
                self.error, self.done = data, True
            elif event.stop_type:
                self._end(event, items)
            elif event.tokens:
                self._release(items, ends_turn=False)
                self._token(event, items)
            if self.done:
                break
        return items

    def _token(self, event: _LlamaEvent, items: list[Item]) -> None:
        job, ids = self.job, event.tokens
        odds = event.completion_probabilities[-1] if event.completion_probabilities else None
        if job.logprobs is not None and len(event.completion_probabilities) != len(ids):
            self._fail(cant_honour(job, "doesn't give logprobs for each token id"))
            return
        token: list[int] | Ids = ids
        if odds and job.logprobs is not None:
            top = [
                likeliest_of({other.id: other.logprob for other in one.top_logprobs}, job.logprobs)
                for one in event.completion_probabilities
            ]
            logprobs = [one.logprob for one in event.completion_probabilities]
            token = Ids(ids, logprobs, top if job.logprobs else None)
        skipped = event.tokens_predicted - self._count - len(ids)
        if skipped > 0:
            self._split_character(event, skipped, token, odds, items)
        elif event.content or ids[-1] in job.stop_ids:
            self._add(token, items)
        else:
            self._unprinted = token
        self._count = event.tokens_predicted

    def _split_character(
        self,
        event: _LlamaEvent,
        skipped: int,
        last: list[int] | Ids,
        odds: _Probabilities | None,
        items: list[Item],
    ) -> None:
        job, text = self.job, bytes(odds.bytes) if odds else event.content.encode()
        found = spellings(self._tokenizer, text, skipped, event.tokens[-1]) if self._tokenizer else []
        if found and (not job.token_field or (len(found) == 1 and job.logprobs is None)):
            self._add(found[0], items)
        elif found and odds:
            self.held.append(SplitCharacter(found, last, odds.logprob))
        elif job.token_field:
            self._fail(EngineError("llama-server left out token ids that its text doesn't determine."))
        else:
            self._add(Text(event.content, skipped + 1), items)

    def _end(self, event: _LlamaEvent, items: list[Item]) -> None:
        self._release(items, ends_turn=event.stop_type == "eos")
        self._reason, self.done = _REASONS.get(event.stop_type or "", event.stop_type), True
        # A reply that is cut inside a character ends before it, since nothing says how it began.
        cached = ReportedDetails(cached_tokens=event.timings.cache_n if event.timings else None)
        self._counts = ReportedUsage(event.tokens_evaluated, self._count, cached)

    def _release(self, items: list[Item], *, ends_turn: bool) -> None:
        """llama-server has stop tokens of its own, such as <|endoftext|>, which the parser would print."""
        token, self._unprinted = self._unprinted, None
        if token is not None and ends_turn:
            token = msgspec.structs.replace(token if isinstance(token, Ids) else Ids(token), read_as="")
        if token is not None:
            self._add(token, items)

    def _add(self, item: Item, items: list[Item]) -> None:
        if self.held:
            self.held.append(item)
        else:
            items.append(item)
