"""The /v1/completions wire format, as vLLM, SGLang and llama-server speak it. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.router.engines.upstream.replies import UNREADABLE, ReplyReader, ReportedUsage
from thinkroute.router.engines.upstream.servers import ServerKind, constraint_fields
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import Item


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
        "skip_special_tokens": False,
        "preserved_tokens": job.markers,
        **constraint_fields(job, server),
    }


class CompletionChoice(Struct, gc=False):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class CompletionChunk(Struct, gc=False):
    choices: tuple[CompletionChoice, ...] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(CompletionChunk).decode


class CompletionsReader(ReplyReader):
    """Gives token ids where the upstream sends them, and text otherwise."""

    continuable = True
    _by_ids = False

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
                    if ids is None:
                        items.append(ids := choice.token_ids)
                        self._by_ids = True
                    else:
                        ids += choice.token_ids
                # Text can lag behind ids, and would then say the same thing twice.
                elif choice.text and not self._by_ids:
                    items.append(choice.text)
                if choice.finish_reason:
                    self._reason = choice.finish_reason
            if chunk.usage is not None:
                self._counts = chunk.usage
            if chunk.error is not None:
                self.error, self.done = data, True
                break
        return items
