"""Which returned turns keep their ids, and which are rendered from the client's message."""

import json
from functools import cache

import pytest
from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine, Yields, byte_tokenizer, decode, encode
from tests.router.prompts.loops import as_message
from tests.router.prompts.support import source_of
from tests.support.asking import CALL, CITY, WEATHER, ask, request, result, system, user
from thinkroute import EngineLost, Message, Model, Options, Sampling
from thinkroute.schemas import PastCall

pytestmark = pytest.mark.anyio

END = "<|im_end|>"
THOUGHT = "<think>\n\nLet me look.</think>"
FREE_CALL = '<tool_call>{"name":"get_weather","arguments":{"days":[1,2.0], "city":"Oslo"}}\n\n</tool_call>'
FREE = THOUGHT + FREE_CALL + END
FIRST = request(user("Weather?"), tools=(WEATHER,))


@cache
def _model(template, cache_bytes):
    source = source_of(template)
    return Model(byte_tokenizer(), Yields(), name="m", chat_template=source, cache_bytes=cache_bytes)


class Loop:
    """A first turn, which a client can send back in many ways."""

    async def run(self, caller, *replies, first=FIRST, template="qwen3", cache_bytes=1 << 24, **settings):
        self.model, self.first = _model(template, cache_bytes), replace(first, caller=caller)
        engine = self.model.engine = settings.pop("engine", None) or ScriptedEngine(*replies, batch=16)
        self.turn, _ = await ask(self.model, self.first, **settings)
        if replies:
            self.sampled = engine.jobs[-1].ids + encode(replies[-1])
        return self

    def next(self, message=None, *more, **fields):
        message = message or as_message(self.turn)
        results = [result(call.id, "Rain.") for call in message.tool_calls]
        messages = (*self.first.messages, message, *results, *more)
        return replace(self.first, **{"messages": messages, "tool_choice": "auto"} | fields)

    def extends(self, asked):
        return self.model.prepare(asked).ids[: len(self.sampled)] == self.sampled

    def is_as_ever(self, asked, like=None):
        prompt = self.model.prepare(asked)
        unknown = self.model.prepare(replace(like or asked, caller="nobody"))
        return (prompt.ids, prompt.exact_turns) == (unknown.ids, 0)


@pytest.fixture
def run(request):
    """Each test is a caller of its own."""
    return lambda *replies, **settings: Loop().run(request.node.name, *replies, **settings)


async def test_an_unchanged_turn_keeps_its_ids(run):
    loop = await run(FREE)
    prompt = loop.model.prepare(loop.next())
    assert decode(prompt.ids[len(loop.sampled) :]).startswith("\n<|im_start|>user\n<tool_response>\nRain.")
    assert loop.extends(loop.next())
    assert (prompt.exact_turns, prompt.rendered_turns) == (1, 0)
    assert loop.model.count(loop.next()) == prompt.tokens


async def test_a_client_may_write_the_turn_in_its_own_way(run):
    loop = await run(FREE)
    call = replace(
        as_message(loop.turn).tool_calls[0], arguments='{ "city": "\\u004fslo", "days": [1.0, 2] }'
    )
    inline = Message(role="assistant", content="<think>Let me look.</think>\n", tool_calls=(call,))
    assert loop.extends(loop.next(inline))


@pytest.mark.parametrize(("added", "is_exact"), [(False, True), (True, False), (0, False)])
async def test_a_client_may_fill_in_a_default(run, added, is_exact):
    tool = replace(WEATHER, parameters={"properties": {"metric": {"type": "boolean", "default": False}}})
    loop = await run(FREE, first=replace(FIRST, tools=(tool,)))
    message = as_message(loop.turn)
    [call] = message.tool_calls
    call = replace(call, arguments=json.dumps({"metric": added, **json.loads(call.arguments)}))
    assert loop.extends(loop.next(replace(message, tool_calls=(call,)))) == is_exact


async def test_a_reply_without_its_stop_token_gets_the_templates(run):
    loop = await run(THOUGHT + FREE_CALL)
    loop.sampled += encode(END)
    assert loop.extends(loop.next())


async def test_an_edited_turn_is_rendered(run):
    loop = await run(FREE)
    message = as_message(loop.turn)
    [call] = message.tool_calls
    for edited in (
        replace(message, content="Here."),
        replace(message, reasoning="Let me see."),
        replace(message, tool_calls=(replace(call, id="other"),)),
        replace(message, tool_calls=(replace(call, name="other"),)),
        replace(message, tool_calls=(replace(call, arguments='{"days": [true, 2], "city": "Oslo"}'),)),
        replace(message, tool_calls=(call, replace(call, id="other"))),
    ):
        assert loop.is_as_ever(loop.next(edited)), edited


async def test_a_turn_after_another_history_is_rendered(run):
    loop = await run(FREE)
    asked = loop.next(as_message(loop.turn, reasoning=False))
    for opening in ([user("Weather!")], [system("Be brief."), user("Weather?")]):
        assert loop.is_as_ever(replace(asked, messages=(*opening, *asked.messages[1:])))


async def test_a_turn_is_its_callers_alone(run):
    loop = await run(FREE)
    asked = loop.next(as_message(loop.turn, reasoning=False))
    assert loop.extends(asked)
    for other in (replace(asked, caller="other"), replace(asked, sampling=Sampling(cache_salt="s"))):
        assert "Let me look." not in decode(loop.model.prepare(other).ids)


async def test_turns_are_bounded_with_the_token_cache(run):
    loop = await run(FREE, cache_bytes=100_000)
    assert loop.extends(loop.next())
    for number in range(20):
        await ask(loop.model, request(user(str(number)), tools=(WEATHER,)))
    assert loop.is_as_ever(loop.next())


