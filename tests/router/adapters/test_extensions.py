"""The fields that engines add to the APIs are honoured on all three, and any other field is named."""

import pytest

from tests.router.adapters.support import read
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES
from thinkroute.router.models.requirements import requirements_of
from thinkroute.schemas import InvalidRequest, OutputGrammar

SAMPLING = {
    "top_k": 20,
    "seed": 1,
    "min_p": 0.0,
    "presence_penalty": 0.5,
    "frequency_penalty": -0.5,
    "repetition_penalty": 1.0,
    "min_tokens": 3,
    "ignore_eos": True,
    "logit_bias": {7: -100.0},
    "stop_token_ids": (8,),
    "priority": -1,
    "cache_salt": "team",
}


def test_the_sampling_fields_are_read(adapter):
    request = read(adapter, **SAMPLING, stop="END", thinking_token_budget=40).request

    assert {name: getattr(request.sampling, name) for name in SAMPLING} == SAMPLING
    assert (request.stop, request.thinking_budget, request.ignored) == (("END",), 40, ())


def test_values_that_ask_for_nothing_are_neither_passed_on_nor_named(adapter):
    fields = {
        "min_tokens": 0,
        "ignore_eos": False,
        "logit_bias": {},
        "priority": 0,
        "thinking_token_budget": -1,
    }
    labels = {"user": "u", "metadata": {"a": "b"}, "n": 1, "service_tier": "auto", "truncation": "disabled"}
    assert read(adapter, **fields, **labels).request == read(adapter).request


def test_all_template_variables_are_kept_and_win_over_the_apis_own_switch(adapter):
    switch = {"thinking": {"type": "adaptive"}} if adapter is MESSAGES else {"reasoning": {"effort": "low"}}
    variables = {"enable_thinking": False, "reasoning_effort": "high", "style": {"tone": "dry"}}

    request = read(adapter, **switch, chat_template_kwargs=variables).request

    assert (request.template_kwargs, request.thinking, request.effort) == (variables, False, "high")


@pytest.mark.parametrize(
    ("fields", "schema", "grammar"),
    [
        ({"structured_outputs": {"json": {"type": "array"}, "regex": None}}, {"type": "array"}, None),
        ({"structured_outputs": {"json": '{"type": "array"}'}}, {"type": "array"}, None),
        ({"structured_outputs": {"json_object": True}}, {"type": "object"}, None),
        ({"structured_outputs": {"regex": "a+"}}, None, OutputGrammar(regex="a+")),
        ({"structured_outputs": {"choice": ["a", "b"]}}, None, OutputGrammar(choice=("a", "b"))),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, None, OutputGrammar(grammar='root ::= "a"')),
        ({"guided_choice": ["a"]}, None, OutputGrammar(choice=("a",))),
        ({"ebnf": 'root ::= "a"'}, None, OutputGrammar(grammar='root ::= "a"')),
    ],
)
def test_a_constraint_on_the_output_is_read(adapter, fields, schema, grammar):
    request = read(adapter, **fields).request
    assert (request.output_schema, request.output_grammar, request.ignored) == (schema, grammar, ())


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"use_beam_search": True, "bad_words": ["x"]}, ("use_beam_search", "bad_words")),
        ({"skip_special_tokens": False}, ("skip_special_tokens",)),
        ({"truncation": "auto"}, ("truncation",)),
        ({"min_p": 7, "logit_bias": {"word": 1}}, ("logit_bias", "min_p")),
        (
            {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
            ("structured_outputs.whitespace_pattern",),
        ),
    ],
)
def test_a_field_that_is_not_honoured_is_named_and_the_request_goes_on(adapter, fields, ignored):
    assert read(adapter, **fields).request.ignored == ignored


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": "json"}, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"regex": "a"}, "guided_choice": ["b"]}, "guided_choice"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"cache_salt": 7}, "cache_salt"),
        ({"cache_salt": "s" * 2000}, "cache_salt"),
        ({"include_reasoning": "false"}, "include_reasoning"),
        ({"stop": [1]}, "stop[0]"),
        ({"max_completion_tokens": "9"}, "max_completion_tokens"),
        ({"n": 17}, "n"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"return_token_ids": "yes"}, "return_token_ids"),
    ],
)
def test_a_demand_that_cant_be_honoured_is_refused_by_name(adapter, fields, param):
    with pytest.raises(InvalidRequest) as refused:
        read(adapter, **fields)
    assert refused.value.param == param


