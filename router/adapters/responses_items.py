"""The input items of a Responses request: read into a history, and listed back."""

import hashlib

from thinkroute.router.adapters import reading
from thinkroute.router.adapters.carried import unseal
from thinkroute.router.adapters.history import History
from thinkroute.router.adapters.parts import text_of
from thinkroute.router.adapters.reading import each, invalid, typed
from thinkroute.router.adapters.responses_tools import SEARCH, Toolbox, flat_name
from thinkroute.schemas.wire import responses as wire
from thinkroute.schemas.wire.common import Json


def read_items(items: list[Json], path: str, history: History, toolbox: Toolbox) -> None:
    for kind, item, at in each(items, path, "message"):
        match kind:
            case "message":
                message = typed(item, wire.PastMessage, at)
                role = "system" if message.role == "developer" else message.role
                history.text(role, text_of(message.content, f"{at}.content"))
            case "reasoning":
                history.reasoning(_reasoning(typed(item, wire.PastReasoning, at)))
            case "function_call":
                call = typed(item, wire.PastFunctionCall, at)
                history.call(call.call_id, flat_name(call.name, call.namespace), call.arguments)
            case "custom_tool_call":
                custom = typed(item, wire.PastCustomCall, at)
                arguments = reading.json_text({"input": custom.input})
                history.call(custom.call_id, flat_name(custom.name, custom.namespace), arguments)
            case "tool_search_call":
                search = typed(item, wire.PastSearchCall, at)
                history.call(search.call_id, SEARCH, reading.json_text(search.arguments))
            case "function_call_output" | "custom_tool_call_output":
                result = typed(item, wire.CallOutput, at)
                history.result(result.call_id, text_of(result.output, f"{at}.output", from_tool=True))
            case "tool_search_output":
                found = typed(item, wire.LoadedTools, at)
                history.result(found.call_id or "", toolbox.load(found.tools, f"{at}.tools"))
            case "additional_tools":
                tools = typed(item, wire.LoadedTools, at).tools
                if history.answered:
                    history.text("system", toolbox.load(tools, f"{at}.tools"))
                else:
                    toolbox.declare(tools, f"{at}.tools")
            case "item_reference":
                raise reading.unsupported(at, kind, "send the item itself, or use previous_response_id")
            case _:
                raise reading.unsupported(at, kind, "the model reads messages, reasoning, calls and results")


def _reasoning(item: wire.PastReasoning) -> str:
    return (
        "".join(part.text for part in item.content or ())
        or unseal(item.encrypted_content)
        or "\n\n".join(part.text for part in item.summary or ())
    )


def listed(items: list[Json], response_id: str) -> list[Json]:
    """Items as the API returns them: each with a type, a status, and an id of its own."""
    stem = hashlib.sha256(response_id.encode()).hexdigest()[:24]
    seen: set[str] = set()
    entries = []
    for index, item in enumerate(items):
        id = item.get("id")
        if not isinstance(id, str) or id in seen:
            id = f"item_{stem}_{index}"
        seen.add(id)
        entry = {"status": "completed", **item, "type": item.get("type") or "message", "id": id}
        if entry["type"] == "message" and isinstance(text := entry["content"], str):
            output = {"type": "output_text", "text": text, "annotations": []}
            entry["content"] = [
                output if entry["role"] == "assistant" else {"type": "input_text", "text": text}
            ]
        entries.append(entry)
    return entries


def page(entries: list[Json], after: str | None, limit: int, order: str) -> tuple[list[Json], bool]:
    """One page of listed items, and whether more follow."""
    if order not in ("asc", "desc"):
        raise invalid("order", "expected 'asc' or 'desc'")
    if not 1 <= limit <= 100:
        raise invalid("limit", "expected a number from 1 to 100")
    entries = entries if order == "asc" else entries[::-1]
    ids = [entry["id"] for entry in entries]
    if after is not None and after not in ids:
        raise invalid("after", "this response has no input item with that id")
    start = 0 if after is None else ids.index(after) + 1
    return entries[start : start + limit], start + limit < len(entries)
