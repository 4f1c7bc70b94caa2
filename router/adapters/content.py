"""Reads the content of messages and tool results into turns, for all three APIs.

Gateways and editors leave one API's blocks inside another's messages, so every reader knows every API's
blocks. One that can't be read is refused in the user's newest message, which the user can still change.
So is a file or a recording anywhere in the turn that the model is about to answer. Any other becomes a note.
"""

import re
from typing import Any

from thinkroute.router.adapters.body import EntryBudget
from thinkroute.router.adapters.fields import REQUIRED, Unreadable, json_text, type_of, typed, unsupported
from thinkroute.router.adapters.notes import note, prose
from thinkroute.router.adapters.round_trip import unseal
from thinkroute.router.adapters.turns import MessageDraft, Role, TurnBuilder
from thinkroute.schemas import Image
from thinkroute.schemas.wire import content as wire
from thinkroute.schemas.wire.common import Json

_TEXT = {"text", "input_text", "output_text"}
_REASONING = {"thinking", "redacted_thinking", "reasoning", "reasoning_text"}
_ATTACHMENT = re.compile("document|container_upload|(input_)?(file|audio|video)(_url)?")


class UnreadAttachment(Unreadable):
    """The model would answer a question about a file without having seen it."""


class ContentReader:
    """Reads one request. Each API's reader extends it with that API's messages or items."""

    block_gap = "\n"
    """What separates two texts of one message."""
    reasoning_block: str | None = None
    """The type of the block in which this API's replies give their reasoning, if there is one."""

    def __init__(self) -> None:
        self.turns = TurnBuilder()
        self.budget = EntryBudget()
        self.in_current_turn = False
        """The entry that is being read hasn't been answered yet."""

    def message(self, role: Role, content: Any, path: str, *, newest: bool = False) -> None:
        """Read a message's content. `newest` says that the conversation ends with this message."""
        if isinstance(content, str):
            self.turns.add(role, content)
            return
        blocks = self._blocks(content)
        # Results go first, next to their calls.
        result, others = None, []
        for index, block in enumerate(blocks):
            if type(block) is dict and block.get("type") == "tool_result":
                try:
                    result = self._tool_result(block, "")
                    continue
                except Unreadable:
                    pass
            others.append(index)
        # An image or a file beside a result is the tool's doing too: the user didn't choose it.
        chosen = self.in_current_turn and role == "user" and result is None
        gap = "\n\n"
        for index in others:
            try:
                pieces = self._read_block(blocks[index], f"{path}[{index}]" if chosen else "")
            except Unreadable as error:
                if chosen and newest:
                    raise
                if chosen and _is_attachment(blocks[index]):
                    raise UnreadAttachment(*error.explain()) from None
                pieces = [note(blocks[index], self.budget)]
            for piece in pieces:
                if isinstance(piece, str):
                    self.turns.add(role, piece, gap)
                    gap = self.block_gap
                elif result:
                    result.add(piece)
                elif role == "user":
                    self.turns.add(role, piece)
                else:
                    self.turns.add(role, note({"type": "image"}, self.budget), gap)

    def result(
        self, call_id: str | None, content: Any, id_path: str, *, failed: bool = False
    ) -> MessageDraft:
        """Read a tool's result. `id_path` is where its call's id should stand."""
        if (turn := self.turns.result(call_id)) is None:
            raise Unreadable(id_path, REQUIRED)
        if isinstance(content, str):
            turn.add(f"Error: {content}" if failed else content)
            return turn
        pieces = self._pieces_or_notes(content)
        if failed and pieces and isinstance(pieces[0], str):
            pieces[0] = f"Error: {pieces[0]}"
        elif failed:
            turn.add("Error: ")
        for piece in pieces:
            turn.add(piece)
        return turn

    def call(self, id: str | None, name: str, arguments: Any) -> None:
        """Add a past call, whose arguments came as JSON text or as a value."""
        if not isinstance(arguments, str):
            arguments = json_text({} if arguments is None else arguments)
        self.turns.call(id, name, arguments)

    def reasoning_in(self, block: Json) -> str:
        """The reasoning in a block or an item: its full text, else our sealed copy, else its summary."""
        full = block.get("thinking") or block.get("text") or block.get("content")
        if text := full if isinstance(full, str) else "".join(prose(full, self.budget)):
            return text
        sealed = unseal(block.get("signature") or block.get("encrypted_content"))
        return sealed or "\n\n".join(prose(block.get("summary"), self.budget))

    def pieces(self, kind: str, block: Json, at: str) -> list[str | Image]:
        """The texts and images of a block that may stand in a message or in a result."""
        match kind:
            case _ if kind in _TEXT:
                return [typed(block, wire.Text, at).text]
            case "refusal":
                return [typed(block, wire.Refusal, at).refusal]
            case "image" | "image_url" | "input_image":
                return [_image(kind, typed(block, wire.ImageBlock, at), at)]
            case "search_result":
                found = typed(block, wire.SearchResult, at)
                return self._under_heading([found.title, found.source], found.content)
            case "document":
                document = typed(block, wire.Document, at)
                if (source := document.source).type in ("text", "content"):
                    return self._under_heading(
                        [document.title, document.context], source.data or source.content
                    )
        raise unsupported(at, kind, "this server reads only text and images")

    def _read_block(self, block: Any, at: str) -> list[str | Image]:
        """Reasoning and calls go straight into the assistant's turn. Other blocks give their pieces."""
        if isinstance(block, str):
            return [block]
        kind = type_of(block, at)
        if kind in _TEXT and isinstance(text := block.get("text"), str):
            return [text]
        if kind in _REASONING:
            self.turns.reasoning(self.reasoning_in(block), foreign=kind != self.reasoning_block)
            return []
        if kind == "tool_use":
            use = typed(block, wire.ToolUse, at)
            self.call(use.id, use.name, use.input)
            return []
        if kind == "tool_result":
            self._tool_result(block, at)  # It failed on the first pass, and now raises with its path.
        return self.pieces(kind, block, at)

    def _tool_result(self, block: Json, at: str) -> MessageDraft:
        result = typed(block, wire.ToolResult, at)
        return self.result(
            result.tool_use_id, result.content, f"{at}.tool_use_id", failed=bool(result.is_error)
        )

    def _pieces_or_notes(self, content: Any) -> list[str | Image]:
        """The pieces of content that is never refused, such as a tool's output."""
        if isinstance(content, str):
            return [content]
        pieces: list[str | Image] = []
        for block in self._blocks(content):
            try:
                pieces += [block] if isinstance(block, str) else self.pieces(type_of(block, ""), block, "")
            except Unreadable:
                pieces.append(note(block, self.budget))
        return pieces

    def _under_heading(self, heading: list[str | None], content: Any) -> list[str | Image]:
        pieces = [*filter(None, heading), *self._pieces_or_notes(content)]
        texts = [piece for piece in pieces if isinstance(piece, str)]
        return ["\n".join(texts)] if len(texts) == len(pieces) else pieces

    def _blocks(self, content: Any) -> list[Any]:
        if not isinstance(content, list):
            return [] if content is None else [content]
        self.budget.spend(len(content))
        return content


