"""A model's chat template: it renders a conversation to marked text, ready for the encoder.

On loading, the template is tried out to learn its capabilities, its reasoning efforts, the corrections that
it needs and the tokens that it assembles from pieces. After that it holds no state, so threads can share it.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from thinkroute.actors.templates.capabilities import Capabilities
from thinkroute.actors.templates.probing import find_capabilities
from thinkroute.actors.templates.sandbox import SandboxedTemplate, TemplateFailed, deadline_in
from thinkroute.router.prompts import corrections
from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.conversation import ConversationWriter
from thinkroute.router.prompts.fallbacks import Fallback, plain_history, plain_tool
from thinkroute.router.prompts.marks import Marks
from thinkroute.schemas import Dialect, InvalidRequest, JsonCalls, Message, PastCall, Tool
from thinkroute.schemas.wire.common import Json

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
RESERVED = ("messages", "tools")
"""The variables that come from the request itself, and that template kwargs can't replace."""

# Of CPU time, for all the trials at start. A real template takes a fraction of a second.
MAX_TRIAL_SECONDS = 10.0
_MAX_TRIED_VARIABLES = 32

_TOOL = Tool(name="greet", description="Greets.", parameters={"type": "object", "properties": {}})
_NO_CACHE = PromptCache(0)
_GREETING = (Message(role="user", content="Hello"),)
_FAREWELL = (Message(role="user", content="Goodbye"),)
_CALL = PastCall(id="call00001", name="greet", arguments='{"name": "Qcall"}')
_SAID_AND_CALLED = (*_GREETING, Message(role="assistant", content="Qsaid", tool_calls=(_CALL,)))


class MarkedText(NamedTuple):
    text: str
    fallbacks: tuple[Fallback, ...]
    """What the template failed on, and so got in a plainer form."""


