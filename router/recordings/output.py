"""A recording's raw output, token by token, with what became of each.

A stream's own actor replays it, with parsers that note the span of input behind each part. No router is
involved, so nothing is logged, counted or published.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.actor import Actor
from thinkroute.actors.channel import Channel
from thinkroute.actors.loop import running_loop
from thinkroute.actors.parser import Parser
from thinkroute.actors.policies import Policy
from thinkroute.router.recordings.replay import (
    CUT_SHORT,
    Recording,
    guarantees_of,
    item_of,
    tokenizer_for,
    without_tokens,
)
from thinkroute.router.recordings.steps import text_of
from thinkroute.schemas import Event, Finished, Options, TokenPart, ToolCall
from thinkroute.schemas.recording import Step


class OutputToken(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One token or, from an engine that gave text, one chunk. Its text may be empty."""

    text: str
    part: TokenPart | None = None
    """Where its text went. `None` if the recording doesn't tell, as for text that a chat upstream sent."""
    id: int | None = None
    at: float = 0.0
    """Seconds since the stream opened."""
    marker: bool = False
    """It is a special token, such as `<think>`, and not only spelled like one."""
    steered: bool = False
    """Steering wrote it for the model."""
    dropped: bool = False
    """Steering went back to before it, or a stop sequence or a limit had ended the stream."""
    joined: bool = False
    """It is the rest of the token before it, whose text went to more than one part."""


class Remark(Struct, frozen=True, kw_only=True):
    """Something that steering did before the token at the index `before`, which may be past the last."""

    before: int
    kind: Literal["early_end", "loop", "rewind"]


class TracedOutput(NamedTuple):
    tokens: list[OutputToken]
    remarks: list[Remark]
    events: list[Event]
    """What the stream published, down to `Finished`."""
    dropped_calls: list[ToolCall]
    """Those that the model wrote, and that weren't published."""


def raw_text(recording: Recording) -> str:
    """All that the model wrote, and that steering wrote for it."""
    return "".join(piece for step in recording.steps for piece in _written_pieces(recording, step))


def replay_events(recording: Recording) -> list[Event]:
    """What the stream published. Blocks, and must run in an event loop."""
    return _Replay(recording, tracing=False).events


def trace_output(recording: Recording) -> TracedOutput:
    """Blocks, and must run in an event loop."""
    replay = _Replay(recording, tracing=True)
    parts = {parser: _parts_of_input(parser) for parser in replay.parsers}
    tokens: list[OutputToken] = []
    remarks = []
    kept: list[int] = []  # where in `tokens` each token begins that no rewind has taken back
    for step, parser, offset in replay.readings:
        if step.rescued:
            remarks.append(Remark(before=len(tokens), kind=step.rescued))
        elif step.restart and step.restart.reason == "cancelled":
            remarks.append(Remark(before=len(tokens), kind="rewind"))
            if (count := step.restart.kept_ids) is not None and 0 <= count < len(kept):
                _drop(tokens, kept[count])
                del kept[count:]
        for stretches in _tokens_of(recording, step, parts[parser] if parser else None, offset):
            kept += [len(tokens)] if step.tokens else []
            tokens += stretches
    if isinstance(finished := replay.events[-1], Finished) and finished.stop_sequence:
        _drop_from_stop_sequence(tokens, finished.stop_sequence)
    sent = {(call.id, call.name, call.arguments) for call in replay.events if type(call) is ToolCall}
    dropped = [call for call in replay.calls if (call.id, call.name, call.arguments) not in sent]
    # A request that offers no tools gets its calls as a part of the answer.
    as_text = recording.header.requirements and recording.header.requirements.calls_as_text
    return TracedOutput(tokens, remarks, replay.events, [] if as_text else dropped)


class _Reading(NamedTuple):
    """The parser that read a step, and how many characters it had read before. `None` after the end."""

    step: Step
    parser: Parser | None
    offset: int


