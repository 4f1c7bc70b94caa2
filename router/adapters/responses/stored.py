"""What a request takes from stored responses, and how a stored response lists its input.

An item's id holds its response's id, so any replica can find an item without an index of items.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from thinkroute.router.adapters.body import MAX_ENTRIES, excess_in, peek
from thinkroute.router.adapters.fields import Unreadable
from thinkroute.router.adapters.openai import PreviousResponseNotFound
from thinkroute.router.adapters.round_trip import unseal
from thinkroute.schemas.wire import responses as wire
from thinkroute.schemas.wire.common import Json, Page

MAX_REFERENCED = 4096
"""Each referenced response costs a look-up in the store."""

_ITEM_ID = re.compile(r"(?:rs|msg|fc|ctc|tsc|item)_([\w-]{1,128})_\d{1,9}", re.ASCII)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of a response's output item, or, with the prefix `item`, of an input item."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def is_reference(item: Json) -> bool:
    """Whether an input item is an `item_reference`, whose `type` is optional."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def previous_id(body: bytes) -> str | None:
    continuation = peek(body, wire.Continuation)
    return (continuation and continuation.previous_response_id) or None


def referenced_ids(body: bytes, prefix: str = "") -> list[str]:
    """The responses, newest first, that hold the items whose ids begin with `prefix`."""
    if b'"id"' not in body or excess_in(body):
        return []
    items = (peek(body, wire.Input) or wire.Input()).input
    if not isinstance(items, list) or len(items) > MAX_ENTRIES:
        return []
    wanted = (_wanted(item) for item in reversed(items) if type(item) is dict)
    responses = (found[1] for found in wanted if found and found[0].startswith(prefix))
    return list(dict.fromkeys(f"resp_{id}" for id in responses))[:MAX_REFERENCED]


def referenced_input_ids(body: bytes) -> list[str]:
    # A reference's type begins like an input item's id, and isn't worth reading the body again for.
    if body.count(b'"item_') == body.count(b'"item_reference"'):
        return []
    return referenced_ids(body, "item_")


def resolve(
    items: list[Json], referenced: Mapping[str, bytes], inputs: Mapping[str, list[Json]]
) -> list[Json]:
    """`items`, with the stored item in place of each that came as only an id, if it was found."""
    if not (referenced or inputs):
        return items
    outputs = (msgspec.json.decode(body, type=wire.Stored).output for body in referenced.values())
    stored = {item["id"]: item for output in outputs for item in output if item["status"] != "in_progress"}
    for id, given in inputs.items():
        stored |= {item_id("item", id, index): item for index, item in enumerate(given)}
    # An item is filled in only once, or a short request could repeat a long one without bound.
    return [stored.pop(found[0], item) if (found := _wanted(item)) else item for item in items]


def previous_not_found() -> PreviousResponseNotFound:
    message = "previous_response_id: that response was not found. It has expired or wasn't stored."
    return PreviousResponseNotFound(message, param="previous_response_id")


def earlier_items(previous: tuple[list[Json], bytes] | None) -> list[Json]:
    """The input and the output of the response that a request continues."""
    if previous is None:
        raise previous_not_found()
    items, body = previous
    stored = msgspec.json.decode(body, type=wire.Stored)
    if stored.status == "in_progress":
        raise Unreadable("previous_response_id", "that response is still in progress")
    return items + stored.output


def page(
    items: list[Json], response_id: str, after: str | None, limit: int, order: str, referable: bool
) -> Page:
    """One page of a response's input items."""
    if order not in ("asc", "desc"):
        raise Unreadable("order", "expected 'asc' or 'desc'")
    if not 1 <= limit <= 100:
        raise Unreadable("limit", "expected a number from 1 to 100")
    stem = response_id if referable else hashlib.sha256(response_id.encode()).hexdigest()[:24]
    entries = _listed(items, stem)[:: 1 if order == "asc" else -1]
    ids = [entry["id"] for entry in entries]
    if after is not None and after not in ids:
        raise Unreadable("after", "this response has no input item with that id")
    start = 0 if after is None else ids.index(after) + 1
    data = entries[start : start + limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return Page(data=data, first_id=first, last_id=last, has_more=start + limit < len(entries))


def _wanted(item: Json) -> re.Match[str] | None:
    """The id of an item that one of our responses must fill in. Its first group names that response."""
    if not isinstance(id := item.get("id"), str):
        return None
    if is_reference(item) or (item.get("type") == "reasoning" and not _has_reasoning(item)):
        return _ITEM_ID.fullmatch(id)
    return None


def _has_reasoning(item: Json) -> bool:
    def has_text(parts: Any) -> bool:
        if not isinstance(parts, list):
            return bool(parts)
        return any(isinstance(part, dict) and part.get("text") for part in parts)

    return (
        has_text(item.get("content"))
        or has_text(item.get("summary"))
        or bool(unseal(item.get("encrypted_content")))
    )


def _listed(items: list[Json], stem: str) -> list[Json]:
    """Items as the API returns them: each with a type, a status, and an id of its own."""
    seen: set[str] = set()
    entries = []
    for index, item in enumerate(items):
        id = item.get("id")
        if not isinstance(id, str) or id in seen:
            id = item_id("item", stem, index)
        seen.add(id)
        kind = "item_reference" if is_reference(item) else item.get("type") or "message"
        entry = {"status": "completed", **item, "type": kind, "id": id}
        if kind == "message" and isinstance(text := entry.get("content"), str):
            output = {"type": "output_text", "text": text, "annotations": []}
            by_model = entry.get("role") == "assistant"
            entry["content"] = [output if by_model else {"type": "input_text", "text": text}]
        entries.append(entry)
    return entries
