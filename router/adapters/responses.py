"""OpenAI Responses: reading a request, and the bodies of its other routes."""

import msgspec

from thinkroute.router.adapters import reading
from thinkroute.router.adapters.adapter import OpenAIAdapter
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.history import History
from thinkroute.router.adapters.reading import invalid, typed
from thinkroute.router.adapters.responses_items import listed, page, read_items
from thinkroute.router.adapters.responses_tools import Toolbox
from thinkroute.router.adapters.responses_writer import ResponsesWriter
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas import Request, Sampling
from thinkroute.schemas.wire import responses as wire
from thinkroute.schemas.wire.common import Json, Page

# The fields that a response repeats from its request, and their defaults.
_ECHOED: Json = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_p": None,
}


class ResponsesAdapter(OpenAIAdapter):
    id_prefix = "resp_"

    def previous_id(self, body: bytes) -> str | None:
        """The response that a body continues. A bad body gives `None`, and `read` says why."""
        try:
            continuation: wire.Continuation = reading.decode(body, wire.Continuation)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        return continuation.previous_response_id or None

    def read(
        self, body: bytes, *, counting: bool = False, previous: tuple[list[Json], bytes] | None = None
    ) -> Exchange:
        """`previous` is the `Exchange.items` and the whole reply's body of the response continued."""
        fields = reading.load(body)
        asked = typed(fields, wire.Body)
        _refuse_unsupported(asked)
        earlier = _earlier_items(previous) if asked.previous_response_id else []
        items = (
            [{"role": "user", "content": asked.input}] if isinstance(asked.input, str) else asked.input or []
        )
        if not items and not earlier:
            raise invalid("input", "at least one item is required")

        history, toolbox = History(), Toolbox()
        offered = toolbox.declare(asked.tools or [], "tools")
        history.text("system", asked.instructions or "")
        read_items(earlier, "previous_response_id", history, toolbox)
        read_items(items, "input", history, toolbox)
        messages = history.messages()
        if not messages:
            raise invalid("input", "at least one item with content is required")
        tools, choice, name = toolbox.choose(asked.tool_choice or "auto")

        thinking, effort = reading.thinking_of(asked.reasoning.effort if asked.reasoning else None)
        format = (asked.text.format if asked.text else None) or wire.Format("text")
        request = Request(
            model=asked.model,
            messages=messages,
            tools=tools,
            tool_choice=choice,
            tool_name=name,
            parallel_calls=asked.parallel_tool_calls is not False,
            thinking=thinking,
            effort=effort,
            output_schema=reading.schema_of(format.type, format.schema, "text.format.schema"),
            sampling=Sampling(
                max_tokens=asked.max_output_tokens, temperature=asked.temperature, top_p=asked.top_p
            ),
            stream=bool(asked.stream),
        )
        echo = {key: default if fields.get(key) is None else fields[key] for key, default in _ECHOED.items()}
        style = Style(
            model=asked.model,
            used_call_ids=frozenset(history.call_ids),
            seal_reasoning="reasoning.encrypted_content" in (asked.include or ()),
            callees=toolbox.callees(),
            echo={**echo, "tools": offered},
        )
        return Exchange(
            request=request,
            style=style,
            store=asked.store is not False,
            background=bool(asked.background),
            items=earlier + items,
        )

    def writer(
        self, style: Style, *, id: str, created: int = 0, input_tokens: int = 0, after: int = -1
    ) -> Writer:
        """To resume, feed it from the first event: it sends only the frames numbered above `after`."""
        return ResponsesWriter(style, id, created, input_tokens, after)

    def count(self, input_tokens: int) -> bytes:
        return dumps({"object": "response.input_tokens", "input_tokens": input_tokens})

    def input_items(
        self, items: list[Json], *, id: str, after: str | None = None, limit: int = 20, order: str = "desc"
    ) -> bytes:
        """One page of the `Exchange.items` of the response `id`.

        Raises:
            InvalidRequest: `after`, `limit` or `order` is out of range.
        """
        data, has_more = page(listed(items, id), after, limit, order)
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return dumps(Page(data=data, first_id=first, last_id=last, has_more=has_more))

    def deleted(self, id: str) -> bytes:
        """The body that confirms a deletion."""
        return dumps({"id": id, "object": "response", "deleted": True})


def _refuse_unsupported(asked: wire.Body) -> None:
    reading.refuse_fields(asked, "conversation", "prompt", "top_logprobs", "moderation")
    if (logprobs := "message.output_text.logprobs") in (asked.include or ()):
        raise reading.unsupported("include", logprobs, "this server returns no log probabilities")
    if asked.background and asked.store is False:
        raise invalid("store", "a background response must be stored")


def _earlier_items(previous: tuple[list[Json], bytes] | None) -> list[Json]:
    if previous is None:
        raise invalid("previous_response_id", "that response was not found. It has expired or wasn't stored")
    items, body = previous
    stored = msgspec.json.decode(body, type=wire.Stored)
    if stored.status == "in_progress":
        raise invalid("previous_response_id", "that response is still in progress")
    return items + stored.output


RESPONSES = ResponsesAdapter()
