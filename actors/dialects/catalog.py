"""The model families that most others resemble, each as a `Dialect` value. This module holds data only.

Detection tries those whose signs a template holds in the order of `CATALOG`, so a family comes before
any other whose signs its templates hold too.
"""

from msgspec.structs import replace

from thinkroute.schemas import Dialect, HeadedCalls, JsonCalls, LiteralCalls, Markers, Messages, TagCalls
from thinkroute.schemas.dialect import NO_MARKERS, UNMARKED_JSON, Layout, TemplateHints, Unmarked

_THINK = Markers("<think>", "</think>")
_CHATML = Markers("<|im_start|>assistant\n", "<|im_end|>")
_TOOL_CALL = Markers("<tool_call>", "</tool_call>")
_PRESERVE_THINKING = TemplateHints(keep_reasoning=(("preserve_thinking", True),))
_PYTHON_LIST = Unmarked(LiteralCalls(NO_MARKERS, array=True))
_TAG_LINES = Layout(gap="\n", between="\n", after_name="\n", after_value="\n")

_FUNCTION_TAGS = TagCalls(
    _TOOL_CALL,
    call=Markers("<function=", "</function>"),
    name_end=">",
    key=Markers("<parameter=", ">"),
    value=Markers("", "</parameter>"),
    padded=True,
    layout=_TAG_LINES,
)

QWEN3 = Dialect(
    name="qwen3",
    aliases=("hermes", "qwen", "qwen25", "qwen3_json"),
    models="Qwen3, Qwen2.5, QwQ, SmolLM3",
    turn=_CHATML,
    think=_THINK,
    calls=JsonCalls(_TOOL_CALL, layout=Layout(gap="\n", between="\n")),
    siblings=(_FUNCTION_TAGS,),
    # The prompt lists the tools inside these tags, and some models copy them.
    unmarked=(*UNMARKED_JSON, Unmarked(JsonCalls(Markers("<tools>", "</tools>")), after_prose=True)),
    template=_PRESERVE_THINKING,
    signs=(("<|im_start|>", "<tool_call>"), ("<|im_start|>", "<think>")),
)

QWEN3_CODER = replace(
    QWEN3,
    name="qwen3_coder",
    aliases=("qwen3_xml", "minicpmv", "nanbeige"),
    models="Qwen3-Coder, Qwen3.5 and later",
    calls=_FUNCTION_TAGS,
    siblings=(),
    signs=(("<|im_start|>", "<function="),),
)

NEMOTRON3 = replace(
    QWEN3_CODER,
    name="nemotron3",
    aliases=("nemotron_3", "nemotron_v3", "granite_thinking_parser"),
    models="Nemotron 3, 3.5",
    think_padding=Markers("\n", "\n"),
    start="reasoning",
    calls=replace(_FUNCTION_TAGS, layout=replace(_TAG_LINES, values="python_scalars")),
    template=TemplateHints(
        keep_reasoning=(("truncate_history_thinking", False),),
        effort_flags=(("low_effort", ("minimal", "low")), ("medium_effort", ("medium",))),
    ),
    signs=(("<|im_start|>", "<function=", "truncate_history_thinking"),),
)

SEED_OSS = Dialect(
    name="seed_oss",
    models="Seed-OSS",
    turn=Markers("<seed:bos>assistant\n", "<seed:eos>"),
    think=Markers("<seed:think>", "</seed:think>"),
    think_padding=Markers("", "\n"),
    start="reasoning",
    calls=replace(
        _FUNCTION_TAGS,
        block=Markers("<seed:tool_call>", "</seed:tool_call>"),
        padded=False,
        other_blocks=(_TOOL_CALL,),
        layout=replace(_TAG_LINES, values="python"),
    ),
    signs=(("<seed:think>",),),
)

