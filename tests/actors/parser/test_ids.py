"""Rule 24, with real tokenizers."""

import random

import pytest

from tests.support.cases import CASES, case_id, expected, setup_of, summary
from tests.support.hub import load_tokenizer
from tests.support.parsing import streamed
from thinkroute.actors import Parser, get_dialect, parse
from thinkroute.actors.parser.lexicon import markers_of
from thinkroute.schemas import ContentChunk, InvalidItem, MissingTokenizer

TURN = "<|im_start|>assistant\n"


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def spelled(tokenizer, text):
    return [token for char in text for token in encode(tokenizer, char)]


def one_by_one(ids):
    return [[token] for token in ids]


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_a_case_reads_the_same_from_ids(case, tokenizer):
    setup = setup_of(case) | {"tokenizer": tokenizer}
    setup["prompt"] = setup["prompt"] and encode(tokenizer, setup["prompt"])
    ids = encode(tokenizer, case["output"])
    turn = streamed(case["dialect"], one_by_one(ids), case["finish"], **setup)
    assert turn == parse(case["dialect"], ids, finish=case["finish"], **setup)
    # Half of a marker that is one token can't become that marker, so it is no fragment.
    if (fragment := case["expect"].get("fragment")) and "</think>".startswith(fragment):
        assert (turn.reasoning, turn.fragment) == (case["expect"]["reasoning"] + fragment, None)
    else:
        assert summary(turn) == expected(case, turn)


def test_a_marker_spelled_from_ordinary_tokens_is_text(tokenizer):
    ids = (
        encode(tokenizer, "<think>a")
        + spelled(tokenizer, "</think><|im_end|>")
        + encode(tokenizer, "</think>b")
    )
    ids += spelled(tokenizer, "<|im_end|>")
    for chunks in ([ids], one_by_one(ids)):
        turn = streamed("qwen3", chunks, "length", tokenizer=tokenizer)
        assert (turn.reasoning, turn.content, turn.finish) == ("a</think><|im_end|>", "b<|im_end|>", "length")


def test_a_spelled_marker_in_the_prompt_counts_for_nothing(tokenizer):
    prompt = encode(tokenizer, "Hi " * 3000 + TURN + "<think>a") + spelled(tokenizer, f"</think>{TURN}")
    assert parse("qwen3", "more", prompt=prompt, tokenizer=tokenizer).reasoning == "more"


def test_a_marker_of_several_tokens_needs_its_special_one():
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(
        load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer.to_str()
    )
    backend.add_special_tokens(["<|channel>", "<channel|>"])
    output = "<|channel>thought\nHm.<channel|>Yes."
    real = backend.encode(output).ids
    fake = [token for char in output for token in backend.encode(char).ids]
    assert streamed("gemma4", one_by_one(real), tokenizer=backend).reasoning == "Hm."
    assert streamed("gemma4", one_by_one(fake), tokenizer=backend).content == output


def test_text_and_ids_mix(tokenizer):
    chunks = [encode(tokenizer, "<think>a"), " b\n</thi", "nk>", encode(tokenizer, "c")]
    turn = streamed("qwen3", chunks, tokenizer=tokenizer)
    assert (turn.reasoning, turn.content) == ("a b", "c")


def test_split_characters_come_out_whole(tokenizer):
    text = "𓀀 🧑‍🚀 龘 ሰላም"
    ids = encode(tokenizer, text)
    assert any("\ufffd" in tokenizer.decode([token]) for token in ids)
    parser = Parser("qwen3", tokenizer=tokenizer)
    assert "".join(event.text for token in ids for event in parser.feed_ids([token])) == text
    prefilled = parse("qwen3", ids[1:], prompt=encode(tokenizer, TURN) + ids[:1], tokenizer=tokenizer)
    assert prefilled.content == text


def test_any_ids_decode_as_the_tokenizer_decodes_them(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        ids = [*encode(tokenizer, "a"), *(rng.randrange(rng.choice([256, 3000, 128000])) for _ in range(30))]
        turn = streamed("plain", one_by_one(ids), "length", tokenizer=tokenizer)
        assert turn.content == tokenizer.backend_tokenizer.decode(ids)


def test_sentencepiece_keeps_the_first_space_and_joins_byte_tokens():
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁Lima": 256, "a": 257}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    parser = Parser("mistral", prompt="[/INST]It is", tokenizer=backend)
    events = [event for token in (256, 0xFF, *"🎉".encode()) for event in parser.feed_ids([token])]
    assert events == [ContentChunk(text=text) for text in (" Lima", "\ufffd", "🎉")]


def test_ids_outside_the_vocabulary_are_nothing(tokenizer):
    assert parse("qwen3", [-1, *encode(tokenizer, "a"), 10**6, 10**30], tokenizer=tokenizer).content == "a"


def test_bad_ids_are_named(tokenizer):
    with pytest.raises(MissingTokenizer, match="tokenizer="):
        Parser("qwen3").feed_ids([1])
    with pytest.raises(MissingTokenizer):
        Parser("qwen3", prompt=[1])
    with pytest.raises(InvalidItem, match="not str"):
        Parser("qwen3", tokenizer=tokenizer).feed_ids("text")


def test_the_tokenizer_has_qwen3s_markers_as_single_tokens(tokenizer):
    """The tests above mean little otherwise."""
    single = {marker for marker in markers_of(get_dialect("qwen3")) if len(encode(tokenizer, marker)) == 1}
    assert single == {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>"}