def newest_index(entries: list[Any]) -> int:
    """Where the conversation ends. Clients put reminders in system messages after that."""
    index = len(entries) - 1
    while index > 0 and type(last := entries[index]) is dict and last.get("role") in ("system", "developer"):
        index -= 1
    return index


def current_turn(entries: list[Any], *, prefill: bool) -> int:
    """Where the user's messages that have no answer yet begin. With `prefill`, an answer may have begun."""
    roles = [entry.get("role") if type(entry) is dict else None for entry in entries]
    index = newest_index(entries)
    if prefill and roles[index] == "assistant":
        index -= 1
    while index >= 0 and roles[index] in ("user", "system", "developer"):
        index -= 1
    return index + 1


def _is_attachment(block: Any) -> bool:
    return (
        type(block) is dict
        and isinstance(kind := block.get("type"), str)
        and bool(_ATTACHMENT.fullmatch(kind))
    )


def _image(kind: str, block: wire.ImageBlock, at: str) -> Image:
    url: str | None
    if isinstance(block.image_url, wire.ImageUrl):
        url, detail = block.image_url.url, block.image_url.detail
    elif source := block.source:
        url, detail = f"data:{source.media_type};base64,{source.data}" if source.data else source.url, None
    else:
        url, detail = block.image_url, block.detail
    # An upstream that is given a `file:` URL may read its own disk.
    if not url or not url[:8].lower().startswith(("data:", "http://", "https://")):
        raise unsupported(at, kind, "an image needs its base64 data, or an http or https URL")
    return Image(url=url, detail=detail)
