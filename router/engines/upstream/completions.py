"""The /v1/completions wire format, as vLLM and SGLang speak it. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.router.engines.upstream.refusals import cant_honour, wants_ids
from thinkroute.router.engines.upstream.replies import UNREADABLE, ReplyReader, ReportedUsage, likeliest_of
from thinkroute.router.engines.upstream.servers import ServerKind, constraint_fields
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import Ids, Item

# How vLLM names a token under `return_tokens_as_token_ids`. SGLang has only its text.
_ID_PREFIX = "token_id:"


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
    logprobs: CompletionLogprobs | None = None
    finish_reason: str | None = None


class CompletionChunk(Struct, gc=False):
    choices: tuple[CompletionChoice, ...] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(CompletionChunk).decode


class CompletionsReader(ReplyReader):
    """Gives token ids where the upstream sends them, and text otherwise."""

    continuable = True

    def __init__(self, job: TokenJob) -> None:
        super().__init__()
        self._job = job
        self._by_ids = False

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
                if choice.token_ids:
                    self._by_ids = True
                    if self._job.logprobs is not None:
                        if (item := _with_logprobs(choice, self._job.logprobs)) is None:
                            self._fail(cant_honour(self._job, "doesn't give logprobs for each token id"))
                            break
                        items.append(item)
                    elif ids is None:
                        items.append(ids := choice.token_ids)
                    else:
                        ids += choice.token_ids
                # Text can lag behind ids, and would then say the same thing twice.
                elif not self._by_ids:
                    # A reply that is only its stop token has no text, but it has an id.
                    if wants_ids(self._job) and (choice.text or choice.finish_reason == "stop"):
                        self._fail(cant_honour(self._job, "answers with text and no token ids"))
                        break
                    if choice.text:
                        items.append(choice.text)
                if choice.finish_reason:
                    self._reason = choice.finish_reason
            if chunk.usage is not None:
                self._counts = chunk.usage
            if chunk.error is not None:
                self.error, self.done = data, True
                break
        return items


def _with_logprobs(choice: CompletionChoice, count: int) -> Ids | None:
    """A chunk's ids, with `count` alternatives for each. `None` unless the chunk has them for every id."""
    ids, given = choice.token_ids or [], choice.logprobs or CompletionLogprobs()
    logprobs = [logprob for logprob in given.token_logprobs or () if logprob is not None]
    if len(logprobs) != len(ids):
        return None
    if not count:
        return Ids(ids, logprobs)
    # vLLM lists the sampled token as well as the likeliest.
    top = [_by_id(likeliest_of(row, count)) for row in given.top_logprobs or () if row]
    return Ids(ids, logprobs, top) if len(top) == len(ids) else None


def _by_id(row: dict[str, float]) -> Mapping[int, float] | Mapping[str, float]:
    """The same alternatives by their ids, if their names give those."""
    if all(name.startswith(_ID_PREFIX) and name.removeprefix(_ID_PREFIX).isdecimal() for name in row):
        return {int(name.removeprefix(_ID_PREFIX)): logprob for name, logprob in row.items()}
    return row