@pytest.mark.parametrize(
    ("adapter", "name"), [(RESPONSES, "system"), (MESSAGES, "instructions"), (CHAT, "previous_response_id")]
)
def test_another_apis_part_of_the_prompt_is_refused(adapter, name):
    with pytest.raises(InvalidRequest, match=f"^{name}: "):
        read(adapter, **{name: "Be brief."})


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
@pytest.mark.parametrize(
    "format",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}},
        {"text": {"format": {"type": "json_schema", "schema": {"type": "array"}}}},
        {"json_schema": {"type": "array"}, "guided_json": {"type": "array"}},
    ],
)
def test_another_apis_limit_format_and_stops_are_honoured(adapter, limit, format):
    request = read(adapter, **{limit: 5}, **format, stop_sequences=["."], parallel_tool_calls=False).request
    assert (request.sampling.max_tokens, request.output_schema) == (5, {"type": "array"})
    assert (request.stop, request.parallel_calls, request.ignored) == ((".",), False, ())


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
SENT = {"role": "user", "content": [PDF]}
ASKED, ANSWERED = {"role": "user", "content": "Sum it up."}, {"role": "assistant", "content": "It"}


def test_a_file_is_refused_until_its_turn_has_been_answered(adapter):
    key = "input" if adapter is RESPONSES else "messages"
    prefills = {MESSAGES: [{}], CHAT: [{"continue_final_message": True}], RESPONSES: []}[adapter]
    for fields in [{key: [SENT, ASKED]}, *({key: [SENT, ASKED, ANSWERED]} | more for more in prefills)]:
        with pytest.raises(InvalidRequest) as refused:
            read(adapter, **fields)
        assert refused.value.param == f"{key}[0].content[0]"
    assert "left out" in read(adapter, **{key: [SENT, ANSWERED, ASKED]}).request.messages[0].content


@pytest.mark.parametrize(
    ("adapter", "fields", "ignored"),
    [
        (MESSAGES, {"output_config": {"effort": "low", "task_budget": {}}}, "output_config.task_budget"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (CHAT, {"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous_usage_stats"),
    ],
)
def test_a_nested_field_is_named_by_its_path(adapter, fields, ignored):
    assert read(adapter, **fields).request.ignored == (ignored,)


def test_the_names_are_few_and_short_enough_for_a_header(adapter):
    ignored = read(adapter, **{f"{number}{'x' * 999}": 1 for number in range(999)}).request.ignored
    assert (len(ignored), len(ignored[0])) == (32, 64)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"items": {"$ref": "other.json"}}, "another document"),
        ({"enum": [0] * 60_000}, "50,000 JSON values"),
        ({"properties": {"age": {"type": "int"}}}, "compiled at /properties/age/type"),
    ],
    ids=["$ref", "size", "type"],
)
def test_a_schema_that_cant_be_enforced_is_refused_by_name(adapter, schema, cause):
    def tool(name, parameters):
        key = "input_schema" if adapter is MESSAGES else "parameters"
        function = {"name": name, key: parameters, "strict": True}
        if adapter is CHAT:
            return {"type": "function", "function": function}
        return function if adapter is MESSAGES else {"type": "function", **function}

    tools = [tool("plain", {"type": "object"}), tool("odd", schema)]
    with pytest.raises(InvalidRequest, match=f"^The schema of the strict tool 'odd' .*{cause}"):
        requirements_of(read(adapter, tools=tools).request)
    with pytest.raises(InvalidRequest, match=f"^The output schema .*{cause}"):
        requirements_of(read(adapter, structured_outputs={"json": schema}).request)
