"""Reads the format of a turn that is a series of messages, each with a header.

The headers of reasoning and of an answer show how a header says what its body is. A call either
names its tool in the header and has JSON for a body, or has a body in one of the call grammars.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from thinkroute.actors.detection.derivation.calls import guess_calls
from thinkroute.actors.detection.derivation.frame import Frame
from thinkroute.actors.detection.derivation.markers import atoms, gaps, markers_in
from thinkroute.actors.detection.derivation.turns import (
    ANSWER,
    KEY,
    NAME,
    ONE_CALL,
    SampleCall,
    TurnRenderer,
    Utterance,
)
from thinkroute.actors.dialects.families import JSON_CALLS
from thinkroute.schemas import Markers, Messages


def guess_messages(template: TurnRenderer, frame: Frame) -> Iterator[tuple[Messages, str]]:
    """Each plausible format, with any further end-of-turn marker that it shows."""
    messages = _headers(frame)
    body = messages.bodies[-1][0]

    def message(calls: Sequence[SampleCall]) -> str | None:
        """The message that has the first call. `None` if that isn't all the calls."""
        turn = template.turn(Utterance(calls=calls))
        parts = frame.split(turn)[1].split(frame.opener.strip()) if turn else []
        found = next((part for part in parts if NAME in part), "")
        for end in (*frame.ends, frame.message_close):
            found = found.rstrip().removesuffix(end)
        return found if all(call.name in found for call in calls) else None

    if (whole := message(ONE_CALL)) is None:
        yield replace(messages, envelope=JSON_CALLS), ""
        return
    before, _, after = whole.partition(NAME)
    addressed = _addressed(template, frame, messages, before)

    # The header names the tool, and the body is its arguments.
    if (found := gaps(after, body, KEY)) and "".join(found[1].split()) == '{"':
        end = after.rpartition("}")[2].strip()
        labels = tuple(dict.fromkeys([*messages.labels, *markers_in(before + found[0])]))
        header = Markers(before, found[0] + body)
        close = tuple(dict.fromkeys(filter(None, (*messages.close, end, *frame.ends))))
        yield replace(addressed, labels=labels, call_header=header, close=close), end

    # The body is a block of whole calls.
    repeated = NAME in after
    in_body = repeated and body in after.partition(NAME)[0]

    def envelope(calls: Sequence[SampleCall]) -> str | None:
        text = message(calls)
        if text and repeated:  # The header names the tool too, which is framing.
            return text.partition(body if in_body else NAME)[2]
        return text

    for calls, end in guess_calls(envelope):
        if in_body:
            header = Markers(before, after.partition(body)[0] + body)
            yield replace(addressed, envelope=calls, call_header=header), end
            continue
        # What follows the calls may end the turn, though it looks as if it closed their block.
        if calls.block.close and calls.block.close in _last_marker(whole, template, frame):
            yield (
                replace(messages, envelope=replace(calls, block=Markers(calls.block.open))),
                calls.block.close,
            )
        yield replace(messages, envelope=calls, named_envelope=repeated), end
        if not calls.block.close:  # Only the message's end closes the call.
            closed = replace(calls, block=Markers(calls.block.open, frame.message_close))
            yield replace(messages, envelope=closed, named_envelope=repeated), end


def _last_marker(message: str, template: TurnRenderer, frame: Frame) -> list[str]:
    """The marker that the message ends with, if nothing follows it in the turn."""
    turn = template.turn(Utterance(calls=ONE_CALL)) or ""
    return markers_in(message)[-1:] if frame.split(turn)[1].rstrip().endswith(message.rstrip()) else []


def _headers(frame: Frame) -> Messages:
    """How headers tell reasoning from an answer: by one word after a label, or as wholes."""
    assert frame.think
    thinking, answering = atoms(frame.think.open.strip()), atoms(frame.answer.open.strip())
    messages = Messages(
        close=(frame.message_close,),
        bodies=(("".join(thinking), "reasoning"), ("".join(answering), "content")),
        answer=frame.answer.open,
    )
    different = [n for n, pair in enumerate(zip(thinking, answering, strict=False)) if pair[0] != pair[1]]
    if len(thinking) != len(answering) or len(different) != 1 or not 0 < different[0] < len(thinking) - 1:
        return messages
    place = different[0]
    return replace(
        messages,
        bodies=(("".join(thinking[place + 1 :]), "content"),),
        labels=("".join(thinking[:place]),),
        channels=((thinking[place], "reasoning"), (answering[place], "content")),
    )


def _addressed(template: TurnRenderer, frame: Frame, messages: Messages, before_name: str) -> Messages:
    """The format, with what introduces a tool's name in a header."""
    found = re.search(r"(\S+?)(\w+\.)?$", before_name.split(">")[-1] or before_name)
    recipient, namespace = (found[1], found[2] or "") if found else ("", "")
    messages = replace(messages, recipient=recipient, namespace=namespace)
    if recipient not in messages.labels:
        return messages
    # Reasoning and answers are addressed too, and the text before a call may have an address of its own.
    recipients = dict(messages.channels)
    preamble = gaps(template.turn(Utterance(content=ANSWER, calls=ONE_CALL)), ANSWER)
    if preamble and (word := re.search(r"\w+", frame.split(preamble[0] + ANSWER)[1].partition(recipient)[2])):
        recipients.setdefault(word[0], "content")
    return replace(messages, labels=(), channels=(), recipients=tuple(recipients.items()))
