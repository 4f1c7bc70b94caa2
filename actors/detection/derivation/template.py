"""Renders made-up replies through a chat template, in transformers' sandbox.

Each text in a made-up reply is a word that no template holds, so it can be found again in what is
rendered. This module first finds out how the template wants its messages spelled. It knows nothing
of dialects, and it is the only one here that runs a template.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import FrameType
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from thinkroute.actors.detection.derivation.markers import common_prefix, starts_with

QUESTION, NEXT_QUESTION, RESULT = "Zqquestion", "Zqfollowup", "Zqresult"
THOUGHT, ANSWER = "Zqthought", "Zqanswer"
NAME, OTHER_NAME = "zqfirst", "zqsecond"
KEY, OTHER_KEY, VALUE, OTHER_VALUE = "zqa", "zqb", "Zqvalue", "Zqother"
IDS = ("Zqid00001", "Zqid00002")
EOS = "<\ue000eos>"
"""Stands for the tokenizer's end-of-sequence token, which a template's text alone doesn't give."""

_MAX_SECONDS = 2.0  # Of CPU time, for all renderings together.
_MAX_RENDERED = 256 * 1024
_MAX_TURN = 8 * 1024  # Comparing turns takes more than linear time, and real ones are far shorter.

_PROPERTIES: dict[str, dict[str, Any]] = {
    KEY: {"type": "string"},
    OTHER_KEY: {"type": "string"},
    "zqcount": {"type": "integer"},
    "zqflag": {"type": "boolean"},
    "zqlist": {"type": "array", "items": {"type": "string"}},
    "zqobject": {"type": "object", "additionalProperties": {"type": "number"}},
}
TOOLS: list[dict[str, Any]] = [
    {
        "name": name,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {key: schema | {"description": "A value."} for key, schema in _PROPERTIES.items()},
            "required": [],
        },
    }
    for name in (NAME, OTHER_NAME)
]

# Every spelling of the switch at once. A template ignores the variables that it doesn't know.
_SWITCHES: dict[bool | None, dict[str, Any]] = {
    True: {"enable_thinking": True, "thinking": True},
    False: {"enable_thinking": False, "thinking": False},
    None: {},
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")

Message = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Reply(NamedTuple):
    """What an assistant says in one turn."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[Call] = ()


ONE_CALL = (Call(NAME, {KEY: VALUE}),)
TWO_CALLS = (*ONE_CALL, Call(OTHER_NAME, {KEY: OTHER_VALUE}))


class Spelling(NamedTuple):
    """How a template wants its input. The defaults are transformers' conventions."""

    tools: str = "wrapped"
    """`wrapped` in a `function` member, `flat`, as JSON text in the variable `functions`, or `none`."""
    content_parts: bool = False
    empty_content: str | None = ""
    text_arguments: bool = False
    flat_calls: bool = False
    named_ids: bool = False
    """The template writes a call's id in place of its name, so the id must hold the name."""
    reasoning: str = "field"
    """In a `field` of the message, in a content `part`, or in a list of `blocks`."""


class RenderError(Exception):
    """The template can't be used: it raises on every conversation, or takes too long, or writes too much."""


class _Refusal(RenderError):
    """The template didn't render this conversation, but may render others."""


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    """Stop a template that is still running when this thread's CPU clock reaches the deadline.

    The sandbox has no time limit and takes no hooks, so this traces the code that Jinja compiled.
    """
    lines = count()

    def on_line(frame: FrameType, event: str, arg: object) -> Any:
        if next(lines) % 1024 == 0 and time.thread_time() > deadline:
            raise RenderError(f"it runs for over {_MAX_SECONDS:g} seconds")
        return on_line

    usual = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == "<template>" else None)
    try:
        yield
    finally:
        sys.settrace(usual)


