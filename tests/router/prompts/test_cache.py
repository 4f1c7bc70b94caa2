"""A prompt's ids are those of a full tokenization, however much of it was cached."""

import inspect
import subprocess
import tracemalloc
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.router.models.support import ScriptedEngine
from tests.router.prompts.support import CONTEXT, TEMPLATES, Subject, session, source_of, subject
from tests.support import engines
from tests.support.asking import WEATHER, assistant, request, result, user
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, load_tokenizer
from thinkroute.router.engines import Model
from thinkroute.router.prompts import encoding
from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.schemas import Sampling

# transformers converts a SentencePiece model with libraries that only the engines' environment has.
CONVERT = """
import pathlib, shutil, tempfile, mistral_common, transformers
with tempfile.TemporaryDirectory() as folder:
    model = pathlib.Path(mistral_common.__file__).parent / "data/mistral_instruct_tokenizer_240323.model.v3"
    shutil.copy(model, folder + "/tokenizer.model")
    print(transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
"""


@cache
def backend_json(name):
    if name != "mistral-v3":
        return load_tokenizer(name).backend_tokenizer.to_str()
    if not engines.PYTHON.exists():
        pytest.skip("needs the engines: run tests/support/engines/setup.sh .cache/engines")
    return subprocess.run([engines.PYTHON, "-c", CONVERT], check=True, capture_output=True).stdout.decode()


def first_word_only(backend):
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)


def legacy_llama(backend):
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None


@cache
def prepared(name, change):
    """A real tokenizer. Most get two more tokens that swallow whitespace, as Phi's do."""
    tokenizer = load_tokenizer(name) if name == THINKING_MODEL else None
    if tokenizer is None:
        backend = Tokenizer.from_str(backend_json(name))
        backend.add_special_tokens(
            [AddedToken("<|left|>", lstrip=True), AddedToken("<|right|>", rstrip=True)]
        )
        if change:
            change(backend)
        unknown = "<unk>" if "<unk>" in backend.get_vocab() else None
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=unknown)
    encoder = Encoder(tokenizer, template="", markers=())
    tokens = sorted(encoder.controls, key=encoder.controls.get)
    return tokenizer.backend_tokenizer, encoder, tokens[:4] + tokens[-4:], PromptCache(2**18)


WORDS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "\xa0",
    "\x1f",
    "the",
    " fjord",
    "'s",
    "12",
    "9",
    "é",
    "e\u0301",
    "😀",
    "漢",
    ".",
]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (THINKING_MODEL, None),
        (SMALL_MODEL, None),
        ("openai-community/gpt2", None),
        ("google-t5/t5-small", None),
        ("google-t5/t5-small", first_word_only),
        pytest.param("FacebookAI/xlm-roberta-base", None, marks=pytest.mark.heavy),
        pytest.param("mistral-v3", None, marks=pytest.mark.heavy),
        pytest.param("mistral-v3", legacy_llama, marks=pytest.mark.heavy),
    ],
)
@given(data=st.data())
@settings(max_examples=60)
def test_the_ids_of_a_growing_prompt_equal_a_full_tokenization(name, change, monkeypatch, data):
    monkeypatch.setattr(encoding, "_RUN_CHARACTERS", data.draw(st.sampled_from([3, 50, 4096])))
    backend, encoder, tokens, shared = prepared(name, change)
    parts = (
        st.sampled_from(WORDS) | st.sampled_from(tokens) | st.text(st.characters(codec="utf-8"), max_size=4)
    )
    text = ""
    for more in data.draw(st.lists(st.lists(parts, max_size=8).map("".join), min_size=1, max_size=5)):
        text += more
        ids = encoder.encode_prompt(encoder.marks.mark(text), CONTEXT, shared)
        expected = backend.encode(text, add_special_tokens=False).ids
        assert ids == expected


@pytest.mark.parametrize("name", [THINKING_MODEL, SMALL_MODEL, "openai-community/gpt2", "google-t5/t5-small"])
@given(parts=st.lists(st.sampled_from([*WORDS, "don't", "[],", ",,,,", "<think>", "a_b", "{{"]), max_size=30))
def test_a_lower_bound_is_never_above_the_true_count(name, parts):
    _, encoder, *_ = prepared(name, None)
    text = "a" + "".join(parts)
    assert encoder._floor.of(text) <= len(encoder.encode_prompt(text, CONTEXT, PromptCache(0)))


