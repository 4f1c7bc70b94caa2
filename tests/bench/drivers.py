"""Drives each parser as its own server does: a new one for the stream, then one token a call.

Each driver takes a workload and returns two functions. `run` builds the parser, feeds it, and collects
whatever it gives in a list. `read` joins that list into reasoning, content and calls. Both are timed.
"""

import importlib.util
import json
import sys
import types

from thinkroute.actors import Parser, fold

END = "<|im_end|>"


def read_ours(events):
    turn = fold(events)
    return turn.reasoning, turn.content, [(call.name, call.arguments) for call in turn.tool_calls]


def ours(work, tokenizer):
    def run():
        parser, out = Parser(work.dialect, prompt=work.prompt, tools=work.tools), []
        for text in work.texts:
            out += parser.feed(text)
        out += parser.finish("stop")
        return out

    return run, read_ours


def ours_ids(work, tokenizer):
    def run():
        parser, out = Parser(work.dialect, prompt=work.prompt_ids, tools=work.tools, tokenizer=tokenizer), []
        for token in work.ids:
            out += parser.feed_ids([token])
        out += parser.finish("stop")
        return out

    return run, read_ours


def request_fields(work):
    tools = {"tools": work.tools, "tool_choice": "auto"} if work.tools else {}
    return {"model": "m", "messages": [{"role": "user", "content": "Hello."}], "stream": True, **tools}


def joined(driver, work, tokenizer):
    """A function that parses the workload and joins the result. Its result has been checked."""
    run, read = driver(work, tokenizer)
    work.check(*read(run()))
    return lambda: read(run())


def join_calls(deltas):
    """Calls from (index, name, piece of arguments)."""
    calls = {}
    for index, name, text in deltas:
        calls.setdefault(index, (name, []))[1].append(text or "")
    return [[name, "".join(pieces)] for name, pieces in calls.values()]


def vllm(work, tokenizer):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.tokenizers.hf import get_cached_tokenizer

    calls_parser = "hermes" if work.dialect == "qwen3" else "qwen3_coder"
    kind = ParserManager.get_parser(
        tool_parser_name=calls_parser, reasoning_parser_name="qwen3", enable_auto_tools=True
    )
    request, cached = ChatCompletionRequest(**request_fields(work)), get_cached_tokenizer(tokenizer)
    end = tokenizer.convert_tokens_to_ids(END)

    def run():
        parser, out = kind(cached, request.tools, chat_template_kwargs={"enable_thinking": True}), []
        for text, token in zip(work.texts, work.ids, strict=True):
            out.append(parser.parse_delta(text, [token], request, work.prompt_ids, finished=False))
        out.append(parser.parse_delta("", [end], request, work.prompt_ids, finished=True))
        return out

    def read(out):
        deltas = [delta for delta in out if delta]
        calls = [(c.index, c.function.name, c.function.arguments) for d in deltas for c in d.tool_calls or ()]
        return (
            "".join(d.reasoning or "" for d in deltas),
            "".join(d.content or "" for d in deltas),
            join_calls(calls),
        )

    return run, read


def sglang(work, tokenizer):
    if "sglang" not in sys.modules:  # its __init__ needs a GPU stack
        sys.modules["sglang"] = importlib.util.module_from_spec(importlib.util.find_spec("sglang"))
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    request = ChatCompletionRequest(**request_fields(work))
    calls_parser = "qwen25" if work.dialect == "qwen3" else "qwen3_coder"

    def run():
        thinker, out = ReasoningParser("qwen3", True, True, request), []
        caller = FunctionCallParser(request.tools, calls_parser) if work.tools else None
        for text in work.texts:
            reasoning, rest = thinker.parse_stream_chunk(text)
            out.append((reasoning, *caller.parse_stream_chunk(rest)) if caller else (reasoning, rest, ()))
        reasoning, rest = thinker.parse_stream_end()
        out.append((reasoning, *caller.parse_stream_chunk(rest or "")) if caller else (reasoning, rest, ()))
        if caller:
            out.append(("", *caller.parse_stream_end()))
        return out, caller

    def read(result):
        out, caller = result
        calls = join_calls((c.tool_index, c.name, c.parameters) for _, _, items in out for c in items)
        if (
            calls and caller.detector.prev_tool_call_arr
        ):  # its server sends what the detector still owes of the last call
            whole = json.dumps(caller.detector.prev_tool_call_arr[-1].get("arguments"), ensure_ascii=False)
            calls[-1][1] = whole if whole.startswith(calls[-1][1]) else calls[-1][1]
        return "".join(r or "" for r, _, _ in out), "".join(c or "" for _, c, _ in out), calls

    return run, read


def transformers(work, tokenizer, *, ids=False):
    from transformers.cli.serving import utils
    from transformers.utils.chat_parsing import ResponseParser

    config = types.SimpleNamespace(model_type="qwen3" if work.dialect == "qwen3" else "qwen3_5")
    template, to_chunks = utils.get_response_template(object(), config), utils.response_events_to_chunks

    def run():
        if ids:
            parser = ResponseParser(template, prefix=work.prompt_ids, tools=work.tools, tokenizer=tokenizer)
        else:
            parser = ResponseParser(template, prefix=work.prompt, tools=work.tools)
        out = to_chunks(parser.initial_events)
        for item in work.ids if ids else work.texts:
            out += to_chunks(parser.feed([item] if ids else item))
        out += to_chunks(parser.finalize()[1])
        return out

    def read(out):
        reasoning = "".join(item for item in out if isinstance(item, utils.ReasoningText))
        calls = [(item.name, item.arguments) for item in out if isinstance(item, utils.ToolCall)]
        return reasoning, "".join(item for item in out if type(item) is str), calls

    return run, read


def transformers_ids(work, tokenizer):
    return transformers(work, tokenizer, ids=True)
