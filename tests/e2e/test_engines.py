"""One suite for every real engine, through the server and the official SDKs.

vLLM and SGLang run their own servers over a scripted model. llama-server and Ollama run a real small model,
which writes what it likes. So each test scripts what that model would write, or is made to write.
"""

import asyncio
import json
import re
import secrets
from contextlib import ExitStack
from itertools import chain

import httpx
import openai
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.router.prompts.loops import as_message
from tests.router.prompts.support import source_of
from tests.support import asking
from tests.support.asking import WEATHER, request
from tests.support.chat import png
from tests.support.engines import MODEL_FOLDER, launch_engine
from tests.support.engines.apis import REFUSED, ask, claude, every_api, gpt
from tests.support.engines.forward import forward_logprobs
from tests.support.engines.scripted.script import logprob
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, load_tokenizer, model_folder
from tests.support.llama import OLLAMA_MODEL, llama_server, ollama_server
from tests.support.server import eventually, in_process
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.models import ChatModel
from thinkroute.router.models.engine import ChatJob, ModelProfile, TokenJob
from thinkroute.router.models.files import ModelFiles
from thinkroute.router.server import create_app
from thinkroute.schemas import EngineError, ModelNotLoaded, OutputGrammar, PromptTooLong, Sampling, Tool

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

CONTEXT = 4096
LONGEST = f"({CONTEXT - 1}|{CONTEXT - 7})"  # SGLang's own refusal keeps six tokens back
KEY = "dummy"  # which llama-server demands, and the others ignore
FLAGS = {
    # With its usual parsers, which hold a grammar back until the think block has closed.
    "vllm": f"--max-model-len {CONTEXT} --enable-prompt-tokens-details --reasoning-parser qwen3 "
    "--enable-auto-tool-choice --tool-call-parser hermes --block-size 16",
    "vllm-rs": f"--max-model-len {CONTEXT} --enable-prompt-tokens-details",
    # Its KV pool is smaller than the context that it lists, as it is on a small GPU.
    "sglang": f"--max-total-tokens {CONTEXT} --enable-cache-report",
}
SCORES = ("ids", "logprobs", "top_logprobs")
FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
# For the small model, which can't think: ChatML that opens a think block when it is asked to.
THINKING_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking %}<think>\nLet me think about France. It is{% endif %}"
)


class RealModel:
    """A server with a real model, which has the methods of a scripted one."""

    def __init__(self, kind, url):
        self.kind, self.url = kind, url

    def script(self, *reply, **settings):
        pass

    def slots(self):
        return httpx.get(self.url.replace("/v1", "/slots"), headers={"Authorization": f"Bearer {KEY}"}).json()

    def running(self):
        return sum(slot["is_processing"] for slot in self.slots())


@pytest.fixture(scope="module")
def engines():
    """Gives an engine by its kind. The scripted ones start together, since that takes a minute."""
    with ExitStack() as stack:
        started = {kind: stack.enter_context(launch_engine(kind, *FLAGS[kind].split())) for kind in FLAGS}
        flags = ["--ctx-size", CONTEXT, "--parallel", 1, "--chat-template", "chatml", "--api-key", KEY]
        real = {"llama-server": llama_server(*flags), "ollama": ollama_server()}

        def engine(kind):
            if kind in FLAGS:
                return started[kind].wait_until_ready()
            if kind not in started:
                started[kind] = RealModel(kind, stack.enter_context(real[kind]))
            return started[kind]

        yield engine


@pytest.fixture(scope="module")
def servers(engines):
    """Gives our server in front of an engine, on a protocol."""
    started = {}
    with ExitStack() as stack:

        def server(kind, protocol="completions"):
            if (kind, protocol) not in started:
                upstream = UpstreamEngine(engines(kind).url, api_key=KEY, protocol=protocol)
                if protocol == "chat":
                    model = ChatModel(upstream)
                elif kind in FLAGS:
                    model = Model.load(str(MODEL_FOLDER), upstream)
                else:
                    folder = model_folder(SMALL_MODEL)
                    model = Model.load(folder, upstream, dialect="qwen3", chat_template=THINKING_CHATML)
                started[kind, protocol] = stack.enter_context(in_process(create_app(model)))
            return started[kind, protocol]

        yield server


