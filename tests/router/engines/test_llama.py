"""llama-server's own route: its events as ids, with the tokens that it leaves out of them."""

import json

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.router.engines.test_upstream import items_of
from tests.support.upstream import Reply, Upstream
from thinkroute.router.engines.upstream.llama import LlamaReader
from thinkroute.router.engines.upstream.split_characters import spellings, with_held_tokens
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import End, EngineError, EngineLost, Ids, InvalidRequest, Text, Usage

pytestmark = pytest.mark.anyio

# "🦩" is the bytes F0 9F A6 A9, which byte-level BPE writes as "ðŁ¦©". "é" is C3 A9.
NAMES = ["a", "ð", "Ł", "¦", "©", "ðŁ", "Ł¦", "Ã", "<eos>", "<other>"]
A, F0, _9F, A6, A9, F0_9F, _9F_A6, C3, EOS, OTHER = range(len(NAMES))
BYTES = Tokenizer(models.BPE({name: id for id, name in enumerate(NAMES)}, [("ð", "Ł")]))
BYTES.pre_tokenizer, BYTES.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
JOB = TokenJob(ids=[A], max_tokens=99, stop_ids=frozenset({EOS}))
LLAMA = [{"id": "m", "owned_by": "llamacpp"}]


def event(content, id, count, logprob=None):
    top = [{"id": A, "logprob": -0.5}]
    odds = (
        [] if logprob is None else [{"logprob": logprob, "bytes": [*content.encode()], "top_logprobs": top}]
    )
    return {"content": content, "tokens": [id], "tokens_predicted": count, "completion_probabilities": odds}


def last(stop_type="eos"):
    return {"stop_type": stop_type, "tokens_evaluated": 7, "timings": {"cache_n": 4}}


async def read(*events, likeliest=None, **fields):
    job = replace(JOB, **fields)
    reader = LlamaReader(job, BYTES)

    async def items():
        for one in events:
            for item in reader.read([json.dumps(one).encode()]):
                yield item
        yield reader.ending()

    return [item async for item in with_held_tokens(items(), reader.held, job, likeliest)]


async def test_it_gives_ids_with_the_stop_token_and_the_counts():
    items = await read(event("a", A, 1), event("", EOS, 2), last())
    assert items == [[A], [EOS], End("stop", Usage(input_tokens=7, output_tokens=2, cached_tokens=4))]


async def test_a_stop_token_that_only_llama_server_knows_is_not_printed():
    items = await read(event("", OTHER, 1), event("a", A, 2), event("", OTHER, 3), last())
    assert items[:-1] == [[OTHER], [A], Ids([OTHER], read_as="")]


def test_the_tokenizers_own_spelling_comes_first():
    assert spellings(BYTES, "🦩".encode(), 2, A9) == [[F0_9F, A6, A9], [F0, _9F_A6, A9]]
    assert spellings(BYTES, "🦩".encode(), 3, A9) == [[F0, _9F, A6, A9]]
    # "a" would have had an event of its own.
    assert spellings(BYTES, "aé".encode(), 2, A9) == []


def test_sentencepieces_byte_tokens_spell_a_character_too():
    names = ["a", "Ã", "<0xC3>", "<0xA9>"]
    pieces = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, [], byte_fallback=True))
    pieces.decoder = decoders.ByteFallback()
    assert spellings(pieces, "é".encode(), 1, 3) == [[2, 3]]


@pytest.mark.parametrize(
    ("character", "ids", "needs_ids"), [("é", [C3, A9], True), ("🦩", [F0_9F, A6, A9], False)]
)
async def test_a_character_needs_no_question_if_it_has_one_spelling_or_any_will_do(character, ids, needs_ids):
    assert (await read(event(character, A9, len(ids), -1.0), last(), needs_ids=needs_ids))[0] == ids


async def test_the_last_tokens_logprob_tells_the_spelling_and_the_others_are_asked_for():
    odds = {
        (A,): {A: -0.5, F0: -2.0},
        (A, F0): {A: -0.5, _9F_A6: -3.0},
        (A, F0, _9F_A6): {A: -0.5, A9: -4.01},
        (A, F0_9F, A6): {A: -0.5, A9: -1.0},
    }

    async def likeliest(reply, count):
        # The tokens are unlikely ones, which only a longer list has.
        return odds[tuple(reply)] if count > 100 else {A: -0.5}

    events = event("a", A, 1, -0.5), event("🦩", A9, 4, -4.0), event("", EOS, 5, -6.0), last()
    top = {A: -0.5}
    assert (await read(*events, likeliest=likeliest, logprobs=1))[:-1] == [
        Ids([A], [-0.5], [top]),
        Ids([F0, _9F_A6], [-2.0, -3.0], [top, top]),
        Ids([A9], [-4.0], [top]),
        Ids([EOS], [-6.0], [top]),
    ]
    assert (await read(*events, likeliest=likeliest, needs_ids=True))[:-1] == [[A], [F0, _9F_A6, A9], [EOS]]


async def test_ids_that_cant_be_found_come_as_text_unless_they_are_needed():
    events = event("\ufffda", A, 3), last()
    assert (await read(*events))[0] == Text("\ufffda", 3)
    with pytest.raises(EngineError, match="left out token ids"):
        await read(*events, needs_ids=True)


async def test_a_reply_that_is_cut_inside_a_character_ends_before_it():
    ids, end = await read(event("a", A, 1), last("limit") | {"tokens_predicted": 3})
    assert (ids, end.reason, end.usage.output_tokens) == ([A], "length", 1)


async def test_a_reply_without_its_last_event_is_lost():
    with pytest.raises(EngineLost):
        await read(event("a", A, 1))


@pytest.mark.parametrize(("speculative", "cause"), [(True, "speculative decoding,"), (False, "each token")])
async def test_a_llama_server_without_logprobs_is_refused_by_name(tokenizer, speculative, cause):
    with Upstream(tokenizer, cards=LLAMA, routes={"/slots": [{"speculative": speculative}]}) as upstream:
        with pytest.raises(InvalidRequest, match=cause) as caught:
            await items_of(upstream.url, replace(JOB, logprobs=0))
        assert caught.value.param == "logprobs"
        assert [body["n_probs"] for body in upstream.requests] == ([] if speculative else [1])
        assert (await items_of(upstream.url, JOB))[0] == tokenizer.encode("Hello")
        assert "n_probs" not in upstream.requests[-1]


async def test_a_proxy_that_lacks_the_route_is_told_which(tokenizer):
    with Upstream(tokenizer, cards=LLAMA) as upstream:
        upstream.script(Reply(status=404))
        with pytest.raises(EngineError, match=r"has no /completion \("):
            await items_of(upstream.url, JOB)
