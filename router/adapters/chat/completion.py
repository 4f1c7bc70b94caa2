"""What the choices of one chat completion share: its chunks' envelope, its usage and its one ending.

It also joins the chunks of all choices into the whole reply.
"""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import UNSET

from thinkroute.router.adapters.exchange import Reply, Style
from thinkroute.router.adapters.openai import openai_error
from thinkroute.router.adapters.sse import dumps, frame
from thinkroute.router.adapters.writer import Failure, Writer
from thinkroute.schemas import Event, Usage
from thinkroute.schemas.wire import chat as wire

_DONE = b"data: [DONE]\n\n"
_read_event = msgspec.json.Decoder(wire.StreamEvent).decode


class Completion:
    """One reply with this many `choices`. It ends with the last of them, or with the first that fails."""

    def __init__(self, style: Style, id: str, created: int, prompt_ids: Sequence[int], choices: int) -> None:
        self.style, self.id, self.created = style, id, created
        self._include_usage = style.include_usage
        self._prompt_ids = list(prompt_ids) if style.token_ids else UNSET
        self._choices = choices
        self._counts: list[Usage] = []
        self._status = 200

    def chunk(self, choice: wire.ChunkChoice, *, first: bool = False) -> bytes:
        chunk = self._envelope([choice])
        if first:
            chunk.prompt_token_ids = self._prompt_ids
        return frame(None, chunk)

    def end_choice(self, counts: Usage) -> bytes:
        """The frames that follow a choice's last chunk. There are none while another choice runs."""
        self._counts.append(counts)
        if len(self._counts) < self._choices:
            return b""
        if not self._include_usage:
            return _DONE
        return frame(None, self._envelope([], _total(self._counts))) + _DONE

    def fail(self, failure: Failure) -> bytes:
        self._status = failure.status
        return frame(None, {"error": openai_error(*failure)}) + _DONE

    def whole(self, writers: Sequence[Writer], streams: Sequence[Iterable[Event]]) -> Reply:
        """The non-streamed reply: what the chunks add up to that `writers` write for the events of each."""
        self._include_usage = True
        choices = zip(writers, streams, strict=True)
        payloads = (payload for writer, events in choices for payload in writer.whole_payloads(events))
        pieces: list[list[wire.ChunkChoice]] = [[] for _ in range(self._choices)]
        usage = None
        for chunk in map(_read_event, payloads):
            if chunk.error:
                return Reply(self._status, dumps({"error": chunk.error}))
            usage = chunk.usage
            for piece in chunk.choices:
                pieces[piece.index].append(piece)
        completion = wire.Completion(
            id=self.id,
            created=self.created,
            model=self.style.model,
            choices=[self._choice(one) for one in pieces],
            usage=usage,
            prompt_token_ids=self._prompt_ids,
        )
        return Reply(200, dumps(completion))

    def _envelope(self, choices: list[wire.ChunkChoice], usage: wire.Usage | None = None) -> wire.Chunk:
        return wire.Chunk(self.id, "chat.completion.chunk", self.created, self.style.model, choices, usage)

    def _choice(self, pieces: list[wire.ChunkChoice]) -> wire.Choice:
        last = pieces[-1]
        message = _message([piece.delta for piece in pieces])
        choice = wire.Choice(index=last.index, message=message, finish_reason=last.finish_reason)
        if self.style.logprobs is not None:
            entries = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
            choice.logprobs = wire.Logprobs(entries)
        if self.style.token_ids:
            choice.token_ids = [id for piece in pieces for id in piece.token_ids or ()]
            choice.sampled_mask = [bit for piece in pieces for bit in piece.sampled_mask or ()]
        return choice


def _message(deltas: list[wire.Delta]) -> wire.Message:
    calls: list[wire.Call | wire.CustomCall] = []
    for delta in deltas:
        for piece in delta.tool_calls:
            if piece.id is not None:
                custom = piece.custom
                calls.append(
                    wire.CustomCall(piece.id, custom) if custom else wire.Call(piece.id, piece.function)
                )
            elif isinstance(call := calls[piece.index], wire.Call):
                call.function.arguments += piece.function.arguments
    content = "".join(delta.content or "" for delta in deltas) or None
    reasoning = "".join(delta.reasoning or "" for delta in deltas) or None
    return wire.Message("assistant", content, reasoning, reasoning, calls)


def _total(choices: list[Usage]) -> wire.Usage:
    """The prompt counts once, and the outputs add up."""
    prompt = max(counts.input_tokens for counts in choices)
    output = sum(counts.output_tokens for counts in choices)
    return wire.Usage(
        prompt_tokens=prompt,
        completion_tokens=output,
        total_tokens=prompt + output,
        # A choice that finds the prompt in the cache because another has just read it has saved nothing.
        prompt_tokens_details=wire.PromptDetails(min(counts.cached_tokens for counts in choices)),
        completion_tokens_details=wire.CompletionDetails(sum(counts.reasoning_tokens for counts in choices)),
        estimated=any(counts.estimated for counts in choices) or UNSET,
    )
