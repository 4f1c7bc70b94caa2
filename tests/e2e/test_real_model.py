"""The model of `make serve`, which calls tools and often slips, in seeded loops on the three APIs.

Another CPU may sample other tokens. So each reply is judged by its own token ids. Where a test needs a call
or a slip, it forces one, with `tool_choice` or `logit_bias`.
"""

import json
import re
import shlex
from contextlib import suppress

import pytest
from jsonschema_rs import is_valid

from tests.router.server.wire import streamed_or_not
from tests.support.commands import ROOT
from tests.support.hub import GRANITE, load_tokenizer, model_folder
from tests.support.loops import Chat, Messages, Responses
from tests.support.server import eventually, http, serve

pytestmark = pytest.mark.heavy


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


CITY = {"type": "string", "maxLength": 12}
TOOLS = {
    "get_weather": closed(city=CITY, days={"type": "integer", "minimum": 1, "maximum": 3}),
    "get_time": closed(city=CITY),
}
ANSWER = closed(sky={"enum": ["clear", "cloudy"]}, degrees={"type": "integer", "minimum": -50, "maximum": 50})
# Left to itself, the model asks for more days than the schema allows.
QUESTION = "Get the weather in Tromsø for 7 days."
RESULT = "Clear, 4 °C"
END = "<|end_of_text|>"
CALL = re.compile(r'\s*<tool_call>\n\{"name": "(\w+)", "arguments": ((?s:.*?))\}\n</tool_call>\s*')
APIS = [Chat, Messages, Responses]

every_api = pytest.mark.parametrize("api", APIS)


def each_api(*streams):
    """A reply takes seconds, so most tests stream on some APIs and not on the others."""
    return pytest.mark.parametrize(("api", "stream"), list(zip(APIS, streams, strict=True)))


def make_serve(*more):
    pytest.importorskip("torch")
    model_folder(GRANITE, weights=True)
    flags = re.search(r"(?m)^SERVE \?= (.*)", (ROOT / "Makefile").read_text())[1].split()
    return serve(*flags, *more, model=False)


@pytest.fixture(scope="module")
def server():
    with make_serve() as running:
        yield running


def start(api, server, seed, **settings):
    seed += 100 * APIS.index(api)
    return api(server.url, QUESTION, TOOLS, seed=seed, temperature=1, return_token_ids=True, **settings)


def banned(pattern):
    """A `logit_bias` against the tokens that start so. In a token, `Ġ` is a space."""
    return {id: -100 for token, id in load_tokenizer(GRANITE).get_vocab().items() if re.match(pattern, token)}


def runnable(turn):
    """The calls that a client could run, with their arguments read."""
    calls = []
    for name, arguments in turn.calls:
        with suppress(ValueError):
            calls.append((name, json.loads(arguments)))
    return calls


def output(turn):
    """The whole turn as the engine saw it, with any opener that forced a call."""
    seen = load_tokenizer(GRANITE).decode(turn.prompt_token_ids + turn.token_ids)
    return seen.rpartition("<|start_of_role|>assistant<|end_of_role|>")[2]


def meaning(turn):
    """The text and calls of a turn that has one plain reading, found without our parser. Otherwise `None`."""
    if not output(turn).endswith(END):
        return None
    body, calls = output(turn).removesuffix(END), []
    text = CALL.sub("\n", body)
    if re.search(r"[<{`]", text):
        return None
    for name, written in CALL.findall(body):
        try:
            arguments = json.loads(written)
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        if name not in TOOLS or not isinstance(arguments, dict) or arguments.keys() - {"city", "days"}:
            return None
        calls.append((name, arguments))
    return text.strip(), calls


def ask(talk, choice="auto", max_tokens=40, **fields):
    """The next turn, checked for what every reply promises. An error raises in the SDK."""
    turn = talk.ask(choice, max_tokens, **fields)
    print(repr(output(turn)))  # shown if the test fails
    assert turn.input_tokens == len(turn.prompt_token_ids)
    assert len(turn.sampled_mask) == len(turn.token_ids) <= turn.output_tokens <= max_tokens
    # Usage also counts an answer that was dropped and written again.
    assert talk.schema or turn.output_tokens == len(turn.token_ids)
    assert turn.ending != "cut" or turn.output_tokens == max_tokens
    assert END not in turn.text
    assert len(set(turn.call_ids)) == len(turn.calls)
    for name, arguments in runnable(turn):
        assert isinstance(arguments, dict)
        assert not talk.strict or name not in TOOLS or is_valid(TOOLS[name], arguments)
    if (meant := meaning(turn)) and not talk.strict:
        assert (turn.text.split(), runnable(turn)) == (meant[0].split(), meant[1])
        assert turn.ending == ("calls" if turn.calls else "stop")
    return turn


def go_on(talk, last, choice="auto", max_tokens=40, **fields):
    """Answer a turn and ask for the next. A sound turn must have kept its ids."""
    talk.answer(last, RESULT)
    turn = ask(talk, choice, max_tokens, **fields)
    sound = talk.strict or meaning(last) == (last.text, runnable(last))
    if sound and (last.text or last.calls):
        before = last.prompt_token_ids + last.token_ids
        assert turn.prompt_token_ids[: len(before)] == before
    return turn


