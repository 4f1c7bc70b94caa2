"""A recorded stream as a value: read from its file, written to one, or replayed through a router."""

import os
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors import Parser, get_dialect
from thinkroute.actors.dialects.files import from_stored
from thinkroute.actors.log import get_logger
from thinkroute.actors.policies.guarantees import CompiledRequirements, Guarantees
from thinkroute.actors.policies.stops import check_sequences
from thinkroute.actors.stream import Stream
from thinkroute.router.recordings.lines import read_header, read_step
from thinkroute.schemas import (
    Dialect,
    End,
    InvalidRecording,
    InvalidRequest,
    Item,
    Text,
    ThinkrouteError,
    Tokens,
)
from thinkroute.schemas.items import Rescue
from thinkroute.schemas.recording import Header, Requirements, Step

if TYPE_CHECKING:
    from thinkroute.router import Router

CUT_SHORT = End("error", error="The recording stops before its stream's end.")


class Recording(Struct, frozen=True):
    """One stream as its engine gave it."""

    header: Header
    steps: list[Step]
    dialect: Dialect

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, dialect: str | Dialect | None = None) -> Self:
        """Read and check a whole file. `dialect` replaces the one that it names, and voids its `Tokens`.

        Raises:
            InvalidRecording: with the file and the line at fault.
            UnknownDialect, OSError
        """
        chosen = None if dialect is None else get_dialect(dialect)
        header: Header | None = None
        steps: list[Step] = []
        skipped: list[int] = []
        with open(path, "rb") as file:
            for number, raw in enumerate(file, 1):
                try:
                    if not (line := raw.decode("utf-8-sig").strip()):
                        continue
                    if header is None:
                        header = read_header(line)
                        # The header is checked now, while its line is known.
                        check_sequences(header.stop)
                        chosen = Parser(chosen or from_stored(header.dialect), tools=header.tools).dialect
                    elif (step := read_step(line)) is None:
                        skipped.append(number)
                    elif steps and steps[-1].end:
                        raise ValueError("the stream has ended already. A file holds one stream")
                    else:
                        steps.append(step)
                except UnicodeDecodeError:
                    raise InvalidRecording(
                        f"{path}:{number}: this isn't UTF-8 text. Save it as UTF-8."
                    ) from None
                except (ValueError, msgspec.MsgspecError, RecursionError, ThinkrouteError) as error:
                    raise InvalidRecording(f"{path}:{number}: {str(error).rstrip('.')}.") from None
        if header is None or chosen is None:
            raise InvalidRecording(f"{path}:1: the file is empty.")
        if skipped:
            # A line that was mistyped by hand looks the same as one from a later release.
            log = get_logger(path=os.fspath(path))
            log.warning("skipped lines of unknown kinds", lines=len(skipped), first=skipped[0])
        return cls(header, steps if dialect is None else without_tokens(steps), chosen)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the file whole or not at all. It holds a user's text, so only its owner may read it."""
        partial = Path(f"{path}.partial")
        partial.touch(0o600)
        partial.write_bytes(msgspec.json.Encoder().encode_lines([self.header, *self.steps]))
        partial.replace(path)

    async def open(
        self,
        router: "Router",
        *,
        max_tokens: int | None = None,
        speed: float = 1.0,
        longest_pause: float | None = 0.0,
    ) -> Stream:
        """Replay it as a new stream. With `longest_pause=None` it keeps its recorded pace, times `speed`."""
        header = self.header
        steps = self.steps if max_tokens is None else without_tokens(self.steps)
        ids, tokenizer = tokenizer_for(header.marker_tokens, steps)
        # Call ids derive from the stream's id. A second replay in one router needs an id of its own.
        taken = header.id is not None and await router.status(header.id) is not None
        return await router.open(
            self.dialect,
            id=None if taken else header.id,
            source=_items(steps, ids, speed, longest_pause),
            tokenizer=tokenizer,
            max_tokens=min(filter(None, (max_tokens, header.max_tokens)), default=None),
            idle_timeout=None,
            **{name: getattr(header, name) for name in ("prompt", "tools", "options", "stop", "max_calls")},
            input_tokens=header.input_tokens,
            policies=[guarantees_of(header.requirements)] if header.requirements else [],
        )


def without_tokens(steps: list[Step]) -> list[Step]:
    """For a replay that reads the output otherwise than the stream did, which its `Tokens` wouldn't fit."""
    return [step for step in steps if type(step.event) is not Tokens]


async def _items(
    steps: list[Step], ids: dict[str, int], speed: float, longest: float | None
) -> AsyncGenerator[Item, None]:
    last = 0.0
    for step in steps:
        pause, last = (step.at - last) / speed, step.at
        if (pause := pause if longest is None else min(pause, longest)) > 0:
            await anyio.sleep(pause)
        yield item_of(step, ids)
    # The stream has closed this source by now, unless the file lacks its last line.
    yield CUT_SHORT


def item_of(step: Step, ids: dict[str, int]) -> Item:
    if step.end is not None:
        return End(step.end, step.usage, error=step.error, stop_sequence=step.stop_sequence, cause=step.cause)
    if step.rescued is not None:
        return Rescue(step.rescued)
    if step.text is not None:
        return Text(step.text, step.tokens)
    return step.event or step.restart or [ids[piece] for piece in step.pieces or ()]


def tokenizer_for(markers: Sequence[str], steps: Sequence[Step]) -> tuple[dict[str, int], Any]:
    """A tokenizer with one token for each piece. Replayed as text, a marker spelled in pieces would count."""
    from tokenizers import Tokenizer, decoders, models

    pieces = dict.fromkeys(["a", *markers, *(piece for step in steps for piece in step.pieces or ())])
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="a"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens(list(markers))
    return ids, tokenizer


def guarantees_of(requirements: Requirements) -> Guarantees:
    try:
        compiled = CompiledRequirements(requirements)
    except InvalidRequest as error:
        # Release 0.2.0 served some schemas that are refused now. Their recordings must still open.
        get_logger().warning("the replay checks no schema", reason=str(error))
        compiled = CompiledRequirements(replace(requirements, strict_tools={}, output_schema=None))
    return Guarantees(
        compiled, hold_answer=requirements.hold_answer, calls_as_text=requirements.calls_as_text
    )