class ChatTemplate:
    """A compiled template, and what is known about it.

    Args:
        defaults: variables for every request. They win over ours, and lose to a request's own settings.

    Raises:
        TemplateFailed: the source isn't valid Jinja, or doesn't write the user's message.
        TemplateTooSlow: here, and in any method that takes a deadline.
    """

    def __init__(
        self, tokenizer: Any, source: str, dialect: Dialect, marks: Marks, defaults: Mapping[str, Any]
    ) -> None:
        self._dialect, self._marks, self._hints = dialect, marks, dialect.template
        self._template = SandboxedTemplate(source, marks.mark)
        tokens = {role: text for role, text in tokenizer.special_tokens_map.items() if type(text) is str}
        self._variables: Json = {
            **{role: marks.mark(text) for role, text in tokens.items()},
            "add_generation_prompt": True,
            "documents": None,
            **dict(dialect.template.keep_reasoning),
            **defaults,
        }
        self._shows_calls = True
        deadline = deadline_in(MAX_TRIAL_SECONDS)
        # No client's text is in these trials, so any token without a mark is one that the template assembled.
        assembled: set[str] = set()

        def trial(variables: Json, **switches: Any) -> str:
            text = self._template.render(self._variables | switches | variables, deadline)
            assembled.update(marks.unmarked_tokens(text))
            return marks.strip(text)

        def greet(*tools: Tool, messages: Sequence[Message] = _GREETING, **switches: Any) -> str | None:
            try:
                return trial(self._write(self.capabilities, messages, tools), **switches)
            except TemplateFailed:
                return None

        self.capabilities = find_capabilities(partial(trial, **self._thinking(True)), self._write)
        # The same conversations again, only to see the tokens of the branches for thinking off.
        find_capabilities(partial(trial, **self._thinking(False)), self._write)
        # Some templates print whatever effort they are given, though their models know only the usual three.
        named = {"low", "medium", "high", *re.findall(r"(?<=['\"])[a-z]+(?=['\"])", source)}
        self._efforts = [effort for effort in EFFORTS if effort in named and greet(reasoning_effort=effort)]
        self._off_by_default = "none" in self._efforts and greet() == greet(reasoning_effort="none")
        listing = greet(_TOOL)
        if (greeting := greet()) is not None and greeting == greet(messages=_FAREWELL):
            raise TemplateFailed(
                "it leaves the user's message out of the prompt. It may be only a part of a template, or "
                "one for a program that gives it other variables than transformers does."
            )
        if not self.capabilities.calls and isinstance(dialect.calls, JsonCalls):
            self._shows_calls = dialect.calls.block.open in (listing or "")

        def tool_loop(tools: Sequence[Tool]) -> str:
            return greet(*tools, messages=corrections.TOOL_LOOP) or ""

        if self._hints.raw_results and corrections.quotes_results(tool_loop, dialect):
            self.capabilities = replace(self.capabilities, verbatim_results=True)
        self._declares_tools = self._hints.typescript_tools and corrections.abridges_types(tool_loop)
        said = greet(_TOOL, messages=_SAID_AND_CALLED) or ""
        self.moves_preambles = self.capabilities.preamble != "together" or said.find("Qsaid") > said.find(
            "Qcall"
        )
        """The text before a call doesn't stand before it in the same turn."""
        if assembled:
            begun = marks.mark_beginnings(assembled, self._template.constants)
            self._template = SandboxedTemplate(source, lambda text: marks.mark(begun.get(text, text)))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        *,
        note: str,
        variables: Json,
        deadline: float,
        cache: PromptCache,
    ) -> MarkedText:
        """The conversation, up to where the assistant's next turn begins. `note` joins the system prompt.

        Raises:
            InvalidRequest: the template fails even on the plainest form.
        """

        def run(can: Capabilities, listed: Sequence[Tool]) -> str:
            given = self._variables | variables | self._write(can, messages, listed, note, cache)
            return self._template.render(given, deadline)

        steps: list[tuple[Fallback, ...]] = (
            [(), ("tools",), ("history",), ("tools", "history")] if tools else [(), ("history",)]
        )
        failures = []
        for fallbacks in steps:
            can = plain_history(self.capabilities) if "history" in fallbacks else self.capabilities
            listed = [*map(plain_tool, tools)] if "tools" in fallbacks else tools
            try:
                text = self._declares_tools and corrections.with_our_declarations(partial(run, can), listed)
                return MarkedText(text or run(can, listed), fallbacks)
            except TemplateFailed as failure:
                failures.append(failure)
        cause = self._marks.strip(str(failures[0].__cause__))[:300] or type(failures[0].__cause__).__name__
        raise InvalidRequest(
            f"The model's chat template can't render this request: {cause}", param="messages"
        ) from failures[0]

    def unusable(self, variables: Json, deadline: float) -> list[str]:
        """The names of the variables whose values the template fails on, such as an effort that it lacks."""

        def takes(tried: Json) -> bool:
            try:
                self._template.render(
                    self._variables | tried | self._write(self.capabilities, _GREETING), deadline
                )
            except TemplateFailed:
                return False
            return True

        if not variables or takes(variables):
            return []
        # Each trial is a render, so past the first few the names are given up without one.
        return [
            name
            for index, (name, value) in enumerate(variables.items())
            if index >= _MAX_TRIED_VARIABLES or not takes({name: value})
        ]

    def _write(
        self,
        can: Capabilities,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        note: str = "",
        cache: PromptCache = _NO_CACHE,
    ) -> Json:
        if can.calls_need_tools and (not tools or can.tools == "none"):
            can = replace(can, calls=False, results=False)
        writer = ConversationWriter(self._dialect, self._marks, can, cache)
        return writer.write(messages, tools, note, shows_calls=self._shows_calls)

    def switches(self, thinking: bool | None, effort: str | None) -> Json:
        """The variables for the two settings. An effort becomes the nearest one that the template knows.

        Raises:
            InvalidRequest: the effort is unknown.
        """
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
