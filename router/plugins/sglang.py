"""The plug-in for SGLang's server.

SGLang passes an output through a reasoning detector, and that one's "normal text" through a tool detector.
One parser must see all of it, so our reasoning detector does all the parsing. Where our tool detector comes
next, the normal text is then not the answer but frames that hold the answer and the calls, which the tool
detector only unpacks. Without our reasoning detector before it, the tool detector parses by itself.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from sglang.srt.function_call.base_format_detector import BaseFormatDetector
from sglang.srt.function_call.core_types import StreamingParseResult as CallResult
from sglang.srt.function_call.core_types import ToolCallItem
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser, StreamingParseResult
from sglang.srt.parser.response_template import GRAMMAR_FROM_START, ResponseTemplateReasoningDetector
from sglang.srt.runtime_context import get_serving
from xgrammar import StructuralTag

from thinkroute.actors import Parser
from thinkroute.router.plugins.deltas import Delta, Deltas
from thinkroute.router.plugins.host import NAME, HostModel, host_model, require
from thinkroute.router.plugins.tools import call_grammar, read_tools
from thinkroute.schemas import Event, Messages, Options

# Starts each frame. It is random, so that no model's text can pass for a frame.
_FRAME = f"\0{secrets.token_hex(8)}"
_SWITCHES = ("enable_thinking", "thinking")
_read_frame = msgspec.json.Decoder(Delta).decode


class _Answer(str):
    """The answer of a whole output that has been parsed and has no call, whatever markers it quotes."""


def _finish(parser: Parser) -> Sequence[Event]:
    """A detector isn't told why the output ended. Inside a thought or a call, a cut is the safe guess."""
    return parser.finish("length" if parser.phase in ("reasoning", "call") else "stop")


def _reasoning_default(model: HostModel) -> str | None:
    """SGLang's word for when a grammar waits for reasoning. It asks about a template that is new to it.

    A variable's name means "unless that is false". With `explicit_` before it, it means "if that is true".
    """
    if not model.thinks:
        return None
    if switch := model.switch({}):
        return switch if switch in _SWITCHES else _SWITCHES[0]
    if switch := next((name for name in _SWITCHES if model.switch({name: True})), None):
        return f"explicit_{switch}"
    return _SWITCHES[0] if model.always_thinks else f"explicit_{_SWITCHES[0]}"


class ReasoningDetector(ResponseTemplateReasoningDetector):
    """Parses one output. SGLang gives the prompt and the tools only to subclasses of this base.

    There is no response template, so each method that would read one is overridden.
    """

    think_excluded_tokens = None
    tool_start_token = None
    think_start_self_label = ""
    message_start_think_openers = ()
    answer_started = False

    def __init__(
        self,
        stream_reasoning: bool = True,
        tokenizer: Any = None,
        prefix: str = "",
        force_nonempty_content: bool = False,
        grammar_start: str | None = None,
        tools: Sequence[Any] | None = None,
        tool_call_parser_active: bool = False,
        **_: Any,
    ) -> None:
        model = host_model(tokenizer)
        self.think_start_token, self.think_end_token = model.reasoning_start, model.reasoning_end
        self.reasoning_default = _reasoning_default(model)
        # Another tool parser gets the calls as text, since without tools our parser leaves them so.
        self._framed = tool_call_parser_active and get_serving().tool_call_parser == NAME
        options = Options(
            constrained=grammar_start == GRAMMAR_FROM_START,
            stream_reasoning=stream_reasoning,
            force_nonempty_content=force_nonempty_content,
        )
        declared = [tool.model_dump(exclude_none=True) for tool in tools or ()] if self._framed else None
        self._parser = Parser(model.dialect, prompt=prefix, tools=declared, options=options)
        self._deltas = Deltas()

    def detect_and_parse(self, text: str) -> Any:
        reply = self._deltas.gather([*self._parser.feed(text), *_finish(self._parser)])
        if reply.calls:
            return self._result(reply)
        return StreamingParseResult(_Answer(reply.content), reply.reasoning)

    def parse_streaming_increment(self, new_text: str) -> Any:
        return self._result(self._deltas.gather(self._parser.feed(new_text)))

    def finish(self) -> Any:
        return self._result(self._deltas.gather(_finish(self._parser)))

    def _result(self, delta: Delta) -> Any:
        if not (self._framed and (delta.content or delta.calls)):
            return StreamingParseResult(delta.content, delta.reasoning)
        frame = msgspec.json.encode(replace(delta, reasoning="")).decode()
        return StreamingParseResult(_FRAME + frame, delta.reasoning)

    def starts_message(self, prefix: str) -> bool:
        return False

    def answer_opener(self, prefix: str) -> str:
        return ""

    def json_answer_structural_tag(self, *_: Any, **__: Any) -> None:
        return None


