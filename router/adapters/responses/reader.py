"""Reads the body of a Responses request into an `Exchange`."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from thinkroute.router.adapters.body import EntryBudget, load
from thinkroute.router.adapters.content import ContentReader, UnreadAttachment, current_turn, newest_index
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.extensions import extend
from thinkroute.router.adapters.fields import REQUIRED, Unreadable, refuse_fields, type_of, typed, unsupported
from thinkroute.router.adapters.notes import note
from thinkroute.router.adapters.openai import responses_schema
from thinkroute.router.adapters.responses.echo import echo
from thinkroute.router.adapters.responses.stored import earlier_items, is_reference, resolve
from thinkroute.router.adapters.toolbox import SEARCH, Toolbox, flat_name
from thinkroute.router.adapters.turns import Role
from thinkroute.schemas import Request, Sampling
from thinkroute.schemas.wire import responses as wire
from thinkroute.schemas.wire.common import Content, Json

INCLUDE_LOGPROBS = "message.output_text.logprobs"


def read_request(
    body: bytes,
    previous: tuple[list[Json], bytes] | None,
    referenced: Mapping[str, bytes],
    inputs: Mapping[str, list[Json]],
) -> Exchange:
    fields = load(body)
    wrap_stray_items(fields.get("input"))
    asked = typed(fields, wire.Body)
    _refuse_unsupported(asked)
    earlier = earlier_items(previous) if asked.previous_response_id else []
    items = input_items(asked.input)
    if not items and not earlier:
        raise Unreadable("input", "at least one item is required")

    reader = ItemReader()
    reader.budget.spend(len(earlier) + len(items))
    items = resolve(items, referenced, inputs)
    declared = reader.toolbox.declare(asked.tools or [], "tools")
    reader.turns.add("system", asked.instructions or "")
    reader.read(earlier, "previous_response_id", newest=None)
    reader.read(items, "input", newest=newest_index(items))
    if not (messages := reader.turns.messages()):
        raise Unreadable("input", "at least one item with content is required")
    offered = reader.toolbox.choose(asked.tool_choice or "auto")

    reasoning = asked.reasoning or wire.Reasoning()
    wants_logprobs = asked.top_logprobs or INCLUDE_LOGPROBS in (asked.include or ())
    request = Request(
        model=asked.model,
        messages=messages,
        tools=offered.tools,
        tool_choice=offered.mode,
        tool_name=offered.name,
        only_listed_tools=offered.only_listed,
        parallel_calls=asked.parallel_tool_calls is not False,
        output_schema=responses_schema(asked.text),
        sampling=Sampling(
            max_tokens=asked.max_output_tokens, temperature=asked.temperature, top_p=asked.top_p
        ),
        stream=bool(asked.stream),
        logprobs=(asked.top_logprobs or 0) if wants_logprobs else None,
    )
    style = Style(
        model=asked.model,
        used_call_ids=frozenset(reader.turns.call_ids),
        # Where nothing is stored, the sealed copy is the only reasoning that some clients send back.
        seal_reasoning=asked.store is False or "reasoning.encrypted_content" in (asked.include or ()),
        reasoning_as_summary=(reasoning.summary or reasoning.generate_summary) not in (None, False, "none"),
        callees=reader.toolbox.callees(),
    )
    exchange = Exchange(
        request=request,
        style=style,
        store=asked.store is not False,
        background=bool(asked.background),
        items=earlier + items,
    )
    exchange = extend(exchange, fields, asked)
    settings = echo(fields, declared, exchange.request.ignored)
    return replace(exchange, style=replace(exchange.style, echo=settings))


def input_items(given: Content | None) -> list[Json]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


class ItemReader(ContentReader):
    """Reads input items, and follows the tools that they load on their way."""

    def __init__(self) -> None:
        super().__init__()
        self.toolbox = Toolbox(self.budget)

    def read(self, items: list[Json], path: str, *, newest: int | None) -> None:
        current = len(items) if newest is None else current_turn(items, prefill=False)
        for index, item in enumerate(items):
            self.turns.next_message()
            self.in_current_turn = index >= current
            at = f"{path}[{index}]"
            try:
                self._item(item, at, newest=index == newest)
            except Unreadable as error:
                if index == newest or isinstance(error, UnreadAttachment):
                    raise
                self._note(item)

    def _item(self, item: Json, at: str, *, newest: bool) -> None:
        match "item_reference" if is_reference(item) else type_of(item, at, "message"):
            case "message":
                message = typed(item, wire.PastMessage, at)
                if message.content is None and newest:
                    raise Unreadable(f"{at}.content", REQUIRED)
                role = "system" if message.role == "developer" else message.role
                self.message(role, message.content or "", f"{at}.content", newest=newest)
            case "reasoning":
                self.turns.reasoning(self.reasoning_in(item))
            case "function_call":
                call = typed(item, wire.PastFunctionCall, at)
                self.call(call.call_id, flat_name(call.name, call.namespace), call.arguments)
            case "custom_tool_call":
                custom = typed(item, wire.PastCustomCall, at)
                self.call(custom.call_id, flat_name(custom.name, custom.namespace), {"input": custom.input})
            case "tool_search_call":
                search = typed(item, wire.PastSearchCall, at)
                self.call(search.call_id, SEARCH, search.arguments)
            case "function_call_output" | "custom_tool_call_output":
                output = typed(item, wire.CallOutput, at)
                self.result(output.call_id, output.output, f"{at}.call_id")
            case "tool_search_output":
                found = typed(item, wire.LoadedTools, at)
                self.result(found.call_id, self.toolbox.load(found.tools, f"{at}.tools"), f"{at}.call_id")
            case "additional_tools":
                tools = typed(item, wire.LoadedTools, at).tools
                if self.turns.answered:
                    self.turns.add("system", self.toolbox.load(tools, f"{at}.tools"))
                else:
                    self.toolbox.declare(tools, f"{at}.tools")
            case "item_reference":
                if newest:
                    raise Unreadable(at, "that item was not found. It has expired or wasn't stored")
                # Reasoning that is gone needs no note: templates leave out old reasoning all the time.
                if not str(item.get("id")).startswith("rs_"):
                    self.turns.add("assistant", "[an earlier item left out: it is no longer stored]")
            case "compaction_trigger" if newest:
                raise unsupported(at, "compaction_trigger", "this server doesn't shorten a history")
            case _:
                self._note(item)

    def _note(self, item: Json) -> None:
        # A user's turn in the middle of a tool loop would make templates drop the loop's reasoning.
        by_model = item.get("role") == "assistant" or str(item.get("type")).endswith("_call")
        role: Role = "assistant" if by_model else "user"
        self.turns.add(role, note(item, self.budget))


def wrap_stray_items(items: Any) -> None:
    """Make a user's message of each earlier item that isn't an object, since items are stored and listed."""
    if isinstance(items, list):
        budget = EntryBudget()
        budget.spend(len(items))
        for index, item in enumerate(items[:-1]):
            if not isinstance(item, dict):
                items[index] = {"role": "user", "content": note(item, budget)}


def _refuse_unsupported(asked: wire.Body) -> None:
    refuse_fields(asked, "conversation", "prompt", "moderation")
    if asked.background and asked.store is False:
        raise Unreadable("store", "a background response must be stored")
