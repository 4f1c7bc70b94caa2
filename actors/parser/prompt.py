"""Where a stream starts, going by the end of its prompt (rules 4 and 5). It emits nothing."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from msgspec import Struct

from thinkroute.actors.parser.vocabulary import Decoder, Vocabulary
from thinkroute.schemas import Dialect, Messages, Options
from thinkroute.schemas.dialect import Start

_FIRST_WINDOW = 16


class Opening(Struct, frozen=True):
    start: Start
    tail: str = ""
    """What the prompt has written of the assistant's turn."""
    mask: str = ""
    decoder: Decoder | None = None
    """For a prompt of ids, which may end inside a character."""


def read_prompt(
    dialect: Dialect, prompt: str | Sequence[int], options: Options, vocabulary: Callable[[], Vocabulary]
) -> Opening:
    """Search backwards in growing windows, so that the cost is that of the last turn, not of the prompt."""
    openers, usual_endings = _signs_of(dialect)
    size = _FIRST_WINDOW
    while True:
        decoder = None
        if isinstance(prompt, str):
            text, mask = prompt[-size * 4 :], ""
        else:
            decoder = Decoder(vocabulary())
            text, mask = decoder.decode(prompt[-size:])
        # Most prompts end in a line with just the think opener, which the machine then needn't read.
        for ending in usual_endings:
            if text.endswith(ending) and (
                decoder is None or decoder.vocabulary.counts(ending, mask, len(text) - len(ending))
            ):
                return Opening("reasoning", decoder=decoder)
        begin = _end_of_last(openers, text, mask, decoder)
        # An end-of-turn marker after the last opener makes that an earlier turn.
        over = _end_of_last(dialect.ends, text, mask, decoder) > begin
        if begin >= 0 and not over:
            return Opening("undecided", text[begin:], mask[begin:], decoder)
        if over or not openers or len(prompt) <= (size if decoder else size * 4):
            break
        size *= 4

    if think := dialect.think:
        for marker, start in ((think.open, "reasoning"), (think.close, "content")):
            if _end_of_last([marker.rstrip()], text, mask, decoder) == len(text.rstrip()):
                return Opening("reasoning" if start == "reasoning" else "content")
    if options.thinking is None:
        return Opening(dialect.start)
    return Opening("reasoning" if options.thinking else "content")


def turn_opener(dialect: Dialect) -> str:
    """A marker after which `read_prompt` takes the rest of a prompt for the assistant's open turn."""
    return next(iter(_signs_of(dialect)[0]), "")


@lru_cache(maxsize=256)
def _signs_of(dialect: Dialect) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The markers that begin a turn, and the beginnings that only open the reasoning."""
    openers = tuple(filter(None, (dialect.turn.open.rstrip(), dialect.result_end)))
    if dialect.think is None or type(dialect.calls) is Messages:
        return openers, ()
    return openers, tuple(f"{opener}{gap}{dialect.think.open}\n" for opener in openers for gap in ("\n", ""))


def _end_of_last(markers: Sequence[str], text: str, mask: str, decoder: Decoder | None) -> int:
    """Where the last of these markers ends in the text, or -1."""
    end = -1
    for marker in markers:
        position = text.rfind(marker)
        while position >= 0 and decoder and not decoder.vocabulary.counts(marker, mask, position):
            position = text.rfind(marker, 0, position)
        if position >= 0:
            end = max(end, position + len(marker))
    return end