def test_the_readmes_request_gives_a_call(server):
    (command,) = re.findall(r"(?s)```sh\n(curl .*?)```", (ROOT / "README.md").read_text(encoding="utf-8"))
    _, url, _, body = shlex.split(command)
    reply = http.post(url.replace("http://127.0.0.1:8000", server.url), content=body, timeout=600)
    (block,) = reply.raise_for_status().json()["content"]
    assert (block["type"], block["name"], block["input"]) == ("tool_use", "get_weather", {"city": "Oslo"})
    assert server.lines("listening")[0]["dialect"] == "granite4"


@every_api
def test_a_free_loop_is_the_same_streamed_and_whole(server, api):
    def loop(stream):
        # A salt of its own keeps each loop off the other's cache, so that both round their sums alike.
        talk = start(api, server, 1, stream=stream, cache_salt=f"{api.__name__} {stream}")
        first = ask(talk)
        return first, go_on(talk, first, max_tokens=20)

    for whole, streamed in zip(loop(False), loop(True), strict=True):
        assert streamed.token_ids == whole.token_ids
        if api is Messages and not meaning(whole) and "<tool_call>" in output(whole):
            break  # there, a malformed call is text only in a whole reply
        assert streamed == whole


@each_api(True, False, True)
def test_a_required_call_to_a_strict_tool_follows_its_schema(server, api, stream):
    talk = start(api, server, 2, stream=stream, strict=True, parallel_tool_calls=False)
    first = ask(talk, "required", 60)
    second = go_on(talk, first, "get_time", 60)
    assert [(turn.text, turn.ending, len(runnable(turn))) for turn in (first, second)] == [
        ("", "calls", 1)
    ] * 2
    assert first.calls[0][0] in TOOLS
    assert second.calls[0][0] == "get_time"


@each_api(False, True, False)
def test_arguments_that_are_written_as_a_string_arrive_as_an_object(server, api, stream):
    talk = start(api, server, 3, stream=stream)
    first = ask(talk, "get_weather", 60, logit_bias=banned(r"Ġ\{"), temperature=0)
    assert output(first).startswith('<tool_call>\n{"name": "get_weather", "arguments": "')
    assert runnable(first) and meaning(first) == ("", runnable(first))
    go_on(talk, first, max_tokens=3)


@every_api
@streamed_or_not
@pytest.mark.parametrize("cut", [True, False], ids=["truncated", "malformed"])
@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the SDK, on returning a malformed call
def test_a_call_that_ends_too_early_cannot_be_run_and_the_loop_goes_on(server, api, stream, cut):
    talk = start(api, server, 4, stream=stream)
    bias = banned('Ġ"') | ({} if cut else {load_tokenizer(GRANITE).eos_token_id: 100})
    first = ask(talk, "get_weather", 2 if cut else 9, logit_bias=bias, min_tokens=2, temperature=0)
    assert output(first).endswith(END) != cut
    assert (first.ending == "cut", runnable(first)) == (cut, [])
    assert len(first.calls) == (api is not Messages or (stream and not cut))
    assert go_on(talk, first, max_tokens=2).token_ids


@each_api(False, False, True)
def test_an_answer_after_a_call_is_written_again_to_follow_the_output_schema(server, api, stream):
    talk = start(api, server, 5, stream=stream, strict=True, schema=ANSWER, parallel_tool_calls=False)
    first = ask(talk, "get_weather", 60)
    # Only the grammar makes it write a brace.
    last = go_on(talk, first, max_tokens=200, logit_bias=banned(r".*\{|<tool_call>"), temperature=0)
    assert last.output_tokens > len(last.token_ids)
    assert last.ending == "stop"
    assert is_valid(ANSWER, json.loads(last.text))


def test_strict_tools_holds_a_call_to_a_schema_that_the_model_breaks_otherwise(server):
    def follows(server):
        turn = Chat(server.url, QUESTION, TOOLS, stream=True, temperature=0).ask()
        name, arguments = runnable(turn)[0]
        return is_valid(TOOLS[name], arguments)

    with make_serve("--strict-tools") as strict:
        assert follows(strict)
    assert not follows(server)


def test_a_returned_turn_keeps_its_ids_unasked_and_the_metrics_add_up(server):
    def counts():
        eventually(lambda: not server.metrics()["thinkroute_open_streams"])
        metrics = server.metrics()
        names = ["history_turns_total{form=exact}", "tokens_total{kind=input}", "tokens_total{kind=output}"]
        return [metrics.get(f"thinkroute_{name}", 0) for name in names]

    before = counts()
    talk = Chat(server.url, QUESTION, TOOLS, stream=True, strict=True, temperature=0)
    first = talk.ask("get_weather")
    talk.answer(first, RESULT)
    second = talk.ask(max_tokens=3)
    assert [new - old for old, new in zip(before, counts(), strict=True)] == [
        1,
        first.input_tokens + second.input_tokens,
        first.output_tokens + second.output_tokens,
    ]