def on(*kinds, chat=()):
    """Run a test on these kinds of engine by token ids, and on those of `chat` by their chat route."""
    pairs = [(kind, "completions") for kind in kinds] + [(kind, "chat") for kind in chat]
    return pytest.mark.parametrize("pair", pairs, ids=["-".join(pair) for pair in pairs])


SCRIPTED = tuple(FLAGS)
ALL = (*SCRIPTED, "llama-server")
everywhere = on(*ALL, chat=(*ALL, "ollama"))


@pytest.fixture
def engine(engines, pair):
    return engines(pair[0])


@pytest.fixture
def server(servers, pair):
    return servers(*pair)


@everywhere
@every_api
def test_an_answer(server, engine, api):
    engine.script(f"<think>\nEasy.\n</think>\n\n{PARIS}")
    answer = ask(server, api, FRANCE, max_tokens=20)
    assert "Paris" in answer.content
    assert answer.reasoning.strip() == ("Easy." if engine.kind in SCRIPTED else "")
    assert answer.output_tokens > 0


@everywhere
@every_api
def test_a_cut(server, engine, api):
    engine.script(f"<think>\n{PARIS}")
    answer = ask(server, api, FRANCE, max_tokens=4)
    assert (answer.cut, answer.output_tokens) == (True, 4)
    assert answer.reasoning + answer.content


@everywhere
def test_a_stop_sequence_applies_to_the_answer_alone(server, engine):
    engine.script(f"<think>\nIt is Paris.\n</think>\n\n{PARIS}")
    answer = ask(server, "chat", FRANCE, max_tokens=30, stop=[" Paris"])
    assert (answer.content, answer.cut) == ("The capital of France is", False)
    assert engine.kind not in SCRIPTED or answer.reasoning.strip() == "It is Paris."


@on(*SCRIPTED, chat=("vllm", "sglang"))
@every_api
def test_a_call_that_the_model_chooses(server, engine, api):
    engine.script(f"<think>\nLook it up.\n</think>\n\n{CALL}")
    auto = {"type": "auto"} if api == "messages" else "auto"
    answer = ask(server, api, FRANCE, tool=("weather", CITY), tool_choice=auto)
    assert (answer.reasoning.strip(), answer.calls) == ("Look it up.", [("weather", {"city": "Paris"})])