class ToolDetector(BaseFormatDetector):
    """Unpacks the reasoning detector's frames, or parses raw text if it gets that."""

    def __init__(self, tokenizer: Any = None) -> None:
        super().__init__()
        self._dialect = host_model(tokenizer).dialect
        self._parser: Parser | None = None
        self._deltas = Deltas()
        self.incomplete_tool_call_indices: set[int] = set()
        """SGLang's Responses route marks these calls as incomplete."""

    def has_tool_call(self, text: str) -> bool:
        if isinstance(text, _Answer) or text.startswith(_FRAME):
            return not isinstance(text, _Answer)
        # Only the tools can tell, and they come with `detect_and_parse`.
        return bool(text)

    def detect_and_parse(self, text: str, tools: list[Any]) -> Any:
        if text.startswith(_FRAME):
            return self.parse_streaming_increment(text, tools)
        parser = self._own_parser(tools)
        return self._result([self._deltas.gather([*parser.feed(text), *_finish(parser)])])

    def parse_streaming_increment(self, new_text: str, tools: list[Any]) -> Any:
        if not new_text or new_text.startswith(_FRAME):
            return self._result(map(_read_frame, new_text.split(_FRAME)[1:]))
        return self._result([self._deltas.gather(self._own_parser(tools).feed(new_text))])

    def finish(self, tools: list[Any]) -> Any:
        return self._result([self._deltas.gather(_finish(self._parser))] if self._parser else [])

    def supports_structural_tag(self) -> bool:
        return False  # This asks about SGLang's older form of tag, which `structure_info` describes.

    def structure_info(self) -> None:
        return None

    def parses_required_natively(self) -> bool:
        return True

    def get_structural_tag(
        self, tools: Any = None, tool_choice: Any = "auto", *, parallel_tool_calls: bool = True, **_: Any
    ) -> Any:
        tag = call_grammar(self._dialect, read_tools(tools or ()), tool_choice, parallel=parallel_tool_calls)
        return tag and StructuralTag.model_validate(tag)

    def _own_parser(self, tools: list[Any]) -> Parser:
        if self._parser is None:
            dialect = self._dialect
            if not isinstance(dialect.calls, Messages):
                # The client has asked for no separate reasoning, or another parser has taken it out.
                dialect = replace(dialect, think=None, start="content", unclosed="reasoning")
            self._parser = Parser(dialect, tools=read_tools(tools))
        return self._parser

    def _result(self, deltas: Iterable[Delta]) -> Any:
        text, calls = "", []
        for delta in deltas:
            text += delta.reasoning + delta.content
            self.incomplete_tool_call_indices |= {call.index for call in delta.calls if call.broken}
            calls += [
                ToolCallItem(tool_index=call.index, name=call.name, parameters=call.arguments)
                for call in delta.calls
                if call.arguments
            ]
        return CallResult(normal_text=text, calls=calls)


def register() -> None:
    require(ReasoningParser, "__init__", "tokenizer", "prefix", "tool_call_parser_active")
    require(ResponseTemplateReasoningDetector, "__init__", "prefix", "tools", "grammar_start")
    require(FunctionCallParser, "__init__", "tokenizer")
    require(BaseFormatDetector, "finish", "tools")
    ReasoningParser.DetectorMap[NAME] = ReasoningDetector
    FunctionCallParser.ToolCallParserEnum[NAME] = ToolDetector
