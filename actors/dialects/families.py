"""The model families beyond `catalog.py`, and the other names of those in it. This module holds data only.

Detection can derive most of these from their templates. They are here so that each of vLLM's and
SGLang's parser names works, and for what no template shows. A family whose template we haven't seen
has no turn markers: the think marker at the end of its prompt says where a stream starts.
"""

from msgspec.structs import replace

from thinkroute.actors.dialects.catalog import (
    DEEPSEEK_V4,
    GLM45,
    GLM47,
    GPT_OSS,
    LLAMA3_JSON,
    QWEN3,
    QWEN3_CODER,
)
from thinkroute.schemas import Dialect, HeadedCalls, JsonCalls, LiteralCalls, Markers, Messages, TagCalls
from thinkroute.schemas.dialect import NO_MARKERS, UNMARKED_JSON, Layout, Unmarked

_THINK = Markers("<think>", "</think>")
_TOOL_CALL = Markers("<tool_call>", "</tool_call>")
_TOOL_CALLS = Markers("<tool_calls>", "</tool_calls>")
_SPACED = Layout(between=" ")
_OWN_LINES = Layout(gap="\n", between="\n")
_TAG_LINES = Layout(gap="\n", between="\n", one_block=True, after_name="\n", after_value="\n")
JSON_CALLS = JsonCalls(_TOOL_CALL, layout=_OWN_LINES)


def with_json_calls(dialect: Dialect) -> Dialect:
    """The dialect, with JSON calls in `<tool_call>` tags if it has no calls. A prompt can ask for those."""
    return dialect if dialect.calls else replace(dialect, calls=JSON_CALLS)


def _tags(dialect: Dialect) -> TagCalls:
    assert isinstance(dialect.calls, TagCalls)
    return dialect.calls


def _element(name: str) -> Markers:
    return Markers(f"<{name}>", f"</{name}>")


# Calls with no opener

_PYTHON_LIST = LiteralCalls(NO_MARKERS, array=True, layout=Layout(between=" ", values="python"))
_LLAMA4_TURN = Markers("<|header_start|>assistant<|header_end|>\n\n", "<|eot|>")
# An answer has no wrapper. In a turn with calls these tags enclose the text, or the calls themselves.
_LLAMA4_WRAPPERS = (NO_MARKERS, Markers("<|python_start|>", "<|python_end|>"))
_JSON_LIST = JsonCalls(NO_MARKERS, array=True, layout=_SPACED)

_WITHOUT_OPENER = (
    Dialect(
        name="llama4",
        models="Llama 4",
        turn=_LLAMA4_TURN,
        other_ends=("<|eom|>",),
        start="content",
        calls=JsonCalls(NO_MARKERS, argument_keys=("parameters", "arguments"), layout=Layout(one_block=True)),
        answer=_LLAMA4_WRAPPERS,
    ),
    Dialect(
        name="llama4_pythonic",
        models="Llama 4, with a template for Python calls",
        turn=_LLAMA4_TURN,
        other_ends=("<|eom|>",),
        start="content",
        calls=_PYTHON_LIST,
        answer=_LLAMA4_WRAPPERS,
    ),
    Dialect(
        name="pythonic",
        models="Llama 3.2 1B and 3B, ToolACE",
        turn=LLAMA3_JSON.turn,
        other_ends=LLAMA3_JSON.other_ends,
        start="content",
        calls=_PYTHON_LIST,
    ),
    Dialect(
        name="xlam",
        models="xLAM",
        turn=QWEN3.turn,
        other_ends=LLAMA3_JSON.ends,
        think=_THINK,
        calls=_JSON_LIST,
        unmarked=tuple(
            Unmarked(replace(_JSON_LIST, block=block), after_prose=block.open[0] != "`")
            for block in (
                Markers("```json", "```"),
                Markers("```", "```"),
                Markers("[TOOL_CALLS]"),
                _TOOL_CALL,
            )
        ),
    ),
    Dialect(
        name="phi4_mini_json",
        models="Phi-4-mini, with vLLM's template",
        turn=Markers("<|assistant|>", "<|end|>"),
        start="content",
        calls=JsonCalls(
            Markers("functools[", "]"), separator=",", bare=True, literals=True, layout=Layout(one_block=True)
        ),
    ),
)

# JSON calls

