"""Finds what a template writes around a turn and its answer: all of a dialect but the calls.

It compares the generation prompts with turns that differ in one thing. What they all begin with
opens the turn, and what they all end with closes it.
"""

from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from thinkroute.actors.detection.derivation.markers import (
    atoms,
    beginnings,
    best_pair,
    borders,
    common_prefix,
    endings,
    gaps,
    is_marker,
    markers_in,
    starts_with,
    without_prefix,
    without_suffix,
)
from thinkroute.actors.detection.derivation.think import find_think
from thinkroute.actors.detection.derivation.turns import (
    ANSWER,
    EOS,
    NAME,
    NEXT_QUESTION,
    ONE_CALL,
    RESULT,
    THOUGHT,
    TWO_CALLS,
    VALUE,
    SampleCall,
    TurnRenderer,
    Utterance,
)
from thinkroute.schemas import Markers
from thinkroute.schemas.dialect import NO_MARKERS


class Frame(Struct, frozen=True, kw_only=True):
    lead: str
    """All that stands between the user's question and the assistant's turn. It ends with `opener`."""
    opener: str
    ends: tuple[str, ...]
    think: Markers | None
    answer: Markers
    preamble: Markers = NO_MARKERS
    """Around the text before calls, where that has markers of its own."""
    unpaired: str = ""
    """A think marker whose partner the template doesn't show. Then no dialect can be derived."""
    message_close: str = ""
    """If the turn is made of messages, what ends one before `opener` begins the next."""

    def split(self, rendered: str) -> tuple[str, str]:
        """A rendered turn as the prompt, which ends with the opener, and the model's output."""
        output = without_prefix(rendered, self.lead)
        if self.lead.endswith("\n"):
            output = output.removeprefix(self.lead[len(self.lead.rstrip()) :])
        return rendered[: len(rendered) - len(output)], _without_next_prompt(output, self.opener)

    def state_after(self, prompt: str) -> Literal["undecided", "reasoning", "content"]:
        """Where a generation prompt leaves the model."""
        prefill = without_prefix(prompt.rpartition(RESULT)[2], self.lead)
        if self.think and self.think.close in prefill:
            return "content"
        if self.think and self.think.open in prefill:
            return "reasoning"
        return "content" if self.answer.open and self.answer.open in prefill else "undecided"


def find_frame(template: TurnRenderer, tokens: Collection[str]) -> Frame | None:
    """`None` if the template writes no answer, or no generation prompt."""
    answer = gaps(template.turn(Utterance(content=ANSWER)), ANSWER)
    if answer is None or (default := template.prompt(None)) is None:
        return None
    on, off = _thinking_prompt(template) or default, template.prompt(False) or default
    # A template may turn thinking off with a word at the end of the question.
    off = off[max(off.find(atoms(on.lstrip())[0]), 0) :] if on.strip() else off
    earlier = gaps(template.earlier_turn(Utterance(content=ANSWER)), ANSWER, NEXT_QUESTION) or [answer[0], ""]
    turns = (Utterance(THOUGHT, ANSWER), Utterance(calls=ONE_CALL))
    heads = [head for reply in turns if (head := _head(template.turn(reply))) is not None]
    shared = common_prefix(on, default, off, answer[0], earlier[0], *heads)

    think = find_think(template, shared, [on, default, off, earlier[0]], tokens)
    unpaired = ""
    if think and not (think.open and think.close):
        unpaired = think.open or think.close
        think = None
    lead = _without_think(shared, think, on)
    lead = _without_call_opener(template, lead)
    question = template.question() or ""
    if answer[1].endswith(question) and earlier[1] and not starts_with(earlier[1], answer[1]):
        # Every conversation ends with the turn opener, so what the prompt adds is a part of the turn.
        lead = common_prefix(lead, question) if question.strip() else lead
    opener = _opener(lead, question, answer[1])
    after = _without_next_prompt(answer[1], opener).strip()

    between = gaps(template.turn(Utterance(THOUGHT, ANSWER)), THOUGHT, ANSWER)
    close, again, header = between[1].partition(opener.strip()) if between and opener else ("", "", "")
    if between and again and close.strip():
        close = close.strip()
        think = Markers(without_prefix(between[0], lead), close)
        ends = _ends(after.removeprefix(close), "")
        return Frame(
            lead=lead, opener=opener, ends=ends, think=think, answer=Markers(header), message_close=close
        )

    wrapper = _answer_markers(without_prefix(answer[0], lead), after, think)
    ends = _ends(after.removeprefix(wrapper.close), earlier[1].strip().removeprefix(wrapper.close))
    preamble = NO_MARKERS
    if found := gaps(template.turn(Utterance(content=ANSWER, calls=ONE_CALL)), ANSWER, NAME):
        own = _answer_markers(without_prefix(found[0], lead), found[1], think)
        if own.close and own.open != wrapper.open:
            preamble = own
    if ends and is_marker(trailer := template.trailer.strip()) and trailer != EOS:
        # The end of the whole conversation, which a model may write after that of its turn.
        ends += (trailer, (answer[1] + template.trailer).strip().removeprefix(wrapper.close))
    return Frame(
        lead=lead, opener=opener, ends=ends, think=think, answer=wrapper, preamble=preamble, unpaired=unpaired
    )


