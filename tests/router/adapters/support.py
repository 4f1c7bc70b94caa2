"""The official SDKs, wired straight to an adapter, and what each reads as one neutral summary."""

import json
import re
from dataclasses import dataclass, field

import anthropic
import httpx2
import openai

from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES
from thinkroute.schemas import ThinkrouteError, ToolCall, ToolCallDelta, ToolCallStart

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    MESSAGES: {"model": "m", "max_tokens": 9, "messages": HI},
    RESPONSES: {"model": "m", "input": HI},
    CHAT: {"model": "m", "messages": HI},
}
ADAPTERS = {"messages": MESSAGES, "responses": RESPONSES, "chat": CHAT}


def encode(adapter, **fields):
    return json.dumps(BODIES[adapter] | fields).encode()


def read(adapter, **fields):
    return adapter.read(encode(adapter, **fields))


def call(*pieces, index=0, id=None, name="ls", status="ok"):
    head = {"index": index, "id": id or f"call_{index}", "name": name}
    return [
        ToolCallStart(**head),
        *(ToolCallDelta(index=index, text=piece) for piece in pieces),
        ToolCall(**head, arguments="".join(pieces), status=status),
    ]


def stream(adapter, events, **fields):
    writer = adapter.writer(read(adapter, **fields).style, id="id-1", created=1, input_tokens=7)
    return writer.start() + b"".join(map(writer.feed, events))


def whole(adapter, events, **fields):
    return adapter.writer(read(adapter, **fields).style, id="id-1", created=1, input_tokens=7).whole(events)


def data_of(frames):
    return [json.loads(data) for data in re.findall(rb"^data: (\{.*)$", frames, re.MULTILINE)]


@dataclass
class Seen:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    """The id, name and arguments of each. Messages gives an object, and the others text."""
    ending: str | None = None


class Clients:
    """Both SDKs, answered with `events`. Every body that they get must match their own types strictly."""

    def __init__(self):
        self.events = []
        self.keep_alive = False
        self.exchange = None
        settings = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer), trust_env=False)
        self.anthropic = anthropic.Anthropic(base_url="http://127.0.0.1", http_client=http, **settings)
        self.openai = openai.OpenAI(base_url="http://127.0.0.1/v1", http_client=http, **settings)

    def _answer(self, request):
        adapter = ADAPTERS[request.url.path.split("/")[2]]
        try:
            self.exchange = adapter.read(request.content)
            if isinstance(self.events, Exception):
                raise self.events
        except ThinkrouteError as error:
            status, body = adapter.error(error)
        else:
            writer = adapter.writer(
                self.exchange.style, id=f"{adapter.id_prefix}1", created=1, input_tokens=7
            )
            if self.exchange.request.stream:
                frames = [writer.start()]
                for event in self.events:
                    frames += [writer.keep_alive() if self.keep_alive else b"", writer.feed(event)]
                headers = {"content-type": "text/event-stream"}
                return httpx2.Response(200, content=b"".join(frames), headers=headers)
            status, body = writer.whole(self.events)
        return httpx2.Response(status, content=body, headers={"content-type": "application/json"})

    def see(self, api, events, *, streamed):
        self.events = events
        return getattr(self, f"_{api}")(streamed)

    def _messages(self, streamed):
        ending = None
        try:
            if streamed:
                with self.anthropic.messages.stream(**BODIES[MESSAGES]) as events:
                    message = events.get_final_message()
            else:
                message = self.anthropic.messages.create(**BODIES[MESSAGES])
        except anthropic.APIStatusError as error:
            ending = f"raised {error.body['error']['message']}"
            if not streamed:
                return Seen(ending=ending)
            message = events.current_message_snapshot
        assert all(block.text for block in message.content if block.type == "text")
        return Seen(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"],
            ending or message.stop_reason,
        )

    def _responses(self, streamed):
        if streamed:
            with self.openai.responses.stream(**BODIES[RESPONSES]) as events:
                events = list(events)
            response = events[-1].response
        else:
            try:
                response = self.openai.responses.create(**BODIES[RESPONSES])
            except openai.APIStatusError as error:
                return Seen(ending=f"raised {error.body['message']}")
        items = response.output
        assert all(part.text for item in items if item.type == "message" for part in item.content)
        seen = Seen(
            "".join(part.text for item in items if item.type == "reasoning" for part in item.content),
            response.output_text,
            [(item.call_id, item.name, item.arguments) for item in items if item.type == "function_call"],
            response.status,
        )
        if streamed:
            texts = [seen.reasoning, seen.content, "".join(arguments for *_, arguments in seen.calls)]
            for name, text in zip(
                ["reasoning_text", "output_text", "function_call_arguments"], texts, strict=True
            ):
                assert (
                    "".join(event.delta for event in events if event.type == f"response.{name}.delta") == text
                )
        return seen

    def _chat(self, streamed):
        ending = None
        try:
            if streamed:
                with self.openai.chat.completions.stream(**BODIES[CHAT]) as events:
                    events.until_done()
            else:
                completion = self.openai.chat.completions.create(**BODIES[CHAT])
        except openai.APIError as error:
            ending = f"raised {error.body['message']}"
            if not streamed:
                return Seen(ending=ending)
        choice = (events.current_completion_snapshot if streamed else completion).choices[0]
        message = choice.message
        return Seen(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or []],
            ending or choice.finish_reason,
        )