_GRANITE_TURN = Markers("<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>")
_GRANITE_CALLS = JsonCalls(
    Markers("<|tool_call|>"), array=True, other_blocks=(Markers("<tool_call>"),), layout=_SPACED
)
_GIGACHAT_TURN = Markers("assistant<|role_sep|>\n", "<|message_sep|>")

_JSON = (
    Dialect(
        name="granite33",
        models="Granite 3.3",
        turn=_GRANITE_TURN,
        think=_THINK,
        answer=(_element("response"),),
        calls=_GRANITE_CALLS,
        signs=(("<|start_of_role|>", "<|tool_call|>", "<think>"),),
    ),
    Dialect(
        name="granite",
        models="Granite 3.0 to 3.2",
        turn=_GRANITE_TURN,
        think=Markers("Here is my thought process:", "Here is my response:"),
        think_padding=Markers("\n", "\n"),
        calls=_GRANITE_CALLS,
        signs=(("<|start_of_role|>", "<|tool_call|>"),),
    ),
    Dialect(
        name="granite4", models="Granite 4.0, 4.1", turn=_GRANITE_TURN, start="content", calls=JSON_CALLS
    ),
    Dialect(
        name="granite_20b_fc",
        models="Granite 20B function calling",
        turn=Markers("ASSISTANT:", "<|endoftext|>"),
        start="content",
        calls=JsonCalls(Markers("<function_call>"), layout=Layout(gap=" ", between="\n")),
    ),
    Dialect(
        name="ernie45",
        models="ERNIE 4.5",
        think=_THINK,
        start="reasoning",
        answer=(_element("response"),),
        calls=JSON_CALLS,
    ),
    Dialect(
        name="gigachat3",
        models="GigaChat 3, 3.1",
        turn=_GIGACHAT_TURN,
        other_ends=("</s>",),
        start="content",
        calls=JsonCalls(Markers("<|function_call|>")),
        unmarked=(
            *UNMARKED_JSON,
            Unmarked(JsonCalls(Markers("<|message_sep|>\n\nfunction call<|role_sep|>")), after_prose=True),
        ),
    ),
    Dialect(
        name="hunyuan_a13b",
        models="Hunyuan A13B",
        turn=Markers("<|extra_0|>", "<|eos|>"),
        think=_THINK,
        think_padding=Markers("\n", "\n"),
        answer=(_element("answer"), Markers("助手：")),
        calls=JsonCalls(_TOOL_CALLS, array=True, layout=_SPACED),
    ),
    Dialect(
        name="internlm",
        aliases=("interns1",),
        models="InternLM 2, Intern-S1",
        turn=QWEN3.turn,
        think=_THINK,
        calls=JsonCalls(
            Markers("<|action_start|><|plugin|>", "<|action_end|>"),
            other_blocks=(Markers("<|action_start|> <|plugin|>", "<|action_end|>"),),
        ),
    ),
    Dialect(
        name="jamba",
        models="Jamba",
        start="content",
        calls=JsonCalls(_TOOL_CALLS, array=True, layout=_SPACED),
    ),
    Dialect(
        name="longcat",
        models="LongCat-Flash",
        start="content",
        calls=replace(JSON_CALLS, block=_element("longcat_tool_call")),
    ),
    Dialect(
        name="trinity",
        models="Trinity",
        think=_THINK,
        calls=JSON_CALLS,
        call_ends_reasoning=True,
    ),
)

# Calls with a header, or in a notation of their own

_PLAMO = {
    part: Markers(f"<|plamo:begin_{part}:plamo|>", f"<|plamo:end_{part}:plamo|>")
    for part in ("think", "tool_requests", "tool_request", "tool_name", "tool_arguments")
}

_HEADED_AND_LITERAL = (
    Dialect(
        name="plamo3",
        models="PLaMo 3",
        other_ends=("<|plamo:tag|>",),
        think=_PLAMO["think"],
        think_padding=NO_MARKERS,
        start="reasoning",
        calls=HeadedCalls(
            _PLAMO["tool_requests"],
            call=_PLAMO["tool_request"],
            lead=(_PLAMO["tool_name"].open,),
            name_end=_PLAMO["tool_name"].close,
            arguments=Markers(
                _PLAMO["tool_name"].close
                + _PLAMO["tool_arguments"].open
                + "<|plamo:constrain|>json<|plamo:msg|>",
                _PLAMO["tool_arguments"].close,
            ),
            layout=Layout(one_block=True),
        ),
    ),
    Dialect(
        name="functiongemma",
        models="FunctionGemma",
        turn=Markers("<start_of_turn>model\n", "<end_of_turn>"),
        other_ends=("<start_function_response>",),
        start="content",
        calls=LiteralCalls(
            Markers("<start_function_call>", "<end_function_call>"),
            lead="call:",
            arguments=Markers("{", "}"),
            assign=":",
            delimiter="<escape>",
            layout=Layout(compact=True),
        ),
    ),
)