class Template:
    """A chat template. Its methods give what follows the user's question, or `None` if it raises.

    Raises:
        RenderError: it renders no conversation at all.
    """

    def __init__(self, source: str, *, bos: str = "") -> None:
        self.source = source
        self._bos = bos
        self._deadline = time.thread_time() + _MAX_SECONDS
        self.trailer = ""
        """What it writes after the last message, whoever wrote that. Turns are given without it."""
        self._turns: dict[str, str | None] = {}
        self.spelling = Spelling()
        self._learn_spelling()
        self.trailer = self._find_trailer()

    def prompt(self, thinking: bool | None = True, **variables: Any) -> str | None:
        """The generation prompt."""
        return self._tail([], prompt=True, **(_SWITCHES[thinking] | variables))

    def question(self) -> str | None:
        """The end of the user's turn, with no generation prompt."""
        return self._tail([], **_SWITCHES[True])

    def turn(self, reply: Reply, ids: Sequence[str] = IDS) -> str | None:
        """A reply that ends the conversation."""
        key = repr((reply, ids, self.spelling, self.trailer))
        if key not in self._turns:
            self._turns[key] = self._tail([self._assistant(reply, ids)], **_SWITCHES[True])
        return self._turns[key]

    def earlier_turn(self, reply: Reply, **variables: Any) -> str | None:
        """A reply that is neither the last message nor the last reply."""
        again = self._text("user", NEXT_QUESTION)
        return self._tail(
            [self._assistant(reply), again, self._text("assistant", "Yes."), again], **variables
        )

    def prompt_after_result(self, call_id: str = IDS[0]) -> str | None:
        """A call, its result and the generation prompt."""
        call = self._assistant(Reply(calls=ONE_CALL), ids=[call_id])
        result = self._text("tool", RESULT) | {"name": NAME, "tool_call_id": call["tool_calls"][0]["id"]}
        return self._tail([call, result], prompt=True, **_SWITCHES[True])

    def instructions(self, *, tools: bool) -> str:
        """The whole of a first prompt, with the system text that the template adds."""
        try:
            return self._render([], prompt=True, with_tools=tools, **_SWITCHES[True])
        except _Refusal:
            return ""

    def _learn_spelling(self) -> None:
        def writes(reply: Reply, *words: str) -> Callable[[], bool]:
            def check() -> bool:
                text = self.turn(reply) or ""
                # These show when a template prints a value of a type that it didn't expect.
                mangled = any(sign in text for sign in ("{'type': ", "{'blocks'", '{"type": "t', '{"blocks"'))
                return not mangled and all(word in text for word in words)

            return check

        self._choose(
            writes(Reply(content=ANSWER), ANSWER),
            [
                {"tools": tools, "content_parts": parts}
                for tools in ("wrapped", "flat", "functions", "none")
                for parts in (False, True)
            ],
        )
        self._render([], prompt=True)
        self._choose(
            writes(Reply(calls=ONE_CALL), NAME, VALUE),
            [
                {**form, "empty_content": empty, "text_arguments": text}
                for form in ({}, {"flat_calls": True}, {"named_ids": True})
                for empty in ("", None)
                for text in (False, True)
            ],
        )
        self.prints_dicts = repr(ONE_CALL[0].arguments) in (self.turn(Reply(calls=ONE_CALL)) or "")
        """Given arguments as an object, it writes a Python dict. It is then given JSON text instead."""
        if self.prints_dicts:
            self._choose(writes(Reply(calls=ONE_CALL), NAME, VALUE), [{"text_arguments": True}])
        before_answer = writes(Reply(THOUGHT, ANSWER), THOUGHT, ANSWER)
        before_call = writes(Reply(THOUGHT, calls=ONE_CALL), THOUGHT, VALUE)
        self._choose(
            lambda: before_answer() or before_call(),
            [{"reasoning": place} for place in ("field", "part", "blocks")],
        )

    def _choose(self, works: Callable[[], bool], choices: list[dict[str, Any]]) -> None:
        """Take the first of these changes to the spelling that works. If none does, change nothing."""
        before = self.spelling
        for choice in choices:
            self.spelling = before._replace(**choice)
            if works():
                return
        self.spelling = before

    def _find_trailer(self) -> str:
        question, prompt, turn = self.question(), self.prompt(), self.turn(Reply(content=ANSWER))
        if not (question and prompt and turn) or starts_with(turn, question):
            return ""
        opener = prompt.removeprefix(question).strip() if prompt.startswith(question) else ""
        shared = turn.partition(opener)[0] if opener and opener in turn else common_prefix(question, turn)
        trailer = question.removeprefix(shared) if question.startswith(shared) else ""
        return trailer if turn.endswith(trailer) else ""

    def _tail(self, messages: list[Message], *, prompt: bool = False, **variables: Any) -> str | None:
        try:
            text = self._render(messages, prompt=prompt, **variables)
        except _Refusal:
            return None
        _, asked, tail = text.rpartition(QUESTION)
        if self.trailer and self.trailer in tail:
            before, _, after = tail.rpartition(self.trailer)
            tail = before + after if prompt == bool(after) else tail
        if asked and len(tail) > _MAX_TURN:
            raise RenderError(f"it writes over {_MAX_TURN // 1024} KiB around a one-word answer")
        return tail if asked else None

    def _render(
        self, messages: list[Message], *, prompt: bool, with_tools: bool = True, **variables: Any
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        tools = self.spelling.tools if with_tools else "none"
        if tools == "functions":
            variables |= {"functions": json.dumps(TOOLS), "datetime": ""}
        elif tools != "none":
            variables["tools"] = TOOLS if tools == "flat" else [_wrapped(tool) for tool in TOOLS]
        try:
            with _until(self._deadline):
                rendered: Any = render_jinja_template(
                    [[self._text("user", QUESTION), *messages]],
                    chat_template=self.source,
                    add_generation_prompt=prompt,
                    bos_token=self._bos,
                    eos_token=EOS,
                    **variables,
                )
        except RenderError:
            raise
        except TemplateSyntaxError as error:
            raise _Refusal(f"it is broken at line {error.lineno}: {error.message}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise _Refusal(f"it raises {type(error).__name__}: {str(error)[:200]}") from None
        text: str = rendered[0][0]
        if len(text) > _MAX_RENDERED:
            raise RenderError(f"it writes over {_MAX_RENDERED // 1024} KiB for a one-word question")
        return text

    def _text(self, role: str, text: str) -> Message:
        return {"role": role, "content": [_part(text)] if self.spelling.content_parts else text}

    def _assistant(self, reply: Reply, ids: Sequence[str] = IDS) -> Message:
        spelling = self.spelling
        message = self._text("assistant", reply.content)
        if not reply.content and not spelling.content_parts:
            message["content"] = spelling.empty_content
        if reply.reasoning and spelling.reasoning == "part":
            thought = {"type": "thinking", "thinking": reply.reasoning}
            message["content"] = [thought, *([_part(reply.content)] if reply.content else [])]
        elif reply.reasoning and spelling.reasoning == "blocks":
            blocks = [_part(reply.reasoning, "thoughts"), _part(reply.content, "response")]
            message["content"] = {"blocks": [block for block in blocks if block["text"]]}
        elif reply.reasoning:
            message |= dict.fromkeys(_REASONING_FIELDS, reply.reasoning)
        for number, (name, arguments) in enumerate(reply.calls):
            written = json.dumps(arguments, ensure_ascii=False) if spelling.text_arguments else arguments
            call_id = f"functions.{name}:{number}" if spelling.named_ids else ids[number]
            function = {"name": name, "arguments": written}
            call = {"id": call_id, **(function if spelling.flat_calls else _wrapped(function))}
            message.setdefault("tool_calls", []).append(call)
        return message


def _part(text: str, kind: str = "text") -> Message:
    return {"type": kind, "text": text}


def _wrapped(function: Message) -> Message:
    return {"type": "function", "function": function}