_DEEPSEEK = Dialect(
    name="", turn=Markers("<｜Assistant｜>", "<｜end▁of▁sentence｜>"), think=_THINK, think_padding=NO_MARKERS
)
_SEPARATOR = "<｜tool▁sep｜>"
_DEEPSEEK_CALLS = HeadedCalls(
    Markers("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call=Markers("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    name_end=_SEPARATOR,
    arguments=Markers(_SEPARATOR),
    layout=Layout(one_block=True),
)

DEEPSEEK_R1 = replace(
    _DEEPSEEK,
    name="deepseek_r1",
    aliases=("deepseekv3",),
    models="DeepSeek R1, R1-0528, R1 distills, V3, V3-0324",
    result_end="<｜tool▁outputs▁end｜>",
    think_padding=Markers("\n", "\n\n"),
    start="reasoning",
    calls=replace(
        _DEEPSEEK_CALLS,
        lead=("function", _SEPARATOR),
        name_end="\n",
        arguments=Markers("```json", "```"),
        layout=Layout(between="\n", one_block=True, after_name="\n"),
    ),
    signs=(("<｜tool▁calls▁begin｜>", "```json"),),
)

DEEPSEEK_V31 = replace(
    _DEEPSEEK,
    name="deepseek_v31",
    aliases=("deepseekv31",),
    models="DeepSeek V3.1, V3.2-Exp",
    result_end="<｜tool▁output▁end｜>",
    calls=_DEEPSEEK_CALLS,
    signs=(("<｜tool▁calls▁begin｜>",),),
)


def _dsml(name: str, models: str, block: str, space: str = "", no_arguments: str = "\n") -> Dialect:
    tag = f"｜DSML｜{space}"
    calls = TagCalls(
        Markers(f"<{tag}{block}>", f"</{tag}{block}>"),
        call=Markers(f'<{tag}invoke name="', f"</{tag}invoke>"),
        name_end='">',
        key=Markers(f'<{tag}parameter name="', '">'),
        value=Markers("", f"</{tag}parameter>"),
        string_key='" string="true">',
        json_key='" string="false">',
        layout=replace(_TAG_LINES, before="\n\n", one_block=True, no_arguments=no_arguments),
        other_blocks=tuple(
            Markers(f"<｜DSML｜{other}>", f"</｜DSML｜{other}>")
            for other in ("function_calls", "tool_calls", " calls", "calls", "toolcalls", "tool")
            if other != space + block
        ),
    )
    # These templates assemble their tags from pieces.
    return replace(
        _DEEPSEEK,
        name=name,
        aliases=(name.replace("_", ""),),
        models=models,
        calls=calls,
        template=TemplateHints(keep_reasoning=(("drop_thinking", False),)),
        signs=(("｜DSML｜", f"{space}{block}>"),),
    )


DEEPSEEK_V32 = replace(
    _dsml("deepseek_v32", "DeepSeek V3.2", "function_calls", no_arguments=""),
    result_end="</function_results>",
)
DEEPSEEK_V4 = replace(_dsml("deepseek_v4", "DeepSeek V4", "tool_calls"), unclosed="content")
DEEPSEEK_V41 = replace(_dsml("deepseek_v41", "DeepSeek V4.1", "calls", space=" "), start="reasoning")

_ARG_TAGS = TagCalls(
    _TOOL_CALL,
    name_end="\n",
    key=Markers("<arg_key>", "</arg_key>"),
    value=Markers("<arg_value>", "</arg_value>"),
    layout=Layout(between="\n", after_key="\n", after_value="\n"),
)

GLM45 = Dialect(
    name="glm45",
    aliases=("glm",),
    models="GLM-4.5, 4.6",
    turn=Markers("<|assistant|>", "<|user|>"),
    other_ends=("<|observation|>", "<|endoftext|>"),
    think=_THINK,
    think_padding=Markers("", "\n"),
    start="reasoning",
    unclosed="content",  # these models may skip the block and simply answer
    calls=_ARG_TAGS,
    template=TemplateHints(keep_reasoning=(("clear_thinking", False),)),
    signs=(("<|assistant|>", "<arg_key>"),),
)

GLM47 = replace(
    GLM45,
    name="glm47",
    aliases=(),
    models="GLM-4.7, GLM-5 and later",
    think_padding=NO_MARKERS,
    calls=replace(_ARG_TAGS, name_end="", layout=Layout()),
    signs=(("<|assistant|>", "}<arg_key>"),),  # no newline after the name
)

KIMI_K2 = Dialect(
    name="kimi_k2",
    models="Kimi K2, K2 Thinking, K2.5",
    turn=Markers("<|im_assistant|>assistant<|im_middle|>", "<|im_end|>"),
    think=_THINK,
    think_padding=NO_MARKERS,
    calls=HeadedCalls(
        Markers("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        call=Markers("<|tool_call_begin|>", "<|tool_call_end|>"),
        numbered=Markers("functions.", ":"),
        name_end="<|tool_call_argument_begin|>",
        arguments=Markers("<|tool_call_argument_begin|>"),
        layout=Layout(one_block=True),
    ),
    signs=(("<|tool_calls_section_begin|>",),),
)

MINIMAX_M2 = Dialect(
    name="minimax_m2",
    aliases=("minimax",),
    models="MiniMax-M2 series",
    turn=Markers("]~b]ai\n", "[e~["),
    think=_THINK,
    start="reasoning",
    calls=TagCalls(
        Markers("<minimax:tool_call>", "</minimax:tool_call>"),
        call=Markers('<invoke name="', "</invoke>"),
        name_end='">',
        key=Markers('<parameter name="', '">'),
        value=Markers("", "</parameter>"),
        layout=replace(_TAG_LINES, one_block=True),
        other_blocks=(_TOOL_CALL,),
    ),
    signs=(("<minimax:tool_call>",),),
)

_NAMESPACE = "]<]minimax[>["

MINIMAX_M3 = Dialect(
    name="minimax_m3",
    models="MiniMax-M3",
    turn=MINIMAX_M2.turn,
    think=Markers("<mm:think>", "</mm:think>"),
    think_padding=NO_MARKERS,
    calls=TagCalls(
        Markers(f"{_NAMESPACE}<tool_call>", f"{_NAMESPACE}</tool_call>"),
        call=Markers(f'{_NAMESPACE}<invoke name="', f"{_NAMESPACE}</invoke>"),
        name_end='">',
        key=Markers(f"{_NAMESPACE}<", ">"),
        value=Markers("", f"{_NAMESPACE}</"),
        item="item",
        layout=Layout(gap="\n", between="\n", one_block=True),
    ),
    signs=((_NAMESPACE,),),
)

MISTRAL = Dialect(
    name="mistral",
    models="Mistral Nemo, Small 3.2, Magistral, Medium 3.5, Large 4",
    turn=Markers("[/INST]", "</s>"),
    result_end="[/TOOL_RESULTS]",
    think=Markers("[THINK]", "[/THINK]"),
    think_padding=NO_MARKERS,
    calls=HeadedCalls(
        Markers("[TOOL_CALLS]"),
        name_end="[",
        id_marker="[CALL_ID]",
        arguments=Markers("[ARGS]"),
        otherwise=JsonCalls(Markers("[TOOL_CALLS]"), array=True),
    ),
    id_length=9,
    signs=(("[TOOL_CALLS]",), ("[THINK]",)),
)

COHERE_COMMAND4 = Dialect(
    name="cohere_command4",
    aliases=("cohere_command3",),
    models="Command A family, Command R7B, North",
    turn=Markers("<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
    think=Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    think_padding=NO_MARKERS,
    start="reasoning",
    answer=(Markers("<|START_TEXT|>", "<|END_TEXT|>"), Markers("<|START_RESPONSE|>", "<|END_RESPONSE|>")),
    calls=JsonCalls(
        Markers("<|START_ACTION|>", "<|END_ACTION|>"),
        array=True,
        name_key="tool_name",
        argument_keys=("parameters", "arguments"),
        index_key="tool_call_id",
        layout=Layout(gap="\n    ", between="\n    "),
    ),
    signs=(("<|START_ACTION|>",), ("<|START_THINKING|>",)),
)

GPT_OSS = Dialect(
    name="gpt_oss",
    aliases=("openai", "openai_gptoss"),
    models="gpt-oss",
    turn=Markers("<|start|>assistant", "<|return|>"),
    other_ends=("<|call|>",),
    think=Markers("<|channel|>analysis<|message|>", "<|end|>"),
    calls=Messages(
        close=("<|end|>", "<|call|>", "<|return|>"),
        bodies=(("<|message|>", "content"),),
        answer="<|channel|>final<|message|>",
        labels=("<|channel|>", "<|constrain|>"),
        channels=(("analysis", "reasoning"), ("commentary", "content"), ("final", "content")),
        recipient="to=",
        namespace="functions.",
        call_header=Markers(" to=functions.", "<|channel|>commentary json<|message|>"),
    ),
    template=TemplateHints(raw_results=True, typescript_tools=True),  # as its makers' Harmony library writes
    signs=(("<|channel|>", "<|message|>"),),
)

APERTUS = Dialect(
    name="apertus",
    aliases=("apertus2509",),
    models="Apertus",
    turn=Markers("<|assistant_start|>", "<|assistant_end|>"),
    think=Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    think_padding=NO_MARKERS,
    calls=JsonCalls(
        Markers("<|tools_prefix|>", "<|tools_suffix|>"), array=True, name_key=None, layout=Layout(between=" ")
    ),
    call_ends_reasoning=True,
    signs=(("<|inner_prefix|>",),),
)

GEMMA4 = Dialect(
    name="gemma4",
    models="Gemma 4, DiffusionGemma",
    turn=Markers("<|turn>model\n", "<turn|>"),
    other_ends=("<|tool_response>",),
    result_end="<tool_response|>",
    think=Markers("<|channel>thought\n", "<channel|>"),
    think_padding=Markers("\n"),
    unclosed="content",  # these models may answer inside a block that the prompt opened
    calls=LiteralCalls(
        Markers("<|tool_call>", "<tool_call|>"),
        lead="call:",
        arguments=Markers("{", "}"),
        assign=":",
        delimiter='<|"|>',
        layout=Layout(compact=True, sorted_keys=True),
    ),
    template=_PRESERVE_THINKING,
    signs=(("<|tool_call>",), ("<|channel>",)),
)

INKLING = Dialect(
    name="inkling",
    models="Inkling",
    turn=Markers("<|message_model|>", "<|content_model_end_sampling|>"),
    think=Markers("<|content_thinking|>", "<|end_message|>"),
    calls=Messages(
        close=("<|end_message|>",),
        bodies=(
            ("<|content_thinking|>", "reasoning"),
            ("<|content_text|>", "content"),
            ("<|content_invoke_tool_text|>", "content"),
            ("<|content_tool_error|>", "content"),
        ),
        answer="<|content_text|>",
        envelope=JsonCalls(
            Markers("<|content_invoke_tool_json|>"),
            argument_keys=("args", "arguments", "parameters"),
            layout=Layout(compact=True, sorted_keys=True),
        ),
        named_envelope=True,
    ),
    signs=(("<|content_thinking|>",),),
)

LLAMA3_JSON = Dialect(
    name="llama3_json",
    aliases=("llama3", "llama4_json"),
    models="Llama 3.1, 3.2, 3.3",
    turn=Markers("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    other_ends=("<|eom_id|>",),
    start="content",
    calls=JsonCalls(
        Markers("<|python_tag|>"),
        argument_keys=("parameters", "arguments"),
        separator=";",
        bare=True,
        layout=Layout(between=" ", one_block=True),
    ),
    unmarked=(*UNMARKED_JSON, _PYTHON_LIST),
    signs=(("<|start_header_id|>", "ipython"),),
)

LFM2 = Dialect(
    name="lfm2",
    models="LFM2, LFM2.5",
    turn=_CHATML,
    think=_THINK,
    think_padding=NO_MARKERS,
    calls=LiteralCalls(
        Markers("<|tool_call_start|>", "<|tool_call_end|>"),
        array=True,
        layout=Layout(between=" ", values="python"),
    ),
    template=TemplateHints(keep_reasoning=(("preserve_thinking", True), ("keep_past_thinking", True))),
    signs=(("<|tool_call_start|>",), ("<|tool_list_start|>",), ("<|im_start|>", "List of tools: [")),
)

OLMO3 = Dialect(
    name="olmo3",
    models="Olmo 3, 3.1",
    turn=_CHATML,
    other_ends=("<|endoftext|>",),
    think=_THINK,
    calls=LiteralCalls(
        Markers("<function_calls>", "</function_calls>"), layout=Layout(between="\n", one_block=True)
    ),
    unmarked=(*UNMARKED_JSON, _PYTHON_LIST),
    signs=(("<|im_start|>", "<function_calls>"),),
)

# These have no signs: they are chosen by name, never detected.
QWEN3_THINKING = replace(
    QWEN3,
    name="qwen3_thinking",
    aliases=("holo2",),
    models="qwen3, starting in reasoning",
    start="reasoning",
    signs=(),
)
MINIMAX_M2_APPEND_THINK = replace(
    MINIMAX_M2,
    name="minimax_m2_append_think",
    aliases=("minimax_append_think",),
    models="minimax_m2, with the think block left in the content",
    inline_think=True,
    signs=(),
)
PLAIN = Dialect(name="plain", models="any model without markers", start="content")

CATALOG = (
    DEEPSEEK_V41,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    DEEPSEEK_R1,
    DEEPSEEK_V31,
    SEED_OSS,
    KIMI_K2,
    MINIMAX_M3,
    MINIMAX_M2,
    MISTRAL,
    COHERE_COMMAND4,
    GPT_OSS,
    APERTUS,
    GEMMA4,
    INKLING,
    LFM2,
    GLM47,
    GLM45,
    LLAMA3_JSON,
    OLMO3,
    NEMOTRON3,
    QWEN3_CODER,
    QWEN3,
    QWEN3_THINKING,
    MINIMAX_M2_APPEND_THINK,
    PLAIN,
)