# Calls with one tag per argument


def _hunyuan(name: str, models: str, name_end: str, aliases: tuple[str, ...] = ()) -> Dialect:
    layout = replace(_TAG_LINES, after_name="\n" * bool(name_end), after_key="\n")
    calls = replace(_tags(GLM45), block=_TOOL_CALLS, call=_TOOL_CALL, name_end=name_end, layout=layout)
    return Dialect(
        name=name, aliases=aliases, models=models, think=_THINK, think_padding=NO_MARKERS, calls=calls
    )


def _invokes(block: Markers, prefix: str = "") -> TagCalls:
    """Calls as `<invoke name="...">` elements, with this before each tag's name."""
    return TagCalls(
        block,
        call=Markers(f'<{prefix}invoke name="', f"</{prefix}invoke>"),
        name_end='">',
        key=Markers(f'<{prefix}parameter name="', '">'),
        value=Markers("", f"</{prefix}parameter>"),
        layout=_TAG_LINES,
    )


def _kimi_element(name: str) -> Markers:
    return Markers(f"<|open|>{name}<|sep|>", f"<|close|>{name}<|sep|>")


_K2_CALLS = TagCalls(
    _element("ifm|tool_calls"),
    call=_element("ifm|tool_call"),
    name_end="\n",
    key=_element("ifm|arg_key"),
    value=_element("ifm|arg_value"),
    layout=replace(_TAG_LINES, after_name="", after_key="\n"),
)
_STEP3_CALLS = _invokes(Markers("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>"), "steptml:")