@pytest.mark.parametrize("unit", ["1234567", " word", "漢字", "-" * 99 + "|", " " * 999 + "a"], ids=len)
def test_counting_in_steps_never_counts_too_many(unit):
    _, encoder, *_ = prepared(THINKING_MODEL, None)
    text = unit * (200_000 // len(unit))
    true = len(encoder.encode(text))
    assert 0.9 * true < encoder.fewest_tokens([text], 10**6) <= true


@pytest.fixture
def tokenized(smol, monkeypatch):
    """All the text that has been tokenized."""
    encoder, texts = smol.renderer.encoder, []
    monkeypatch.setattr(
        encoder, "_tokenize", lambda new, run=encoder._tokenize: texts.extend(new) or run(new)
    )
    return texts


def turns(count):
    history = [user("Why do the tests fail?")]
    for n in range(count):
        history += [assistant("", (f"c{n}", f'{{"city": "A{n}x"}}')), result(f"c{n}", f"R{n}x")]
    return history


def test_the_next_turn_tokenizes_only_its_new_messages(smol, tokenized):
    smol.ids(*turns(20), tools=(WEATHER,), caller="next")
    tokenized.clear()
    ids = smol.ids(*turns(21), tools=(WEATHER,), caller="next")
    assert [("A20x" in text, "R20x" in text) for text in tokenized] == [(True, False), (False, True)]
    assert ids == smol.ids(*turns(21), tools=(WEATHER,), caller="fresh")


@pytest.mark.parametrize(
    "other", [{"caller": "bob"}, {"caller": "ann", "sampling": Sampling(cache_salt="s")}]
)
def test_keys_and_salts_share_no_entry(smol, tokenized, other):
    secret = user(f"A secret, {other}.")
    for fields in ({"caller": "ann"}, {"caller": "ann"}, other):
        smol.ids(secret, **fields)
    assert sum(secret.content in text for text in tokenized) == 2


def test_changing_a_prompts_ids_doesnt_change_the_next_prompt(smol):
    expected = list(smol.ids())
    smol.ids().clear()
    assert smol.ids() == expected


@pytest.mark.parametrize("size", [10, 2000, 300_000])
def test_the_cache_keeps_to_its_size(size):
    tested = Subject(load_tokenizer(SMALL_MODEL), dialect="hermes", cache_bytes=200_000)
    text = (inspect.getsource(inspect) * 3)[:size]
    tracemalloc.start()
    for n in range(min(600, 600_000 // size)):
        tested.ids(user(f"{n}{text}"), assistant("", ("c", f'{{"a": {n}}}')), context=10**6)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 400_000


def test_decoded_arguments_count_towards_the_caches_size():
    template = subject("qwen3_coder")
    tested = Subject(template.tokenizer, source_of("qwen3_coder"), cache_bytes=200_000)
    tracemalloc.start()
    for n in range(30):
        tested.ids(user("a"), assistant("", (f"c{n}", f'{{"a": [{"{}," * 1000}{n}]}}')), context=10**6)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 400_000


def test_a_prepared_prompt_has_a_list_of_its_own():
    model = Model(load_tokenizer(THINKING_MODEL), ScriptedEngine(""))
    first, second = (model.prepare(request(*turns(20))).ids for _ in range(2))
    assert type(first) is list and first == second
    first.clear()
    assert model.prepare(request(*turns(20))).ids == second != []


def test_a_history_whose_calls_were_edited_or_cut_gets_no_stale_text(smol):
    def history(*cities):
        steps = [
            (assistant("", (f"c{n}", f'{{"city": "{city}"}}')), result(f"c{n}", "r"))
            for n, city in enumerate(cities)
        ]
        return [user("a"), *(message for step in steps for message in step)]

    for n, cities in enumerate(["AB", "ABC", "AXC", "A", "AB"]):
        assert smol.ids(*history(*cities), caller="edits") == smol.ids(*history(*cities), caller=f"new {n}")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_session_that_grows_or_is_edited_renders_as_it_would_for_a_new_caller(name):
    tested, whole = subject(name), session()
    edited = session(lambda n: f"{'E' if n in (8, 16) else 'W'}{n}x")
    for n, history in enumerate([whole[:4], whole[:6], whole[:13], whole, whole, edited, whole[:6]]):
        fields = {"tools": (WEATHER,) if n != 4 else ()}
        assert tested.text(*history, caller="grows", **fields) == tested.text(
            *history, caller=f"{n}", **fields
        )
