"""The plug-in for vLLM's Python frontend.

vLLM's registries take a reasoning parser and a tool parser, and run each on its own part of the output. One
parser must see all of it, so the two that we register parse nothing. They give vLLM the name, and tell its
scheduler where reasoning ends. The parsing is a `vllm.parser.Parser`, which has no registry, so
`ParserManager.get_parser` is wrapped to return it. For any other name the wrapper only calls the original.
"""

import json
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.parser.abstract_parser import Parser as VllmParser
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers import ToolParser, ToolParserManager
from vllm.tool_parsers.utils import get_function_tools

from thinkroute.actors import Parser
from thinkroute.router.plugins.deltas import Delta, Deltas
from thinkroute.router.plugins.host import NAME, EngineMismatch, host_model, require
from thinkroute.router.plugins.tools import call_grammar, read_tools
from thinkroute.schemas import Event, FinishReason, Options, Tool


class ReasoningBounds(ReasoningParser):
    """Tells vLLM where reasoning ends, for its grammars and its thinking budget."""

    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._model = host_model(tokenizer)
        self._variables = kwargs.get("chat_template_kwargs") or {}

    @property
    def reasoning_start_str(self) -> str | None:
        return self._model.reasoning_start or None

    @property
    def reasoning_end_str(self) -> str | None:
        return self._model.reasoning_end or None

    @cached_property
    def _end_ids(self) -> list[int]:
        return list(self.model_tokenizer.encode(self._model.reasoning_end, add_special_tokens=False))

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """vLLM asks this of a prompt, to know whether a grammar applies from the first token."""
        if not self._model.thinks:
            return True
        parser = Parser(self._model.dialect, prompt=list(input_ids), tokenizer=self.model_tokenizer)
        if parser.phase == "undecided":
            return not self._model.will_think(self._variables)
        return parser.phase != "reasoning"

    def is_reasoning_end_streaming(self, input_ids: Sequence[int], delta_ids: Iterable[int]) -> bool:
        # The scheduler asks on every step, so only the new ids are looked at.
        end = self._end_ids
        tail = list(input_ids[-(len(list(delta_ids)) + len(end) - 1) :])
        return any(tail[start : start + len(end)] == end for start in range(len(tail)))

    def _unused(self, *args: Any, **kwargs: Any) -> Any:
        raise EngineMismatch(
            "vLLM asked thinkroute's reasoning parser for text, but only StreamParser has it."
        )

    extract_content_ids = extract_reasoning = extract_reasoning_streaming = _unused


class NativeCalls(ToolParser):
    """Tells vLLM that forced calls come in the model's own format too."""

    supports_required_and_named = False