class _Replay(Policy):
    """Runs a recording to its end. It is also the stream's first policy, to see each call that is parsed."""

    def __init__(self, recording: Recording, *, tracing: bool) -> None:
        header = recording.header
        steps = without_tokens(recording.steps)
        ids, tokenizer = tokenizer_for(header.marker_tokens, steps)
        self.parsers: list[Parser] = []
        self.calls: list[ToolCall] = []
        self.readings: list[_Reading] = []

        def new_parser(options: Options | None, prompt: str | None = None) -> Parser:
            options = replace(options or Options(), tokens=tracing)
            self.parsers.append(
                Parser(
                    recording.dialect,
                    prompt=prompt,
                    tools=header.tools,
                    options=options,
                    tokenizer=tokenizer,
                    id=header.id or "",
                )
            )
            return self.parsers[-1]

        actor = Actor(
            header.id or "",
            new_parser(header.options, header.prompt),
            Channel(size=1, max_tokens=header.max_tokens, max_bytes=sys.maxsize, takes_ids=True),
            running_loop(),
            new_parser=new_parser,
            labels={},
            stop=header.stop,
            max_calls=header.max_calls,
            policies=[self, guarantees_of(header.requirements)] if header.requirements else [self],
            input_tokens=header.input_tokens,
            record=False,
        )
        for step in steps:
            parser = None if actor.channel.closed else self.parsers[-1]
            self.readings.append(_Reading(step, parser, parser.received if parser else 0))
            if parser:
                actor.accept(item_of(step, ids))
        actor.end(CUT_SHORT)
        self.events = actor.bus.events

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        self.calls += [event for event in events if type(event) is ToolCall]
        return events


def _written_pieces(recording: Recording, step: Step) -> list[str]:
    """The text of each token or chunk that a step adds to the raw output."""
    if step.event is not None:
        found = None if recording.header.parsed else text_of(step.event)
        return [found[0]] if found else []
    return step.raw or step.pieces or ([step.text] if step.text else [])


def _parts_of_input(parser: Parser) -> list[TokenPart]:
    """The part of each character that a finished parser has read."""
    assert parser.trace
    parts: list[TokenPart] = ["framing"] * parser.received
    for start, end, part in parser.trace.spans:
        parts[start:end] = [part] * (end - start)
    return parts


def _tokens_of(
    recording: Recording, step: Step, input_parts: list[TokenPart] | None, offset: int
) -> Iterator[Iterable[OutputToken]]:
    """Each token of a step, cut by part. If a parser read the step, it began at `offset` in its input."""
    pieces = _written_pieces(recording, step)
    size = sum(map(len, pieces))
    # One more than the characters, for a last token that has no text of its own.
    parts: list[TokenPart | None]
    if input_parts is None or step.event or recording.header.parsed:
        found = text_of(step.event) if step.event else None
        parts = [found[1] if found else step.part] * (size + 1)
    else:
        read = size if step.raw is None else min(size, len(step.text or ""))
        parts = ["framing"] * (size + 1)
        known = input_parts[offset : offset + read + 1]
        parts[size - read : size - read + len(known)] = known
    # A stop token that isn't the dialect's is kept from the parser.
    is_stop_token = step.sampled and step.text == "" and step.tokens > 0
    ids = step.ids if step.ids and len(step.ids) == len(pieces) else [None] * len(pieces)
    start = 0
    for id, piece in zip(ids, pieces, strict=True):
        token = OutputToken(
            text=piece,
            id=id,
            at=step.at,
            marker=is_stop_token or piece in recording.header.marker_tokens,
            steered=not step.sampled,
            dropped=input_parts is None,
        )
        yield _cut_by_part(token, parts[start : start + max(1, len(piece))])
        start += len(piece)


def _cut_by_part(token: OutputToken, parts: Sequence[TokenPart | None]) -> Iterator[OutputToken]:
    start = 0
    for part, run in groupby(parts):
        end = start + len(list(run))
        yield replace(token, text=token.text[start:end], part=part, joined=start > 0)
        start = end


def _drop(tokens: list[OutputToken], start: int) -> None:
    tokens[start:] = [replace(token, dropped=True) for token in tokens[start:]]


def _drop_from_stop_sequence(tokens: list[OutputToken], sequence: str) -> None:
    answer = [index for index, token in enumerate(tokens) if token.part == "content" and not token.dropped]
    left = "".join(tokens[index].text for index in answer).find(sequence)
    for index in answer if left >= 0 else ():
        token = tokens[index]
        if left < len(token.text):
            if left:
                rest = replace(token, text=token.text[left:], joined=True)
                tokens[index : index + 1] = replace(token, text=token.text[:left]), rest
            return _drop(tokens, index + bool(left))
        left -= len(token.text)