@on(*SCRIPTED, chat=("vllm", "sglang"))
def test_a_cut_call_never_looks_runnable(server, engine):
    engine.script(f"<think>\n</think>\n{CALL.replace('Paris', 'Paris ' * 50)}")
    tools = [{"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}]
    reply = gpt(server).responses.create(model="any", input=FRANCE, tools=tools, max_output_tokens=30)
    assert [item.status for item in reply.output if item.type == "function_call"] == ["incomplete"]


@on(*ALL)
@every_api
def test_a_forced_strict_call(server, engine, api):
    engine.script(f"<think>\nLook it up.\n</think>\n\n{CALL}")
    assert ask(server, api, FRANCE, tool=("weather", CITY)).calls == [("weather", {"city": "Paris"})]


@on(*SCRIPTED)
def test_the_engines_grammar_keeps_a_strict_call_to_its_schema(server, engine):
    """The scripted model skips the tokens that the engine's mask forbids."""
    engine.script("<think>\nHm.\n</think>\n\n" + CALL.replace('"Paris"', '"Lyon OsloParis"'))
    answer = ask(server, "chat", FRANCE, tool=("weather", CITY), tool_choice="auto")
    assert answer.calls == [("weather", {"city": "Paris"})]


@on(*ALL)
def test_a_thinking_budget(server, engine):
    engine.script("<think>\n" + "Hm. " * 200, rules=[("</think>\n\n", PARIS)])
    thinking = {"type": "enabled", "budget_tokens": 6}
    answer = ask(server, "messages", FRANCE, max_tokens=16, thinking=thinking)
    assert 0 < len(answer.reasoning.split()) <= 6
    assert answer.content


@everywhere
@every_api
def test_an_output_schema(server, engine, api):
    # It thinks first unless the prompt has closed the think block, as a real model would.
    right = '{"city": "Paris"}'
    engine.script(f"<think>\nHm.\n</think>\n\n{right}", rules=[("assistant\n<think>", right)])
    assert json.loads(ask(server, api, FRANCE, schema=CITY).content) == {"city": "Paris"}


NARROWED = {
    "note": ({"type": "string", "minLength": 1}, 'Say "hi".\nThen go.'),
    "link": ({"type": "string", "pattern": "^https://"}, "https://a.example/b"),
    "name": ({"type": "string", "pattern": r"^\p{L}+$"}, "Zoé"),
    "more": ({"type": "object", "properties": {}}, {"a": 1}),
    "part": ({"type": "number", "minimum": 0, "multipleOf": 1e-7}, 0.1234567),
}


@on(*SCRIPTED, chat=("vllm", "sglang"))
def test_a_value_that_the_engine_would_narrow_comes_through_whole(server, engine):
    schema = CITY | {"properties": {key: one for key, (one, _) in NARROWED.items()}, "required": [*NARROWED]}
    value = {key: one for key, (_, one) in NARROWED.items()}
    written = json.dumps(value, ensure_ascii=False)
    engine.script("<think>\nHm.\n</think>\n\n" + CALL.replace('{"city": "Paris"}', written))
    assert ask(server, "chat", FRANCE, tool=("weather", schema), tool_choice="auto").calls == [
        ("weather", value)
    ]
    engine.script(f"<think>\nHm.\n</think>{written}", rules=[("assistant\n<think>", written)])
    assert json.loads(ask(server, "chat", FRANCE, schema=schema).content) == value


@on(*ALL, chat=(*ALL, "ollama"))
def test_a_simple_pattern_is_enforced(server, engine):
    engine.script('<think>\n</think>"1889"', rules=[("assistant\n<think>", '"In 1889"')])
    answer = ask(server, "chat", FRANCE, schema={"type": "string", "pattern": r"^\d{4}$"})
    assert re.fullmatch(r'"\d{4}"', answer.content)


@on(*ALL, chat=("vllm", "llama-server"))
def test_an_answer_that_no_grammar_could_hold_to_its_schema_is_an_error(server, engine):
    engine.script('<think>\n</think>"Paris"', rules=[("assistant\n<think>", '"Paris"')])
    schema = {"enum": ["Paris", "Lyon"], "pattern": r"(.)\1"}
    with pytest.raises(openai.APIError, match="follow the output schema"):
        ask(server, "chat", FRANCE, schema=schema)


@on(*SCRIPTED)
def test_a_forced_call_whose_grammar_is_refused_is_opened_for_the_model(server, engine):
    """No engine compiles a range with nothing in it, even for a property that may be left out."""
    impossible = {"type": "integer", "minimum": 2, "maximum": 1}
    schema = CITY | {"properties": CITY["properties"] | {"days": impossible}}
    opener, rest = CALL.split(' {"city"')
    engine.script("<think>\nHm.\n</think>\n\nNo.", rules=[(opener, ' {"city"' + rest)])
    assert ask(server, "chat", FRANCE, tool=("weather", schema)).calls == [("weather", {"city": "Paris"})]
    assert (
        Tokenizer.from_file(str(MODEL_FOLDER / "tokenizer.json"))
        .decode(engine.requests()[-1]["ids"])
        .endswith('"arguments":')
    )


@everywhere
def test_a_request_without_a_limit_is_answered(server, engine):
    engine.script(f"<think>\n</think>\n{PARIS}")
    asked = {"messages": [{"role": "user", "content": FRANCE}], "stop": [" is"], "temperature": 0}
    assert gpt(server).chat.completions.create(model="any", **asked).choices[0].message.content


@on("vllm", "vllm-rs", "llama-server", chat=("vllm-rs", "llama-server"))
def test_a_clients_own_grammar(server, engine):
    engine.script("Paris")
    assert ask(server, "chat", FRANCE, structured_outputs={"choice": ["Lyon", "Oslo"]}).content in (
        "Lyon",
        "Oslo",
    )


@on(*ALL, chat=ALL)
def test_a_prompt_past_the_context_is_too_long_and_a_high_limit_is_not(server, engine):
    with pytest.raises(REFUSED, match=rf"prompt is too long: \d+ tokens > {LONGEST} maximum") as caught:
        ask(server, "messages", "word " * (CONTEXT + 500))
    assert caught.value.status_code == 400
    engine.script(f"<think>\n</think>\n{PARIS}")
    assert ask(server, "messages", FRANCE, max_tokens=32_000, stop_sequences=[" is"]).content


@on(*ALL)
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_engines_own_refusal_of_a_long_prompt_is_understood(engine):
    async with UpstreamEngine(engine.url, api_key=KEY) as upstream:
        assert upstream.context_length == CONTEXT
        with pytest.raises(PromptTooLong, match=f"5000 tokens > {LONGEST} maximum"):
            await upstream.generate(TokenJob(ids=[100] * 5000, max_tokens=1)).__aenter__()


@on(*SCRIPTED)
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stream_interval_changes_only_how_the_ids_are_batched(engine):
    engine.script(PARIS * 5, delay=0.02)

    async def batches(interval):
        job = TokenJob(ids=[100], max_tokens=99, stream_interval=interval)
        async with UpstreamEngine(engine.url) as upstream, upstream.generate(job) as items:
            return [item async for item in items if isinstance(item, list)]

    single, batched = await batches(1), await batches(16)
    assert [*chain(*single)] == [*chain(*batched)] != []
    assert engine.kind != "vllm" or len(batched) <= 4 < len(single)


async def scored(upstream, job):
    """A job's ids, log-probabilities and alternatives, each as one list, and its `End`."""
    async with upstream.generate(job) as items:
        *batches, end = [item async for item in items]
    columns = ([*chain(*(getattr(batch, name) or () for batch in batches))] for name in SCORES)
    return *columns, end


@on(*SCRIPTED)
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("count", "interval"), [(0, 1), (3, 1), (3, 4)])
async def test_each_id_has_its_logprobs(engine, tokenizer, count, interval):
    engine.script(written := f"<think>\n🦩龘</think>{PARIS}")
    job = TokenJob(ids=[100], max_tokens=99, logprobs=count, stream_interval=interval)
    async with UpstreamEngine(engine.url) as upstream:
        ids, logprobs, top, end = await scored(upstream, job)
    assert ids == tokenizer.encode(f"{written}<|im_end|>")
    assert (logprobs, end.usage.output_tokens) == ([*map(logprob, ids)], len(ids))
    likeliest = {tokenizer.decode(id) if engine.kind == "sglang" else id: logprob(id) for id in range(count)}
    assert top == ([likeliest] * len(ids) if count else [])


@on("llama-server")
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_llama_servers_ids_and_logprobs_are_whole_however_a_character_is_split(engine):
    from transformers import AutoModelForCausalLM

    tokenizer = load_tokenizer(SMALL_MODEL)
    weights = AutoModelForCausalLM.from_pretrained(model_folder(SMALL_MODEL, weights=True), dtype="float32")
    prompt, grammar = tokenizer.encode("A rose:"), OutputGrammar(choice=("🥀 é龘!",))
    async with UpstreamEngine(engine.url, api_key=KEY) as upstream:
        await upstream.match(ModelProfile(name=SMALL_MODEL, tokenizer=tokenizer))
        # These two spellings of the rose give the same event.
        for names in (["ðŁ", "¥", "Ģ"], ["ð", "Ł¥", "Ģ"]):
            rose = tokenizer.convert_tokens_to_ids(names)
            sampling = Sampling(temperature=0.5, top_k=1, logit_bias=dict.fromkeys(rose[:2], 50))
            job = TokenJob(ids=prompt, max_tokens=30, sampling=sampling, output_grammar=grammar, logprobs=2)
            ids, logprobs, top, end = await scored(upstream, job)
            assert (ids[:3], tokenizer.decode(ids[:-1])) == (rose, "🥀 é龘!")
            assert (end.reason, end.usage.output_tokens) == ("stop", len(ids))
            rows = forward_logprobs(weights, prompt, ids)
            assert logprobs == pytest.approx(rows[range(len(ids)), ids].tolist(), abs=0.05)
            assert [[*one.values()] for one in top] == pytest.approx(rows.topk(2).values.numpy(), abs=0.05)
        async with upstream.generate(replace(job, logprobs=None, needs_ids=True)) as items:
            *batches, _ = [item async for item in items]
        assert [*chain(*(getattr(batch, "ids", batch) for batch in batches))] == ids


@on(*ALL)
@pytest.mark.parametrize("budget", [{}, {"thinking_token_budget": 6}], ids=["free", "budget"])
def test_a_replys_ids_and_logprobs_are_the_engines_whether_streamed_or_whole(server, engine, budget):
    engine.script("<think>\n🦩 " + "Hm. " * 9 + f"</think>{PARIS}", rules=[("</think>\n\n", PARIS)])
    asked = {"model": "any", "messages": [{"role": "user", "content": FRANCE}], "max_tokens": 24}
    asked |= {"temperature": 0, "logprobs": True, "top_logprobs": 2}
    asked["extra_body"] = {"return_token_ids": True, "reasoning_effort": "high", **budget}

    def rollout(pieces):
        choices = [choice for piece in pieces for choice in piece["choices"]]
        ids, mask = (
            [n for one in choices for n in one.get(key, ())] for key in ("token_ids", "sampled_mask")
        )
        entries = [entry for one in choices if one.get("logprobs") for entry in one["logprobs"]["content"]]
        assert [len(entry["top_logprobs"]) for entry in entries] == [2 * sampled for sampled in mask]
        return pieces[0]["prompt_token_ids"], ids, mask, [entry["logprob"] for entry in entries]

    create = gpt(server).chat.completions.create
    streamed = rollout([piece.to_dict() for piece in create(**asked, stream=True)])
    prompt, ids, mask, logprobs = rollout([(whole := create(**asked)).to_dict()])
    # A real model's sums differ a little once its prompt is cached.
    assert streamed == (prompt, ids, mask, pytest.approx(logprobs, abs=0.05))
    assert (len(ids), 0 in mask) == (whole.usage.completion_tokens, bool(budget))
    assert [value < 0 for value in logprobs] == [*map(bool, mask)]
    if engine.kind in SCRIPTED:
        assert logprobs == [logprob(id) * sampled for id, sampled in zip(ids, mask, strict=True)]
        # The last job was given all up to the last id that was written for the model.
        given = max((index + 1 for index, sampled in enumerate(mask) if not sampled), default=0)
        assert engine.requests()[-1]["ids"] == prompt + ids[:given]


@on("vllm", "llama-server")
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_tool_loops_next_turn_finds_the_last_reply_in_the_engines_cache(engine):
    """The scripted model leaves out the template's spaces, and the real one must split the word Paris."""
    note = "It rains in Paris today, and it will go on raining for the whole of the coming week, they say."
    call = json.dumps({"name": "note", "arguments": {"text": note}}, separators=(",", ":"))
    engine.script(f"<tool_call>\n{call}\n</tool_call>")
    schema = CITY | {"properties": {"text": {"enum": [note]}}, "required": ["text"]}
    is_scripted = engine.kind in SCRIPTED
    tokenizer = load_tokenizer(THINKING_MODEL if is_scripted else SMALL_MODEL)
    bias = {tokenizer.encode(" Paris")[0]: -100, tokenizer.eos_token_id: 100}
    sampling = Sampling(temperature=0, max_tokens=99, logit_bias=bias)
    forced = {} if is_scripted else {"tool_choice": "required"}

    async def unread(question, **settings):
        """How many tokens of the first prompt and its reply the engine doesn't find in its cache."""
        upstream = UpstreamEngine(engine.url, api_key=KEY)
        tools = (Tool(name="note", parameters=schema, strict=not is_scripted),)
        first = request(asking.user(question), tools=tools, sampling=sampling)
        async with Model(tokenizer, upstream, chat_template=source_of("qwen2_5"), **settings) as model:
            turn, _ = await asking.ask(model, replace(first, **forced))
            messages = (*first.messages, as_message(turn), asking.result(turn.tool_calls[0].id, "Noted."))
            second, _ = await asking.ask(model, request(*messages, tools=tools, max_tokens=1))
        return turn.usage.input_tokens + turn.usage.output_tokens - second.usage.cached_tokens

    remembered, forgotten = await unread("Note it."), await unread("Write it down.", cache_bytes=0)
    # No engine has read the last token that it sampled, and vLLM caches whole blocks of 16. The real
    # model's first token counts too, though it was taken back to force the call.
    assert remembered <= (16 if is_scripted else 2) < forgotten


@on(*ALL, chat=("vllm", "sglang", "llama-server"))
@every_api
def test_cached_tokens_are_reported(server, engine, api):
    engine.script(PARIS)
    question = f"{secrets.token_hex(4)} {'Take your time. ' * 12}{FRANCE}"
    first, again = (ask(server, api, question, max_tokens=1) for _ in range(2))
    assert again.cached_tokens > first.cached_tokens


@on(*ALL, chat=ALL)
def test_a_client_that_leaves_aborts_the_engines_request(server, engine):
    engine.script("<think>\n</think>\n" + "word " * 3000, delay=0.05)
    messages = [{"role": "user", "content": FRANCE}]
    extra = {"ignore_eos": True}
    with claude(server).messages.stream(
        model="any", messages=messages, max_tokens=3000, extra_body=extra
    ) as reply:
        next(reply.text_stream)
        assert engine.running() == 1
    eventually(lambda: engine.running() == 0)


@on(*SCRIPTED, chat=SCRIPTED)
def test_sampling_fields_reach_the_model_and_its_own_defaults_fill_the_rest(server, engine):
    engine.script("Hi")
    asked = {"min_p": 0.25, "repetition_penalty": 1.5, "top_k": 7}
    more = {"priority": 1, "cache_salt": "a/b", "logit_bias": {"5": 1}, "min_tokens": 1, "temperature": None}
    ask(server, "chat", FRANCE, **asked, **more)
    seen = engine.requests()[-1]
    assert {name: seen[name] for name in asked} == asked
    assert (seen["temperature"], seen["top_p"]) == pytest.approx((0.6, 0.95))
    assert seen["logit_bias"] == {"5": 1}
    ask(server, "chat", FRANCE, top_p=0)


@on("llama-server")
def test_llama_server_is_given_the_models_own_defaults(engine):
    model = Model(
        load_tokenizer(SMALL_MODEL),
        UpstreamEngine(engine.url, api_key=KEY),
        files=ModelFiles(sampling=Sampling(temperature=0.25, top_k=7)),
    )
    with in_process(create_app(model)) as server:
        ask(server, "chat", FRANCE, max_tokens=2, temperature=None)
    (slot,) = engine.slots()
    assert (slot["params"]["temperature"], slot["params"]["top_k"]) == (0.25, 7)


@on("llama-server")
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_long_queue_behind_a_long_prefill_is_no_loss(engine):
    """Each waiting request holds one of llama-server's HTTP threads, and the probe needs one too."""
    async with UpstreamEngine(engine.url, api_key=KEY) as upstream:

        async def reason(ids):
            async with upstream.generate(TokenJob(ids=ids, max_tokens=1)) as items:
                return [item async for item in items][-1].reason

        prompts = [list(range(1000, 2500)), *([100 + number] for number in range(24))]
        assert set(await asyncio.gather(*map(reason, prompts))) <= {"length", "stop"}
        assert upstream.upstream_states() == {engine.url: True}


@on(*ALL, "ollama")
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_model_that_the_engine_cant_take_ids_of_is_caught_at_start(engine):
    other = SMALL_MODEL if engine.kind in SCRIPTED else THINKING_MODEL
    message = "--upstream-protocol chat" if engine.kind == "ollama" else "doesn't match the upstream's model"
    with pytest.raises(ModelNotLoaded, match=message):
        await Model.load(
            model_folder(other), UpstreamEngine(engine.url, api_key=KEY), dialect="qwen3"
        ).__aenter__()


@on(*ALL, chat=(*ALL, "ollama"))
def test_for_a_model_that_cant_see_a_new_image_is_a_400_and_an_old_one_a_note(server, engine):
    engine.script(f"<think>\n</think>\n{PARIS}")
    with pytest.raises(REFUSED, match="image") as caught:
        ask(server, "chat", "What is this?", image=png(255, 0, 0))
    assert caught.value.status_code == 400
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": png(255, 0, 0)}}]}
    history = [shown, {"role": "assistant", "content": "Red."}, {"role": "user", "content": FRANCE}]
    assert (
        gpt(server)
        .chat.completions.create(model="any", messages=history, max_tokens=8)
        .choices[0]
        .message.content
    )


@on(*SCRIPTED)
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_route_for_images_returns_the_reply_unparsed(engine, tokenizer):
    """These models can't see, so the request has everything but an image."""
    engine.script(written := f"<think>\nHm.\n</think>\n\n{CALL}")
    job = ChatJob(request=(asked := request(tools=(WEATHER,), max_tokens=99)), sampling=asked.sampling)
    async with UpstreamEngine(engine.url, api_key=KEY) as upstream, upstream.generate(job) as items:
        *pieces, _ = [item async for item in items]
    text = "".join(piece if isinstance(piece, str) else tokenizer.decode(piece) for piece in pieces)
    assert text.removesuffix("<|im_end|>") == written
    assert all(isinstance(piece, list) for piece in pieces) == (engine.kind != "sglang")
    assert WEATHER.name in tokenizer.decode(engine.requests()[-1]["ids"])


@on("llama-server")
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_wrong_key_is_named(engine):
    async with UpstreamEngine(engine.url, api_key="wrong") as upstream:
        with pytest.raises(EngineError, match="API key"):
            await upstream.generate(TokenJob(ids=[100], max_tokens=1)).__aenter__()


@on(chat=("ollama",))
@every_api
@pytest.mark.parametrize(
    "filler", ["word " * 9000, "7" * 4500], ids=["words", "digits that the estimate misses"]
)
def test_ollama_refuses_a_conversation_that_it_would_cut(server, engine, api, filler):
    httpx.post(engine.url.replace("/v1", "/api/generate"), json={"model": OLLAMA_MODEL, "keep_alive": 0})
    turns = [("user", f"I am Zed. {filler}"), ("assistant", "Hello."), ("user", "Who am I?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    path = {"chat": "chat/completions"}.get(api, api)
    body = {"model": "any", "max_tokens": 9, "input" if api == "responses" else "messages": messages}
    reply = httpx.post(f"{server.url}/v1/{path}", json=body, timeout=120)
    assert reply.status_code == 400
    assert re.search(r"prompt is too long: \d+ tokens > 4095 maximum.*OLLAMA_CONTEXT_LENGTH", reply.text)


def test_ollama_ends_a_reply_at_its_context_and_drops_no_prompt_for_it():
    with (
        ollama_server(OLLAMA_CONTEXT_LENGTH="48") as url,
        in_process(create_app(ChatModel(UpstreamEngine(url, protocol="chat")))) as server,
    ):
        asked = [{"role": "user", "content": "Count from 1 to 500: 1, 2, 3, 4,"}]
        greedy = {"temperature": 0}
        reply = claude(server).messages.create(model="any", messages=asked, max_tokens=300, extra_body=greedy)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.output_tokens <= 49


@on("vllm", "vllm-rs", "llama-server")
def test_one_key_sees_no_cache_hit_on_anothers_prompt(engine):
    engine.script(PARIS)
    folder = str(MODEL_FOLDER) if engine.kind in SCRIPTED else model_folder(SMALL_MODEL)
    model = Model.load(folder, UpstreamEngine(engine.url, api_key=KEY))
    asked = [{"role": "user", "content": f"{secrets.token_hex(4)} {'Take your time. ' * 12}{FRANCE}"}]
    with in_process(create_app(model, api_keys=["alice", "bob"])) as server:

        def cached(key):
            chat = gpt(server).with_options(api_key=key).chat.completions
            return chat.create(
                model="any", messages=asked, max_tokens=1
            ).usage.prompt_tokens_details.cached_tokens

        first, again, other = cached("alice"), cached("alice"), cached("bob")
    assert (first, other) == (0, 0)
    assert (again > 0) == (engine.kind != "llama-server")
