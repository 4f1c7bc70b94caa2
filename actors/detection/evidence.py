"""Chooses a template's dialect, and keeps the evidence for the choice.

The known dialects that could fit are proved first, then those derived from the template.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct

from thinkroute.actors.detection.derivation.derive import derive
from thinkroute.actors.detection.derivation.frame import Frame, find_frame
from thinkroute.actors.detection.derivation.style import with_style
from thinkroute.actors.detection.derivation.turns import (
    ANSWER,
    MAX_SECONDS,
    ONE_CALL,
    VALUE,
    TurnRenderer,
    UnusableTemplate,
    Utterance,
)
from thinkroute.actors.detection.proof import Sample, Trial, make_samples, try_on
from thinkroute.actors.dialects.catalog import CATALOG
from thinkroute.actors.dialects.names import BUILT_IN
from thinkroute.actors.templates.sandbox import TemplateFailed, TemplateTooSlow
from thinkroute.schemas import Dialect, Messages

MAX_TEMPLATE = 256 * 1024
_MAX_DERIVED = 12
_COMMENT = re.compile(r"\{#.*?(?:#\}|\Z)", re.DOTALL)


class Candidate(NamedTuple):
    dialect: Dialect
    trials: list[Trial]
    """The test turns, up to the first that the dialect got wrong."""

    @property
    def passed(self) -> bool:
        return all(trial.passed for trial in self.trials)


class Evidence(Struct, frozen=True):
    dialect: Dialect | None = None
    attempts: Sequence[Candidate] = ()
    """Every dialect that was tried, in order. If one passed, it is the last."""
    failure: str = ""
    """Why there is no dialect, as a sentence."""
    unread: Sample | None = None
    """A turn in which no call grammar was recognised."""


def examine(
    source: str,
    *,
    dialects: Iterable[Dialect] = (),
    bos: str = "",
    eos: str = "",
    tokens: Collection[str] = (),
) -> Evidence:
    """Find the dialect of a template's text.

    Args:
        dialects: the caller's own dialects, which are tried first.
        bos, eos, tokens: the tokenizer's first, last and added tokens, where they are known.
    """
    if len(source) > MAX_TEMPLATE:
        return Evidence(failure=f"It is longer than {MAX_TEMPLATE // 1024} KiB.")
    try:
        return _examine(TurnRenderer(source, bos=bos), list(dialects), eos, tokens)
    except (TemplateFailed, UnusableTemplate) as error:
        return Evidence(failure=f"It can't be rendered: {str(error)[:300]}.")
    except TemplateTooSlow:
        return Evidence(failure=f"It can't be rendered: it runs for over {MAX_SECONDS:g} seconds.")


def _examine(template: TurnRenderer, own: list[Dialect], eos: str, tokens: Collection[str]) -> Evidence:
    # A fine-tune's comments may name the markers of the template that it began as.
    text = _COMMENT.sub("", template.source)
    signed = [dialect for dialect in (*own, *BUILT_IN) if _holds_signs(text, dialect)]
    if (frame := find_frame(template, tokens)) is None:
        # An excerpt of a template writes no turn, so its signs are all that there is to go by.
        return Evidence(signed[0]) if signed else Evidence(failure="It doesn't write an assistant's answer.")

    samples = make_samples(template, frame)
    with_calls = next((sample for sample in samples if sample.expected.calls), None)
    # Any dialect reads a bare answer, so one without signs has to read calls to count as proved.
    unsigned = [dialect for dialect in (*own, *BUILT_IN) if with_calls and dialect not in signed]
    known = [dialect for dialect in (*signed, *unsigned) if _opens_turns(dialect, frame, dialect in own)]
    known.sort(key=lambda dialect: dialect not in own)

    guesses: Iterable[Dialect] = islice(derive(template, frame, eos), _MAX_DERIVED)
    unseen_calls = not with_calls and _writes_calls_unseen(template, text)
    if unseen_calls:  # Nothing can be derived or proved, so only a known family's own opener will do.
        known, guesses = [dialect for dialect in known if _holds_call_opener(text, dialect)], ()
    if frame.unpaired:
        known = [one for one in known if one.think and frame.unpaired in one.think.open + one.think.close]
        guesses = ()

    attempts = []
    for attempt in _attempts(known, guesses, samples):
        attempts.append(attempt)
        if attempt.passed:
            found = attempt.dialect
            # Templates of one family differ in whitespace. The catalog has a dialect for each variant.
            settled = found in CATALOG or found in own
            return Evidence(found if settled else with_style(found, template, frame), attempts)
    if frame.unpaired:
        return Evidence(None, attempts, f"It has {frame.unpaired!r} for a think marker, but not its partner.")
    if unseen_calls:
        return Evidence(None, attempts, "It writes calls, but not for a test turn, so their form is unknown.")
    derived = [attempt for attempt in attempts if attempt.dialect not in known]
    if not derived:
        return Evidence(None, attempts, "It writes calls in a form that no call grammar has.", with_calls)
    title = max(derived, key=lambda attempt: len(attempt.trials)).trials[-1].sample.title
    return Evidence(None, attempts, f"The dialect derived from it misreads a test turn ({title}).")


def _attempts(
    known: Sequence[Dialect], derived: Iterable[Dialect], samples: Sequence[Sample]
) -> Iterator[Candidate]:
    """Try each dialect with repairs off, since repairs let a dialect read its neighbours' forms too.

    Some templates themselves slip, as by leaving a string unquoted. So the dialects with the
    template's own kind of grammar then get a second try, with repairs on.
    """
    tried = []
    for dialect in chain(known, derived):
        tried.append(dialect)
        yield Candidate(dialect, try_on(dialect, samples, repairs=False))
    kinds = {type(dialect.calls) for dialect in tried[len(known) :]}
    for dialect in tried:
        if type(dialect.calls) in kinds:
            yield Candidate(dialect, try_on(dialect, samples, repairs=True))


def _writes_calls_unseen(template: TurnRenderer, text: str) -> bool:
    """Whether a template that gave no sample of a call has code for one, which raises or needs a result."""
    turn = template.turn(Utterance(content=ANSWER, calls=ONE_CALL))
    if turn is None and "tool_calls" in text and "arguments" in text:
        return True
    return VALUE not in (turn or "") and VALUE in (template.prompt_after_result() or "")


def _holds_call_opener(text: str, dialect: Dialect) -> bool:
    calls = dialect.calls
    return calls is not None and (isinstance(calls, Messages) or calls.block.open in text)


def _holds_signs(text: str, dialect: Dialect) -> bool:
    return any(all(sign in text for sign in signs) for signs in dialect.signs)


def _opens_turns(dialect: Dialect, frame: Frame, own: bool) -> bool:
    """Whether the dialect can find the assistant's turn in a prompt. A caller's own may do without."""
    opener = dialect.turn.open.strip()
    return opener in frame.lead if opener else own
