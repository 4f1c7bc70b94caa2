"""A chat template, and what it takes, which is found out by trying it."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateSyntaxError
from msgspec.structs import replace

from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.history import Habits, History
from thinkroute.router.prompts.probes import PROBES, Probe
from thinkroute.schemas import Dialect, InvalidRequest, Message, ModelNotLoaded, Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# Templates drop earlier reasoning unless told not to, and then no prompt extends the one before it.
KEEP_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}


class ChatTemplate:
    """Renders conversations through transformers. The text that it gives is escaped, ready for `Encoder`."""

    def __init__(self, tokenizer: Any, source: str, dialect: Dialect, encoder: Encoder) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._dialect = dialect
        self._encoder = encoder
        self.habits = Habits()
        self._compile()
        for probe in PROBES:
            self.habits = self._learn(probe)
        # Some templates print whatever effort they are given, though their models know only the usual three.
        named = {"low", "medium", "high", *re.findall(r"(?<=['\"])[a-z]+(?=['\"])", source)}
        self._efforts = [
            effort for effort in EFFORTS if effort in named and self._greet(reasoning_effort=effort)
        ]
        self._off_by_default = "none" in self._efforts and self._greet() == self._greet(
            reasoning_effort="none"
        )

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        note: str = "",
        thinking: bool | None = None,
        effort: str | None = None,
    ) -> str:
        """The conversation, up to where the assistant's next turn begins.

        Raises:
            InvalidRequest: the template raised, or the effort is unknown.
        """
        switches = self._switches(thinking, effort)
        try:
            return self._render(self.habits, messages, tools, note, **switches)
        except Exception as error:  # a template is a program, and can raise anything
            cause = self._encoder.unescape(str(error))[:300] or type(error).__name__
            raise InvalidRequest(
                f"The model's chat template can't render this request: {cause}", param="messages"
            ) from error

    def _compile(self) -> None:
        try:
            self._render(self.habits, [Message(role="user", content="Hello")], (), "")
        except TemplateSyntaxError as error:
            raise ModelNotLoaded(
                f"The chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        except Exception:
            return  # it runs, and may well take other conversations

    def _render(
        self, habits: Habits, messages: Sequence[Message], tools: Sequence[Tool], note: str, **switches: Any
    ) -> str:
        conversation, specs = History(self._dialect, habits, self._encoder.escape).spell(
            messages, tools, note
        )
        text: str = self._tokenizer.apply_chat_template(
            conversation,
            tools=specs,
            chat_template=self._source,
            add_generation_prompt=True,
            tokenize=False,
            **KEEP_REASONING,
            **switches,
        )
        return text

    def _switches(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """Every spelling of the two settings. A template ignores the variables that it doesn't know."""
        if effort is not None and effort not in EFFORTS:
            raise InvalidRequest(f"effort must be one of {', '.join(EFFORTS)}.", param="effort")
        switches: dict[str, Any] = {}
        if thinking is not None:
            switches = {"enable_thinking": thinking, "thinking": thinking}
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
        return switches | {"low_effort": effort in ("minimal", "low"), "medium_effort": effort == "medium"}

    def _greet(self, **switches: Any) -> str | None:
        return self._try(self.habits, [Message(role="user", content="Hello")], (), **switches)

    def _try(
        self, habits: Habits, messages: Sequence[Message], tools: Sequence[Tool], **switches: Any
    ) -> str | None:
        try:
            return self._render(habits, messages, tools, "", **switches)
        except Exception:
            return None

    def _learn(self, probe: Probe) -> Habits:
        """The first of the probe's choices under which nothing is lost. If none is, requests will tell."""
        for choice in probe.choices:
            habits = replace(self.habits, **choice)
            text = self._try(habits, probe.messages, probe.tools, enable_thinking=True, thinking=True)
            if text is not None and probe.passes(text):
                return habits
        return self.habits
