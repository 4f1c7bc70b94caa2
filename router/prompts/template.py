"""A model's chat template: it renders a conversation to marked text, ready for the encoder.

On loading, the template is tried out to learn its capabilities, its reasoning efforts and the tokens that it
assembles from pieces. After that it holds no state, so threads can share it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from thinkroute.actors.log import get_logger
from thinkroute.router.prompts import sandbox
from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.capabilities import Capabilities, find_capabilities
from thinkroute.router.prompts.conversation import ConversationWriter
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.fallbacks import fewer_messages, plainer_histories, plainer_tools
from thinkroute.schemas import Dialect, InvalidRequest, JsonCalls, Message, RequestTooLarge, Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MAX_TRIALS = 32

RESERVED = ("messages", "tools")
"""The variables that come from the request itself, and that template kwargs can't replace."""

_TOOL = Tool(name="greet", description="Greets.", parameters={"type": "object", "properties": {}})
_NO_CACHE = PromptCache(0)
_GREETING = (Message(role="user", content="Hello"),)


class ChatTemplate:
    """A compiled template, and what is known about it.

    Args:
        defaults: variables for every request. They win over ours, and lose to a request's own settings.

    Raises:
        ModelNotLoaded: the source isn't valid Jinja.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        dialect: Dialect,
        encoder: Encoder,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        marks = self._marks = encoder.marks
        self._writer = partial(ConversationWriter, dialect, marks)
        self._hints = dialect.template
        self._template = sandbox.compile_template(source, marks.mark)
        tokens = {role: text for role, text in tokenizer.special_tokens_map.items() if type(text) is str}
        self._variables: dict[str, Any] = {
            **{role: marks.mark(text) for role, text in tokens.items()},
            "add_generation_prompt": True,
            "documents": None,
            **dict(dialect.template.keep_reasoning),
            **(defaults or {}),
        }
        # No client's text is in these trials, so any token without a mark is one that the template assembled.
        assembled: set[str] = set()

        def trial(
            capabilities: Capabilities, messages: Sequence[Message], tools: Sequence[Tool], **variables: Any
        ) -> str | None:
            with suppress(Exception), sandbox.time_limit():
                text = self._run(capabilities, messages, tools, variables)
                assembled.update(marks.unmarked_tokens(text))
                return marks.strip(text)
            return None

        self.capabilities = find_capabilities(partial(trial, **self._thinking(True)))
        # The same conversations again, only to see the tokens of the branches for thinking off.
        find_capabilities(partial(trial, **self._thinking(False)))
        greet = partial(trial, self.capabilities, _GREETING, ())
        # Some templates print whatever effort they are given, though their models know only the usual three.
        named = {"low", "medium", "high", *re.findall(r"(?<=['\"])[a-z]+(?=['\"])", source)}
        self._efforts = [effort for effort in EFFORTS if effort in named and greet(reasoning_effort=effort)]
        self._off_by_default = "none" in self._efforts and greet() == greet(reasoning_effort="none")
        listed = trial(self.capabilities, _GREETING, [_TOOL]) or ""
        if self.capabilities.calls == "text" and isinstance(dialect.calls, JsonCalls):
            self.capabilities = replace(self.capabilities, shows_calls=dialect.calls.block.open in listed)
        if assembled:
            begun = marks.mark_beginnings(assembled, sandbox.constants(source))
            self._template = sandbox.compile_template(source, lambda text: marks.mark(begun.get(text, text)))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        note: str = "",
        thinking: bool | None = None,
        effort: str | None = None,
        variables: Mapping[str, Any] | None = None,
        cache: PromptCache = _NO_CACHE,
    ) -> str:
        """The conversation, up to where the assistant's next turn begins. `note` joins the system prompt.

        Raises:
            InvalidRequest: the template fails even on the plainest form, or the effort is unknown.
            RequestTooLarge: the template takes too long, even with the older turns in one message.
        """
        variables = {**self._switches(thinking, effort), **(variables or {})}
        try:
            with sandbox.time_limit():
                return self._first_that_works(messages, tools, variables, note, cache)
        except RequestTooLarge:
            if (fewer := fewer_messages(messages)) is None:
                raise
        get_logger().warning("the chat template is too slow, so older turns are quoted", turns=len(messages))
        with sandbox.time_limit(1 / 6):
            return self._first_that_works(fewer, tools, variables, note, cache)

    def _first_that_works(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        note: str,
        cache: PromptCache,
    ) -> str:
        errors = []
        for capabilities, listed in self._attempts(tools, variables):
            try:
                return self._run(capabilities, messages, listed, variables, note, cache)
            except Exception as error:  # a template is a program, and can raise anything
                errors.append(error)
        cause = self._marks.strip(str(errors[0]))[:300] or type(errors[0]).__name__
        raise InvalidRequest(
            f"The model's chat template can't render this request: {cause}", param="messages"
        ) from errors[0]

    def unusable(self, variables: Mapping[str, Any]) -> list[str]:
        """The names of the variables whose values the template fails on, such as an effort that it lacks."""
        if not variables:
            return []
        with sandbox.time_limit(1 / 4):
            if self._takes((), variables):
                return []
            # Each trial is a render, so past the first few the names are given up without one.
            return [
                name
                for index, (name, value) in enumerate(variables.items())
                if index >= _MAX_TRIALS or not self._takes((), {name: value})
            ]

    def _attempts(
        self, tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> Iterator[tuple[Capabilities, Sequence[Tool]]]:
        """The request as it is, and then, for as long as the template fails, in ever plainer forms."""
        yield self.capabilities, tools
        if not self._takes(tools, variables) and self._takes((), variables):
            tools = self._made_plain(tools, variables)
            yield self.capabilities, tools
        for capabilities in plainer_histories(self.capabilities):
            yield capabilities, tools

    def _made_plain(self, tools: Sequence[Tool], variables: Mapping[str, Any]) -> list[Tool]:
        """Simplify only the tools that the template fails on, which are found by halving the list."""
        if len(tools) <= 1:
            forms = (form for tool in tools for form in plainer_tools(tool))
            return next(([form] for form in forms if self._takes([form], variables)), list(tools))
        halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
        return [
            tool
            for half in halves
            for tool in (half if self._takes(half, variables) else self._made_plain(half, variables))
        ]

    def _takes(self, tools: Sequence[Tool], variables: Mapping[str, Any]) -> bool:
        try:
            self._run(self.capabilities, _GREETING, tools, variables)
        except Exception:
            return False
        return True

    def _run(
        self,
        capabilities: Capabilities,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        note: str = "",
        cache: PromptCache = _NO_CACHE,
    ) -> str:
        if capabilities.calls_need_tools and (not tools or capabilities.tools == "text"):
            capabilities = replace(capabilities, calls="text", results=False)
        conversation, definitions = self._writer(capabilities, cache).write(messages, tools, note)
        given = {**self._variables, **variables, "messages": conversation, "tools": definitions}
        return self._template.render(given)

    def _switches(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """The variables for the two settings. An effort becomes the nearest one that the template knows."""
        if effort is not None and effort not in EFFORTS:
            raise InvalidRequest(f"effort must be one of {', '.join(EFFORTS)}.", param="effort")
        switches = {} if thinking is None else self._thinking(thinking)
        if thinking is False:
            effort = "none"
        elif thinking and effort is None and self._off_by_default:
            effort = "medium"
        if effort is None:
            return switches
        if choices := [choice for choice in self._efforts if choice != "none" or effort == "none"]:
            wanted = EFFORTS.index(effort)
            nearest = min(reversed(choices), key=lambda choice: abs(EFFORTS.index(choice) - wanted))
            switches["reasoning_effort"] = nearest
        return switches | {flag: effort in efforts for flag, efforts in self._hints.effort_flags}

    def _thinking(self, on: bool) -> dict[str, Any]:
        return dict.fromkeys(self._hints.thinking, on)