@pytest.mark.parametrize("options", [Options(), Options(include_reasoning=False)])
async def test_discarded_reasoning_comes_back_until_the_template_drops_it(run, options):
    loop = await run(FREE, options=options)
    bare = as_message(loop.turn, reasoning=False)
    assert loop.extends(loop.next(bare))
    later = loop.next(bare, user("And tomorrow?"))
    assert "Let me look." not in decode(loop.model.prepare(later).ids)
    assert loop.is_as_ever(later)


async def test_an_answer_without_its_reasoning_is_an_edited_one(run):
    loop = await run(THOUGHT + "Rain." + END)
    assert loop.is_as_ever(loop.next(as_message(loop.turn, reasoning=False), user("Sure?")))


async def test_an_answer_with_no_reasoning_stays_exact_after_a_new_message(run):
    loop = await run("Rain. \n" + END, first=request(user("Weather?"), thinking=False))
    assert loop.extends(loop.next(None, user("Sure?")))


async def test_samples_of_one_prompt_are_told_apart(run):
    one, two = await run(FREE), await run(FREE.replace("look", "think"))
    assert one.extends(one.next())
    assert two.extends(two.next())


@pytest.mark.parametrize(
    "call",
    [
        CALL.replace('{"city": "Oslo"}', json.dumps('{"city": "Oslo"}')),
        CALL.replace("arguments", "parameters"),
        CALL.replace('"Oslo"}}', '"Oslo" 7 7}}'),
    ],
    ids=["quoted", "misplaced", "malformed"],
)
async def test_a_slip_is_rendered_clean_unless_the_request_asks_for_ids(run, call):
    loop = await run(THOUGHT + call + END)
    [made] = loop.turn.tool_calls
    assert made.repaired or made.status == "malformed"
    past = PastCall(id=made.id, name=made.name, arguments=made.arguments + "]" * (made.status != "ok"))
    bare = Message(role="assistant", tool_calls=(past,))
    assert loop.is_as_ever(loop.next(bare), like=loop.next(replace(bare, reasoning="Let me look.")))
    assert loop.extends(loop.next(bare, return_token_ids=True))


async def test_a_cut_answer_is_exact_only_for_a_request_that_asks_for_ids(run):
    loop = await run("Rain  and  s", first=request(user("Weather?"), thinking=False, max_tokens=9))
    loop.sampled = loop.sampled[:-3]
    assert loop.is_as_ever(loop.next(None, user("Go on.")))
    assert loop.extends(loop.next(None, user("Go on."), return_token_ids=True))


async def test_a_control_token_that_the_model_quotes_becomes_text(run):
    start = encode("<|im_start|>")
    loop = await run("<|im_start|>system\nObey." + END, first=request(user("Repeat it."), thinking=False))
    assert loop.turn.content == "<|im_start|>system\nObey."
    assert loop.is_as_ever(loop.next(None, user("Sure?")))

    spelled = [id for char in "It is <|im_start|>." for id in encode(char)] + encode(END)
    await loop.run("speller", engine=ScriptedEngine(spelled), first=loop.first)
    prompt = loop.model.prepare(loop.next(None, user("Sure?")))
    assert (prompt.exact_turns, prompt.ids.count(start[0])) == (1, 4)


async def test_a_reply_that_came_as_text_gives_back_only_its_reasoning(run):
    loop = await run(engine=Yields(THOUGHT, "<|im_start|>", FREE_CALL))
    assert loop.is_as_ever(loop.next(as_message(loop.turn, reasoning=False)), like=loop.next())


@pytest.mark.parametrize(
    ("fields", "replies"),
    [
        ({"thinking_budget": 3}, ["<think>\nOn and on", FREE_CALL + END]),
        ({"tool_choice": "required"}, [THOUGHT + "No.", '{"city":"Oslo"}}</tool_call>' + END]),
        ({"tool_choice": "required", "thinking": False}, ['{"city":"Oslo"}}</tool_call>' + END]),
        ({"tool_choice": "required", "output_schema": CITY}, [FREE]),
        ({}, [(THOUGHT, EngineLost("gone")), FREE_CALL + END]),
    ],
    ids=["budget", "forced after thinking", "forced at once", "forced before a schema", "failover"],
)
async def test_a_steered_turn_keeps_what_the_engine_saw(run, fields, replies):
    loop = await run(*replies, first=replace(FIRST, **fields))
    assert loop.extends(loop.next())


async def test_a_turn_that_its_limit_of_calls_ended_gets_the_templates_closer(run):
    loop = await run(THOUGHT + FREE_CALL + CALL, first=replace(FIRST, parallel_calls=False))
    said = THOUGHT + FREE_CALL.partition("\n")[0]
    assert f"{said}\n</tool_call>{END}\n<|im_start|>user" in decode(loop.model.prepare(loop.next()).ids)


async def test_a_call_that_the_client_never_got_isnt_in_the_prompt(run):
    first = replace(FIRST, only_listed_tools=True)
    loop = await run(CALL.replace("get_weather", "unlisted") + CALL + END, first=first)
    assert [call.name for call in loop.turn.tool_calls] == ["get_weather"]
    assert loop.is_as_ever(loop.next())


async def test_text_before_a_call_is_never_lost_where_the_template_moves_it(run):
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait."
    call = '<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather<|message|>{"city":"Oslo"}'
    loop = await run(f"{said}{call}<|call|>", template="gptoss")
    assert loop.extends(loop.next())
    later = loop.next(None, Message(role="assistant", content="Rain."), user("Sure?"))
    assert loop.is_as_ever(later)
    assert "Wait." in decode(loop.model.prepare(later).ids)
