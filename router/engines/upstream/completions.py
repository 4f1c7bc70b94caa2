"""The /v1/completions wire format, as vLLM and SGLang speak it. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from thinkroute.router.engines.upstream.refusals import cant_honour
from thinkroute.router.engines.upstream.replies import UNREADABLE, ReplyReader, ReportedUsage, likeliest_of
from thinkroute.router.engines.upstream.servers import ServerKind, constraint_fields
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import Ids, Item

# How vLLM names a token under `return_tokens_as_token_ids`. SGLang has only its text.
_ID_PREFIX = "token_id:"
_NULL = Raw(b"null")


def completions_body(
    job: TokenJob, server: ServerKind, model: str, sampling: dict[str, Any]
) -> dict[str, Any]:
    """A request's body, given its sampling fields. Each server ignores the fields that are for another."""
    # The model's own stop tokens would end the reply that `ignore_eos` asks to go on.
    own_stops = () if sampling.get("ignore_eos") else job.stop_ids
    batches = job.stream_interval > 1 and server.takes_stream_interval
    return {
        **sampling,
        **({"stream_interval": job.stream_interval} if batches else {}),
        "model": model,
        "prompt": job.ids,
        "max_tokens": job.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        "stop_token_ids": sorted({*own_stops, *sampling.get("stop_token_ids", ())}),
        "return_token_ids": True,
        **({} if job.logprobs is None else {"logprobs": job.logprobs}),
        **({"return_tokens_as_token_ids": True} if job.logprobs else {}),
        "skip_special_tokens": False,
        # For a llama-server behind a proxy that hides what it is.
        "preserved_tokens": job.markers,
        **constraint_fields(job, server),
    }


class CompletionLogprobs(Struct, gc=False):
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class CompletionChoice(Struct, gc=False):
    text: str | None = None
    token_ids: list[int] | None = None
    logprobs: Raw = _NULL
    """Read only if they were asked for, since servers differ in their shape."""
    finish_reason: str | None = None


class CompletionChunk(Struct, gc=False):
    choices: tuple[CompletionChoice, ...] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(CompletionChunk).decode
_decode_logprobs = msgspec.json.Decoder(CompletionLogprobs | None).decode


class CompletionsReader(ReplyReader):
    """Gives token ids where the upstream sends them, and text otherwise."""

    continuable = True

    def __init__(self, job: TokenJob) -> None:
        super().__init__()
        self._job = job
        self._by_ids = False
        self._scores = None if job.logprobs is None else _Scores(job.logprobs)

    def read(self, events: Iterable[bytes]) -> list[Item]:
        items: list[Item] = []
        ids = None  # all that one read brought, as one item, so that a server that lags works in batches
        for data in events:
            try:
                chunk = _decode(data)
            except UNREADABLE:
                chunk = self._reread(data, _decode) or CompletionChunk()
                if self.done:
                    break
            if chunk.choices:
                choice = chunk.choices[0]
                self._by_ids = self._by_ids or bool(choice.token_ids)
                if not self._by_ids:
                    # A reply that is only its stop token has no text, but it has an id.
                    if self._job.token_field and (choice.text or choice.finish_reason == "stop"):
                        self._fail(cant_honour(self._job, "answers with text and no token ids"))
                        break
                    if choice.text:
                        items.append(choice.text)
                # From here on the text is passed over. It can lag behind the ids, and would repeat them.
                elif self._scores is not None:
                    if not self._scores.add(choice):
                        self._fail(cant_honour(self._job, "doesn't give logprobs for each token id"))
                        break
                    items += self._scores.take()
                elif choice.token_ids:
                    if ids is None:
                        items.append(ids := choice.token_ids)
                    else:
                        ids += choice.token_ids
                if choice.finish_reason:
                    self._reason = choice.finish_reason
            if chunk.usage is not None:
                self._counts = chunk.usage
            if chunk.error is not None:
                self.error, self.done = data, True
                break
        return items


class _Scores:
    """Pairs ids with their log-probabilities. SGLang may send an id a chunk ahead of those."""

    def __init__(self, top_count: int) -> None:
        self._top_count = top_count
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._top: list[Mapping[int, float] | Mapping[str, float]] = []

    def add(self, choice: CompletionChoice) -> bool:
        """Take a chunk's part of both. Returns whether they can still come out even."""
        try:
            given = _decode_logprobs(choice.logprobs) or CompletionLogprobs()
        except UNREADABLE:
            return False
        logprobs = given.token_logprobs or []
        self._ids += choice.token_ids or ()
        self._logprobs += (logprob for logprob in logprobs if logprob is not None)
        if self._top_count:
            # vLLM lists the sampled token as well as the likeliest.
            self._top += (
                _by_id(likeliest_of(row, self._top_count)) for row in given.top_logprobs or () if row
            )
            if len(self._top) != len(self._logprobs):
                return False
        if None in logprobs or (choice.token_ids and not logprobs):
            return False
        waiting = len(self._ids) - len(self._logprobs)
        return waiting == 0 or (waiting > 0 and not choice.finish_reason)

    def take(self) -> list[Ids]:
        """What has come, once the counts agree. So an upstream whose counts never do gives no output."""
        if not self._ids or len(self._ids) != len(self._logprobs):
            return []
        item = Ids(self._ids, self._logprobs, self._top or None)
        self._ids, self._logprobs, self._top = [], [], []
        return [item]


def _by_id(row: dict[str, float]) -> Mapping[int, float] | Mapping[str, float]:
    """The same alternatives by their ids, if their names give those."""
    if all(name.startswith(_ID_PREFIX) and name.removeprefix(_ID_PREFIX).isdecimal() for name in row):
        return {int(name.removeprefix(_ID_PREFIX)): logprob for name, logprob in row.items()}
    return row