def calls_alone(template: TurnRenderer, frame: Frame, calls: Sequence[SampleCall]) -> str | None:
    """A turn of these calls, without its end, and without an empty think block or an empty answer."""
    if (turn := template.turn(Utterance(calls=calls))) is None:
        return None
    output = frame.split(turn)[1].rstrip()
    think = (frame.think.open, frame.think.close) if frame.think else ()
    for marker in (*think, *astuple(frame.answer), *astuple(frame.preamble)):
        output = without_prefix(output, marker)
    return output.removesuffix(max(filter(output.endswith, frame.ends), key=len, default=""))


def find_result_end(template: TurnRenderer, frame: Frame) -> str:
    """The end of a tool result, where the template writes no turn opener after it."""
    found = gaps(template.prompt_after_result(), RESULT)
    if not found or not frame.opener or frame.opener.strip() in found[1]:
        return ""
    tail = found[1].partition(frame.think.open)[0] if frame.think else found[1]
    return next(reversed(markers_in(tail.replace(EOS, ""))), "")


def find_end_after_calls(template: TurnRenderer) -> str:
    """The marker that introduces a tool's result, for a template whose turns have no end of their own."""
    turn = gaps(template.turn(Utterance(calls=ONE_CALL)), VALUE)
    more = gaps(template.prompt_after_result(), VALUE, RESULT)
    return (
        next((marker for marker in markers_in(more[1]) if marker not in turn[1]), "") if turn and more else ""
    )


def _thinking_prompt(template: TurnRenderer) -> str | None:
    """The prompt with thinking on. In some templates only a level of effort turns it on."""
    prompt = template.prompt(True)
    if prompt == template.prompt(False):
        return template.prompt(True, reasoning_effort="high", thinking_mode="enabled") or prompt
    return prompt


def _head(turn: str | None) -> str | None:
    """What comes before the first of our own words."""
    places = [turn.find(word) for word in (THOUGHT, ANSWER, NAME) if word in turn] if turn else []
    return turn[: min(places)] if turn and places else None


def _without_think(shared: str, think: Markers | None, prompt: str) -> str:
    """Take off as much of the think block as is in every prompt and turn."""
    if think and (place := prompt.rfind(think.open)) >= 0:
        return shared[:place]
    return shared


def _without_call_opener(template: TurnRenderer, lead: str) -> str:
    """Take off a sign that begins every part of a turn, where the prompt has written the first one."""
    found = gaps(template.turn(Utterance(calls=TWO_CALLS)), NAME, TWO_CALLS[1].name)
    if not found or without_prefix(found[0], lead).strip():
        return lead
    sign = endings(lead.strip())[-1].strip() if not borders(lead.strip()) else lead.split()[-1]
    return without_suffix(lead, sign) if found[1].rstrip().endswith(sign) and sign != lead.strip() else lead


def _opener(lead: str, question: str, after_answer: str) -> str:
    """The part of the lead that opens the assistant's turn, and doesn't merely close the user's."""
    if starts_with(lead, question) and (own := without_prefix(lead, question)).strip():
        return own.lstrip()
    closers = markers_in(after_answer)
    for end in (EOS, *(marker for marker in markers_in(lead)[:1] if marker in closers), *closers[:1]):
        if (own := lead.rpartition(end)[2]).strip() and own != lead:
            return own.lstrip()
    return lead.replace(EOS, "").lstrip()


def _without_next_prompt(output: str, opener: str) -> str:
    """Some templates open another turn after the last one, whether or not they are asked to."""
    turn, found, rest = output.rpartition(opener.strip()) if opener.strip() else ("", "", "")
    ours = any(word.lower() in rest.lower() for word in (THOUGHT, ANSWER, NAME, TWO_CALLS[1].name))
    return turn if found and not ours else output


def _answer_markers(before: str, after: str, think: Markers | None) -> Markers:
    for marker in (think.open, think.close) if think else ():
        before = before.rpartition(marker)[2]
    if not before.strip():
        return NO_MARKERS
    # Whatever else follows an answer, the last of it ends the turn.
    closers = beginnings(after)[1:]
    return best_pair([before], closers) if closers else Markers(before.strip())


def _ends(last: str, earlier: str) -> tuple[str, ...]:
    """The end-of-turn markers, from what follows the last answer and what follows an earlier one."""
    ends = [last := last.strip()]
    if places := borders(last):
        # An engine may leave out the final token, and a model may write nothing but that.
        ends += [last[: places[-1]].strip(), last[places[-1] :].strip()]
    if not last or not earlier.strip().startswith(last):
        ends += [marker for marker in markers_in(earlier)[:1] if earlier.strip().startswith(marker)]
    return tuple(dict.fromkeys(filter(None, ends)))