_TAGS = (
    Dialect(
        name="minicpm5",
        models="MiniCPM5",
        turn=QWEN3.turn,
        think=_THINK,
        calls=TagCalls(
            Markers('<function name="', "</function>"),
            name_end='">',
            key=Markers('<param name="', '">'),
            value=Markers("", "</param>"),
            verbatim=Markers("<![CDATA[", "]]>"),
            layout=Layout(between="\n", values="python"),
        ),
    ),
    Dialect(
        name="kimi_k3",
        models="Kimi K3",
        turn=Markers('<|open|>message role="assistant"<|sep|>', "<|close|>message<|sep|><|end_of_msg|>"),
        other_ends=("<|close|>message<|sep|>", "<|end_of_msg|>"),
        think=_kimi_element("think"),
        think_padding=NO_MARKERS,
        start="reasoning",
        answer=(_kimi_element("response"),),
        calls=TagCalls(
            _kimi_element("tools"),
            call=Markers('<|open|>call tool="', "<|close|>call<|sep|>"),
            name_end='" index="',
            index_end='"<|sep|>',
            key=Markers('<|open|>argument key="', '" type="'),
            type_end='"<|sep|>',
            value=Markers("", "<|close|>argument<|sep|>"),
            layout=Layout(one_block=True),
        ),
    ),
    Dialect(
        name="mimo",
        models="MiMo-V2",
        turn=QWEN3.turn,
        think=_THINK,
        think_padding=NO_MARKERS,
        calls=replace(_tags(QWEN3_CODER), padded=False),
    ),
    Dialect(
        name="step3p5",
        aliases=("step5",),
        models="Step 3.5 to 5",
        turn=QWEN3.turn,
        think=_THINK,
        think_padding=Markers("\n", "\n"),
        start="reasoning",
        calls=replace(_tags(QWEN3_CODER), layout=replace(_tags(QWEN3_CODER).layout, between="")),
    ),
    Dialect(
        name="step3",
        models="Step 3",
        think=_THINK,
        start="reasoning",
        calls=replace(
            _STEP3_CALLS,
            call=Markers(
                "<｜tool_call_begin｜>function<｜tool_sep｜>" + _STEP3_CALLS.call.open,
                _STEP3_CALLS.call.close + "<｜tool_call_end｜>",
            ),
        ),
    ),
    Dialect(name="dots", models="dots", think=_THINK, calls=_invokes(_element("dots_function_call"))),
    Dialect(
        name="gigachat35",
        models="GigaChat 3.5",
        other_ends=("<|message_sep|>", "</s>"),
        think=_THINK,
        start="reasoning",
        calls=replace(
            _invokes(_element("｜GCML｜tool_calls"), "｜GCML｜"),
            string_key=_tags(DEEPSEEK_V4).string_key,
            json_key=_tags(DEEPSEEK_V4).json_key,
        ),
    ),
    Dialect(
        name="ling3",
        models="Ling 3",
        turn=Markers("<role>ASSISTANT</role>", "<|role_end|>"),
        think=_THINK,
        think_padding=NO_MARKERS,
        start="reasoning",
        calls=GLM45.calls,
    ),
    Dialect(
        name="poolside_v1",
        models="Laguna",
        turn=_element("assistant"),
        think=_THINK,
        think_padding=NO_MARKERS,
        calls=GLM47.calls,
    ),
    Dialect(
        name="spark25",
        models="Spark 2.5",
        turn=Markers("<|Bot|>", "<｜end▁of▁sentence｜>"),
        think=_THINK,
        think_padding=NO_MARKERS,
        start="reasoning",
        calls=GLM47.calls,
    ),
    Dialect(
        name="iquest_q1",
        models="IQuest Q1",
        think=_THINK,
        start="reasoning",
        calls=replace(_tags(GLM47), block=_element("iquest_tool_call")),
    ),
    _hunyuan("hy_v3", "Hunyuan 3, where its tags have no suffix", "<tool_sep>", aliases=("hunyuan",)),
    _hunyuan("hy_v4", "Hunyuan 4, where its tags have no suffix", ""),
    Dialect(
        name="k2_horizon",
        models="K2 Horizon, at high effort",
        think=_element("ifm|think"),
        start="reasoning",
        calls=_K2_CALLS,
    ),
    Dialect(
        name="beam",
        models="Beam",
        turn=GPT_OSS.turn,
        think=Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        think_padding=NO_MARKERS,
        answer=(Markers("<|channel|>final<|message|>", "<|end|>"),),
        calls=TagCalls(
            Markers(" to=", "<|call|>"),
            other_blocks=(Markers(" to=", "<|end|><|start|>assistant"),),
            name_end="<|channel|>analysis <|constrain|>xml<|message|>",
            key=Markers('<rfl:parameter name="', '">'),
            value=Markers("", "</rfl:parameter>"),
            padded=True,
        ),
    ),
)

# Turns made of messages, and reasoning alone

_OTHERS = (
    Dialect(
        name="muse",
        aliases=("muse_glimmer", "musespark", "musespark1x"),
        models="Muse Glimmer, Muse Spark",
        turn=Markers("<|start|>assistant", "<|eot|>"),
        think=Markers(" to=self<|message|>", "<|eom|>"),
        think_padding=NO_MARKERS,
        calls=Messages(
            close=("<|eom|>", "<|eot|>"),
            bodies=(("<|message|>", "content"),),
            answer=" to=user<|message|>",
            recipient="to=",
            recipients=(("self", "reasoning"), ("user", "content"), ("commentary", "content")),
            call_header=Markers(" to=", "<|message|>"),
            envelope=_invokes(_element("atem:function_calls"), "atem:"),
        ),
    ),
    Dialect(
        name="solar_open",
        models="Solar Open",
        turn=Markers("<|begin|>assistant", "<|flush|>"),
        other_ends=("<|calls|>",),
        think=Markers("<|think|>", "<|end|>"),
        think_padding=NO_MARKERS,
        calls=Messages(
            close=("<|end|>",),
            bodies=(("<|think|>", "reasoning"), ("<|content|>", "content")),
            answer="<|content|>",
            envelope=HeadedCalls(
                Markers("<|tool_calls|>"),
                call=Markers("<|tool_call:begin|>", "<|tool_call:end|>"),
                id_end="<|tool_call:name|>",
                name_end="<|tool_call:args|>",
                arguments=Markers("<|tool_call:args|>"),
                layout=Layout(one_block=True),
            ),
        ),
    ),
    Dialect(name="kimi", models="Kimi-VL Thinking, Kimi-Dev", think=Markers("◁think▷", "◁/think▷")),
)

FAMILIES = (*_WITHOUT_OPENER, *_JSON, *_HEADED_AND_LITERAL, *_TAGS, *_OTHERS)