class StreamParser(VllmParser):
    """Parses one choice of one request, streamed or whole."""

    always_adjust_request = True

    def __init__(self, tokenizer: Any, *args: Any, model_config: Any = None, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, model_config=model_config, **kwargs)
        self._dialect = host_model(tokenizer).dialect
        self._model_config = model_config
        self._prompt: Sequence[int] | None = None
        self._parser: Parser | None = None
        self._deltas = Deltas()
        self._tokens = self._reasoning_tokens = 0

    def adjust_request(self, request: Any) -> Any:
        if request.stop:
            # The output is then read as text, which must keep its markers.
            request.skip_special_tokens = False
        parallel = request.parallel_tool_calls is not False
        tag = call_grammar(self._dialect, self._tools(request), request.tool_choice, parallel=parallel)
        # The client's own grammar wins over `strict`, but not over a forced call, as with vLLM's parsers.
        if tag and (request.tool_choice != "auto" or request.extract_structured_outputs() is None):
            request.structured_outputs = StructuredOutputsParams(structural_tag=json.dumps(tag))
            setattr(request, "text" if hasattr(request, "text") else "response_format", None)
        return request

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt = prompt_token_ids

    def is_reasoning_end(self, input_ids: list[int]) -> bool:
        return self.reasoning_parser is not None and bool(self.reasoning_parser.is_reasoning_end(input_ids))

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """vLLM passes the ids that have just been parsed, so they aren't read again."""
        return self._reasoning_tokens

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[Any]]:
        # The Responses route gives one parser each round of a built-in tool's loop.
        self._parser, self._deltas, self._tokens, self._reasoning_tokens = None, Deltas(), 0, 0
        reply = self._read(model_output, list(model_output_token_ids), request, finished=True)
        calls = [FunctionCall(id=call.id, name=call.name, arguments=call.arguments) for call in reply.calls]
        return reply.reasoning or None, reply.content or None, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        self._prompt = prompt_token_ids or self._prompt
        delta = self._read(delta_text, delta_token_ids, request, finished=finished)
        # vLLM sends the fields that were set, so empty ones are left unset.
        fields: dict[str, Any] = {}
        if delta.reasoning:
            fields["reasoning"] = delta.reasoning
        if delta.content:
            fields["content"] = delta.content
        for call in delta.calls:
            if call.name is not None:
                function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
                piece = DeltaToolCall(index=call.index, id=call.id, type="function", function=function)
            else:
                piece = DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
            fields.setdefault("tool_calls", []).append(piece)
        return DeltaMessage(**fields) if fields else None

    def _read(self, text: str, ids: list[int], request: Any, *, finished: bool) -> Delta:
        parser = self._parser = self._parser or self._open(request)
        self._tokens += len(ids)
        stopped = finished and bool(ids) and ids[-1] in self._stop_ids(request)
        events: list[Event] = []
        # vLLM cuts a stop string from the text but not from the ids, so then the text counts.
        if request.stop or not ids:
            thinking = parser.phase == "reasoning"
            events += parser.feed(text)
            self._reasoning_tokens += len(ids) if thinking and parser.phase == "reasoning" else 0
        else:
            for token in ids[:-1] if stopped else ids:
                thinking = parser.phase == "reasoning"
                events += parser.feed_ids([token])
                self._reasoning_tokens += thinking or parser.phase == "reasoning"
        if finished:
            events += parser.finish("stop" if stopped else self._other_reason(request))
        return self._deltas.gather(events)

    def _open(self, request: Any) -> Parser:
        grammar = request.extract_structured_outputs()
        on_answer = grammar is not None and grammar.structural_tag is None
        options = Options(
            constrained=on_answer and self._grammar_starts_at_once(request),
            include_reasoning=request.include_reasoning,
        )
        return Parser(
            self._dialect,
            prompt=self._prompt,
            tools=self._tools(request),
            options=options,
            tokenizer=self.model_tokenizer,
            id=secrets.token_hex(16),
        )

    def _grammar_starts_at_once(self, request: Any) -> bool:
        if self.reasoning_parser is None or self._prompt is None:
            return self.reasoning_parser is None
        # The chat route has rules of its own, which differ between releases.
        if hasattr(request, "messages"):
            return bool(request.resolve_reasoning_ended(self, list(self._prompt)))
        return self.is_reasoning_end(list(self._prompt))

    def _tools(self, request: Any) -> list[Tool]:
        parsed = self.tool_parser is not None and request.tool_choice != "none"
        return read_tools(get_function_tools(request.tools or ())) if parsed else []

    def _stop_ids(self, request: Any) -> set[int]:
        own = getattr(request, "stop_token_ids", None) or ()
        return {self.model_tokenizer.eos_token_id, *_end_ids(self._model_config), *own}

    def _other_reason(self, request: Any) -> FinishReason:
        """A parser isn't told why the output ended. Short of the limit, it must have been a stop string."""
        names = ("max_completion_tokens", "max_tokens", "max_output_tokens")
        limit = next(filter(None, (request.__dict__.get(name) for name in names)), None)
        return "stop" if request.stop and self._tokens != limit else "length"


_known_end_ids: dict[str, list[int]] = {}


def _end_ids(model_config: Any) -> list[int]:
    """The end tokens in the model's generation_config.json. vLLM would read that file on each call."""
    if model_config is None:
        return []
    if model_config.model not in _known_end_ids:
        ends = model_config.try_get_generation_config().get("eos_token_id")
        _known_end_ids[model_config.model] = [ends] if isinstance(ends, int) else ends or []
    return _known_end_ids[model_config.model]


def register() -> None:
    require(VllmParser, "parse", "model_output_token_ids")
    require(VllmParser, "parse_delta", "delta_token_ids", "prompt_token_ids", "finished")
    require(VllmParser, "set_prompt_token_ids")
    require(ParserManager, "get_parser", "tool_parser_name", "reasoning_parser_name", "is_harmony")
    ReasoningParserManager.register_module(NAME, module=ReasoningBounds)
    ToolParserManager.register_module(NAME, module=NativeCalls)
    original = ParserManager.get_parser

    def get_parser(*args: Any, **settings: Any) -> Any:
        names = {settings.get("tool_parser_name"), settings.get("reasoning_parser_name")} - {None, ""}
        if NAME not in names:
            return original(*args, **settings)
        if names != {NAME}:
            raise EngineMismatch(
                "thinkroute reads reasoning and calls with one parser, so it can't be paired with another. "
                "Pass --tool-call-parser thinkroute --reasoning-parser thinkroute."
            )
        if settings.get("is_harmony"):
            raise EngineMismatch(
                "vLLM reads this model with its Harmony parser alone. Run `thinkroute serve` in front of it."
            )
        pair = original(*args, **settings)
        if pair is None:
            return None
        halves = {name: getattr(pair, name) for name in ("reasoning_parser_cls", "tool_parser_cls")}
        parser = type("ThinkrouteParser", (StreamParser,), halves)
        if (tokenizer := settings.get("tokenizer")) is not None:
            # A model that we can't read fails the start, and not the first request.
            Parser(host_model(tokenizer).dialect, prompt=[0], tokenizer=tokenizer)
        return parser

    ParserManager.get_parser = staticmethod(get_parser)
