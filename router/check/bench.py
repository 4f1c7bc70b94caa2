"""Sends a probe's request through `Model.prepare` and `Model.open`, as the server would, and records it."""

import math
import secrets
from pathlib import Path
from typing import Any

from msgspec import Struct

from thinkroute.actors.summary import Summary
from thinkroute.router.check.results import Finding
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.router.router import Router
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.config import ModelConfig
from thinkroute.schemas import Finished, Message, Request, Sampling, ThinkrouteError, Turn

# The room of a model that doesn't think. It ends the wait for one that never stops.
ANSWER_TOKENS = 512
# The markers of an empty think block count as reasoning, and are never more than this.
_EMPTY_THOUGHT_TOKENS = 16


class CheckSettings(Struct, frozen=True, kw_only=True):
    folder: Path
    """Where the recordings go."""
    max_tokens: int
    """The room of a model that thinks."""
    timeout: float
    """The longest silence of the engine, in seconds."""


class ProbeReply(Struct, frozen=True):
    """All that came of one request."""

    prompt: Prompt
    turn: Turn
    finished: Finished
    summary: Summary

    @property
    def has_thought(self) -> bool:
        """A hosted API may count reasoning that it doesn't show."""
        return bool(self.turn.reasoning) or self.summary.reasoning_tokens > _EMPTY_THOUGHT_TOKENS


class Bench:
    """One model under test, and what its probes have learnt so far."""

    def __init__(
        self, served: ServedModel, config: ModelConfig, router: Router, settings: CheckSettings
    ) -> None:
        self.served, self.model, self.config, self.settings = served, served.model, config, settings
        self._router = router
        self.has_tokenizer = self.model.tokenizer is not None
        self.may_think = not self.has_tokenizer or self.model.dialect.think is not None
        """Until a probe shows that it doesn't. A chat upstream never says beforehand."""
        self.has_thought = False
        self.replies: dict[str, list[ProbeReply]] = {}
        """By the name of the probe that asked."""
        self.begin("")

    def begin(self, probe: str) -> None:
        self.probe = probe
        self.recording: Path | None = None
        self.warnings: list[Finding] = []
        """What went wrong in this probe without failing it."""
        self.tokens = 0
        """Of the reply that is being written."""

    def request(self, *messages: str | Message, max_tokens: int | None = None, **fields: Any) -> Request:
        """A request with room for this model. A string is a user's message."""
        room = self.settings.max_tokens if self.may_think else min(ANSWER_TOKENS, self.settings.max_tokens)
        # Greedy decoding makes a thinking model loop, so that keeps its publisher's temperature.
        sampling = Sampling(max_tokens=max_tokens or room, temperature=None if self.may_think else 0, seed=1)
        turns = tuple(Message(role="user", content=one) if isinstance(one, str) else one for one in messages)
        return Request(model=self.served.label, messages=turns, sampling=sampling, **fields)

    async def send(self, request: Request) -> ProbeReply:
        """Run a request to its end. It leaves a recording whatever happens.

        Raises:
            InvalidRequest, EngineError: it was refused.
        """
        id = f"{self.probe.replace(' ', '-')}-{secrets.token_hex(3)}"
        path = self.recording = self.settings.folder / f"{id}.jsonl"
        recorder = Recorder(title=f"check: {self.probe}", prompts=True)
        summaries: list[Summary] = []
        try:
            prompt = self.model.prepare(request)
            stream = await self.model.open(
                self._router,
                prompt,
                id=id,
                options=self.served.options,
                labels={"model": self.served.label, "probe": self.probe},
                idle_timeout=self.settings.timeout,
                wait=math.inf,  # for a refusal, however late it comes. The idle timeout still ends the wait.
                record=True,
                on_end=summaries.append,
                recorder=recorder,
            )
        except ThinkrouteError as error:
            recorder.save_refusal(path, error)
            raise
        try:
            async with stream:
                async for _ in stream.events():
                    self.tokens = stream.output_tokens
                    if self.tokens > 2 * prompt.max_tokens + ANSWER_TOKENS:
                        break  # The engine ignores the limit, and may never stop.
        finally:
            # The stream has ended by now, so this doesn't wait, even after Ctrl-C.
            recorder.save(path, finished := await stream.wait())
        reply = ProbeReply(prompt, await stream.result(), finished, summaries[0])
        self.has_thought |= reply.has_thought
        self.replies.setdefault(self.probe, []).append(reply)
        return reply

    def decode(self, ids: list[int]) -> str:
        return str(self.model.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))
