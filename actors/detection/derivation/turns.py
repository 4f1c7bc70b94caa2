"""Renders made-up turns through a chat template.

Each text in a made-up turn is a word that no template holds, so it can be found again in what is
rendered. This module knows nothing of dialects, and it is the only one here that runs a template.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from thinkroute.actors.detection.derivation.markers import common_prefix, starts_with
from thinkroute.actors.templates.capabilities import Capabilities
from thinkroute.actors.templates.probing import find_spelling
from thinkroute.actors.templates.sandbox import SandboxedTemplate, TemplateFailed, deadline_in
from thinkroute.actors.templates.spelling import TemplateCall, TemplateMessage, spell
from thinkroute.schemas import Tool

QUESTION, NEXT_QUESTION, RESULT = "Zqquestion", "Zqfollowup", "Zqresult"
THOUGHT, ANSWER = "Zqthought", "Zqanswer"
NAME, OTHER_NAME = "zqfirst", "zqsecond"
KEY, OTHER_KEY, VALUE, OTHER_VALUE = "zqa", "zqb", "Zqvalue", "Zqother"
IDS = ("Zqid00001", "Zqid00002")
EOS = "<\ue000eos>"
"""Stands for the tokenizer's end-of-sequence token, which a template's text alone doesn't give."""

MAX_SECONDS = 5.0  # Of CPU time, for all renderings together.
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
_PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": "A value."} for key, schema in _PROPERTIES.items()},
    "required": [],
}
TOOLS = [Tool(name=name, description="A tool.", parameters=_PARAMETERS) for name in (NAME, OTHER_NAME)]

# Every spelling of the switch at once. A template ignores the variables that it doesn't know.
_SWITCHES: dict[bool | None, dict[str, Any]] = {
    True: {"enable_thinking": True, "thinking": True},
    False: {"enable_thinking": False, "thinking": False},
    None: {},
}


class SampleCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Utterance(NamedTuple):
    """What an assistant says in one turn."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[SampleCall] = ()


ONE_CALL = (SampleCall(NAME, {KEY: VALUE}),)
TWO_CALLS = (*ONE_CALL, SampleCall(OTHER_NAME, {KEY: OTHER_VALUE}))


class UnusableTemplate(Exception):
    """The template writes far too much to be a real one."""


class TurnRenderer:
    """A chat template. Its methods give what follows the user's question, or `None` if it raises.

    Raises:
        TemplateFailed: it renders no conversation at all.
        UnusableTemplate, TemplateTooSlow: here, and in any method.
    """

    def __init__(self, source: str, *, bos: str = "") -> None:
        self.source = source
        self._template = SandboxedTemplate(source)
        self._tokens = {"bos_token": bos, "eos_token": EOS}
        self._deadline = deadline_in(MAX_SECONDS)
        self._spelling = find_spelling(lambda variables: self._run(variables | _SWITCHES[True]))
        self._render([], prompt=True)
        self.trailer = ""
        """What it writes after the last message, whoever wrote that. Turns are given without it."""
        self.trailer = self._find_trailer()

    @property
    def prints_dicts(self) -> bool:
        """Whether it writes a Python dict, if it is given a call's arguments as an object."""
        as_object = replace(self._spelling, text_arguments=False)
        written = self._tail([_assistant(Utterance(calls=ONE_CALL))], spelling=as_object)
        return repr(ONE_CALL[0].arguments) in (written or "")

    def prompt(self, thinking: bool | None = True, **variables: Any) -> str | None:
        """The generation prompt."""
        return self._tail([], prompt=True, **(_SWITCHES[thinking] | variables))

    def question(self) -> str | None:
        """The end of the user's turn, with no generation prompt."""
        return self._tail([], **_SWITCHES[True])

    def turn(self, reply: Utterance, ids: Sequence[str] = IDS) -> str | None:
        """A reply that ends the conversation."""
        return self._tail([_assistant(reply, ids)], **_SWITCHES[True])

    def earlier_turn(self, reply: Utterance, **variables: Any) -> str | None:
        """A reply that is neither the last message nor the last reply."""
        again = TemplateMessage("user", NEXT_QUESTION)
        return self._tail(
            [_assistant(reply), again, TemplateMessage("assistant", "Yes."), again], **variables
        )

    def prompt_after_result(self, call_id: str = IDS[0]) -> str | None:
        """A call, its result and the generation prompt."""
        calling = _assistant(Utterance(calls=ONE_CALL), ids=[call_id])
        result = TemplateMessage("tool", RESULT, answers=(call_id, NAME))
        return self._tail([calling, result], prompt=True, **_SWITCHES[True])

    def instructions(self, *, tools: bool) -> str:
        """The whole of a first prompt, with the system text that the template adds."""
        try:
            return self._render([], prompt=True, tools=TOOLS if tools else (), **_SWITCHES[True])
        except TemplateFailed:
            return ""

    def _find_trailer(self) -> str:
        question, prompt, turn = self.question(), self.prompt(), self.turn(Utterance(content=ANSWER))
        if not (question and prompt and turn) or starts_with(turn, question):
            return ""
        opener = prompt.removeprefix(question).strip() if prompt.startswith(question) else ""
        shared = turn.partition(opener)[0] if opener and opener in turn else common_prefix(question, turn)
        trailer = question.removeprefix(shared) if question.startswith(shared) else ""
        return trailer if turn.endswith(trailer) else ""

    def _tail(self, messages: list[TemplateMessage], *, prompt: bool = False, **variables: Any) -> str | None:
        try:
            text = self._render(messages, prompt=prompt, **variables)
        except TemplateFailed:
            return None
        _, asked, tail = text.rpartition(QUESTION)
        if self.trailer and self.trailer in tail:
            before, _, after = tail.rpartition(self.trailer)
            tail = before + after if prompt == bool(after) else tail
        if asked and len(tail) > _MAX_TURN:
            raise UnusableTemplate(f"it writes over {_MAX_TURN // 1024} KiB around a one-word answer")
        return tail if asked else None

    def _render(
        self,
        messages: list[TemplateMessage],
        *,
        prompt: bool,
        tools: Sequence[Tool] = TOOLS,
        spelling: Capabilities | None = None,
        **variables: Any,
    ) -> str:
        spelled = spell(spelling or self._spelling, [TemplateMessage("user", QUESTION), *messages], tools)
        return self._run(variables | spelled | {"add_generation_prompt": prompt})

    def _run(self, variables: dict[str, Any]) -> str:
        text = self._template.render(self._tokens | variables, self._deadline)
        if len(text) > _MAX_RENDERED:
            raise UnusableTemplate(f"it writes over {_MAX_RENDERED // 1024} KiB for a one-word question")
        return text


def _assistant(reply: Utterance, ids: Sequence[str] = IDS) -> TemplateMessage:
    calls = [TemplateCall(id, *call) for id, call in zip(ids, reply.calls, strict=False)]
    return TemplateMessage("assistant", reply.content, reply.reasoning, calls)
