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
        ({"structured_outputs": "json"}, ("structured_outputs",)),
        ({"structured_outputs": {"json": "{"}}, ("structured_outputs.json",)),
        ({"structured_outputs": {"structural_tag": "{}"}}, ("structured_outputs.structural_tag",)),
        ({"structured_outputs": {"regex": "a"}, "guided_choice": ["b"]}, ("guided_choice",)),
    ],
)
def test_a_field_that_is_not_honoured_is_named_and_the_request_goes_on(adapter, fields, ignored):
    assert read(adapter, **fields).request.ignored == ignored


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
