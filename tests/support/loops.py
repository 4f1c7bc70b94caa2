"""A conversation with tools through each official SDK, which returns every turn just as the SDK gave it."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

_IDS = ("prompt_token_ids", "token_ids", "sampled_mask")


@dataclass
class Turn:
    text: str
    calls: list[tuple[str, str]]
    """Each call's name and arguments."""
    ending: str
    """`stop`, `calls` or `cut`."""
    input_tokens: int
    output_tokens: int
    prompt_token_ids: list[int] | None
    token_ids: list[int] | None
    sampled_mask: list[int] | None
    call_ids: list[str] = field(compare=False)


def _ids(holder):
    return [getattr(holder, name, None) for name in _IDS]


class Conversation:
    """`tools` maps names to schemas. `fields` go into every request's body."""

    def __init__(self, url, question, tools, *, stream, strict=False, schema=None, **fields):
        self.url, self.tools, self.stream, self.strict, self.schema = url, tools, stream, strict, schema
        self.fields = fields
        self.history = [{"role": "user", "content": question}]

    def ask(self, choice="auto", max_tokens=60, **fields):
        """The next turn, which joins the history. `choice` is `auto`, `required` or a tool's name."""
        with self._client() as client:
            return self._ask(client, choice, max_tokens, self.fields | fields)

    def answer(self, turn, text):
        """Send the text as the result of each call, or as the user's words if there was none."""
        self.history += (
            self._results(turn.call_ids, text) if turn.calls else [{"role": "user", "content": text}]
        )

    def _client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)


class Chat(Conversation):
    def _ask(self, client, choice, max_tokens, fields):
        asked = {
            "model": "any",
            "messages": self.history,
            "max_completion_tokens": max_tokens,
            "tools": [
                {"type": "function", "function": {"name": name, "parameters": schema, "strict": self.strict}}
                for name, schema in self.tools.items()
            ],
            "tool_choice": {"type": "function", "function": {"name": choice}}
            if choice in self.tools
            else choice,
            "extra_body": fields,
        }
        if self.schema:
            asked["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": self.schema},
            }
        if self.stream:
            # The SDK's own `stream` raises at a cut.
            state = ChatCompletionStreamState()
            chunks = list(
                client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
            )
            for chunk in chunks:
                state.handle_chunk(chunk)
            reply, parts = (
                state.current_completion_snapshot,
                [part for chunk in chunks for part in chunk.choices],
            )
        else:
            reply = client.chat.completions.create(**asked)
            parts = reply.choices
        (first,) = reply.choices
        calls = first.message.tool_calls or []
        self.history.append(first.message.model_dump(exclude_none=True))
        assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
        return Turn(
            first.message.content or "",
            [(call.function.name, call.function.arguments) for call in calls],
            {"stop": "stop", "tool_calls": "calls", "length": "cut"}[first.finish_reason],
            reply.usage.prompt_tokens,
            reply.usage.completion_tokens,
            getattr(reply, "prompt_token_ids", None),
            *([id for part in parts for id in getattr(part, name, None) or ()] or None for name in _IDS[1:]),
            [call.id for call in calls],
        )

    def _results(self, ids, text):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id in ids]


class Responses(Conversation):
    def _ask(self, client, choice, max_tokens, fields):
        asked = {
            "model": "any",
            "input": self.history,
            "max_output_tokens": max_tokens,
            "tools": [
                {"type": "function", "name": name, "parameters": schema, "strict": self.strict}
                for name, schema in self.tools.items()
            ],
            "tool_choice": {"type": "function", "name": choice} if choice in self.tools else choice,
            "extra_body": fields,
        }
        if self.schema:
            asked["text"] = {"format": {"type": "json_schema", "name": "a", "schema": self.schema}}
        if self.stream:
            events = list(client.responses.create(**asked, stream=True))
            reply = events[-1].response
            text, arguments = (
                "".join(event.delta for event in events if event.type == f"response.{kind}.delta")
                for kind in ("output_text", "function_call_arguments")
            )
            assert text == reply.output_text
            assert arguments == "".join(getattr(item, "arguments", "") for item in reply.output)
        else:
            reply = client.responses.create(**asked)
        calls = [item for item in reply.output if item.type == "function_call"]
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens
        return Turn(
            reply.output_text,
            [(call.name, call.arguments) for call in calls],
            {"completed": "calls" if calls else "stop", "incomplete": "cut"}[reply.status],
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            *_ids(reply),
            [call.call_id for call in calls],
        )

    def _results(self, ids, text):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id in ids]


class Messages(Conversation):
    def _client(self):
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def _ask(self, client, choice, max_tokens, fields):
        plain = {"type": "any" if choice == "required" else choice}
        asked = {
            "model": "any",
            "messages": self.history,
            "max_tokens": max_tokens,
            "tools": [
                {"name": name, "input_schema": schema, "strict": self.strict}
                for name, schema in self.tools.items()
            ],
            "tool_choice": {"type": "tool", "name": choice} if choice in self.tools else plain,
            "extra_body": fields,
        }
        if self.schema:
            asked["output_config"] = {"format": {"type": "json_schema", "schema": self.schema}}
        if self.stream:
            with client.messages.stream(**asked) as events:
                (last,) = [event for event in events if event.type == "message_delta"]
                reply = events.get_final_message()
        else:
            reply = last = client.messages.create(**asked)
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.history.append({"role": "assistant", "content": reply.content})
        return Turn(
            "".join(block.text for block in reply.content if block.type == "text"),
            # The SDK reads the mark of a malformed call as an empty list.
            [(call.name, "[]]" if call.input == [] else json.dumps(call.input)) for call in calls],
            {"end_turn": "stop", "tool_use": "calls", "max_tokens": "cut"}[reply.stop_reason],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.output_tokens,
            *_ids(last),
            [call.id for call in calls],
        )

    def _results(self, ids, text):
        results = [{"type": "tool_result", "tool_use_id": id, "content": text} for id in ids]
        return [{"role": "user", "content": results}]
