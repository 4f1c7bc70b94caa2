"""Folders in each layout that makers publish. Each gives a model, or a message that says what to pass."""

import base64
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.router.models.support import ScriptedEngine
from tests.support import engines
from tests.support.asking import request, user
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, model_folder
from thinkroute.actors.templates.loading import load_tokenizer
from thinkroute.router.engines import Engine, Model
from thinkroute.router.models.files import read_files
from thinkroute.schemas import ModelNotLoaded, Sampling

RANKS = [bytes([byte]) for byte in range(256)] + [b"12", b"He", b"ll", b"llo", b"Hello", b"oW"]
MISTRAL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
MISTRAL_TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
KIMI_TOKENS = ["[BOS]", "[EOS]", "<|im_user|>", "<|im_end|>"]

# A tokenizer as Kimi's repositories have it: a Python class around tiktoken, with a pattern of its own.
OWN_CODE = """
import pathlib
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

pathlib.Path({proof!r}).touch()


class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "tiktoken.model"}}

    def __init__(self, vocab_file, added_tokens_decoder=None, **settings):
        self.vocab_file = vocab_file
        special = {{token.content: id for id, token in added_tokens_decoder.items()}}
        pattern = r"\\p{{Han}}+|\\p{{Lu}}?[\\p{{Ll}}&&[^\\p{{Han}}]]+|\\p{{N}}|\\s+|."
        ranks = load_tiktoken_bpe(vocab_file)
        self.model = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.ids = {{str(id): id for id in ranks.values()}} | special
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    vocab_size = property(lambda self: self.model.n_vocab)

    def get_vocab(self):
        return self.ids
"""


class Idle(Engine):
    generate = None


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def prompt(folder, text="Hello", **settings):
    return Model.load(folder, Idle(), **{"dialect": "plain", **settings}).prepare(request(user(text))).ids


@pytest.fixture
def untemplated(tmp_path):
    """A real tokenizer, with no chat template."""
    source = Path(model_folder(SMALL_MODEL))
    shutil.copy(source / "tokenizer.json", tmp_path)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    write(tmp_path, {"tokenizer_config.json": settings})
    return tmp_path


@pytest.fixture
def kimi(tmp_path, monkeypatch):
    pytest.importorskip("tiktoken")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    # There is a gap between the ids of the special tokens, as there is in Kimi's.
    added = {len(RANKS) + 2 * n: {"content": token, "special": True} for n, token in enumerate(KIMI_TOKENS)}
    settings = {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]},
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    files = {
        "tiktoken.model": "".join(
            f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(RANKS)
        ),
        "tokenization_own.py": OWN_CODE.format(proof=str(tmp_path / "ran")),
        "tokenizer_config.json": settings,
        "chat_template.jinja": "{{ bos_token }}<|im_user|>{{ messages[0].content }}<|im_end|>",
    }
    write(tmp_path, files)
    return tmp_path


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25", "deepseek_v3"])
def test_a_repositorys_own_code_isnt_run_unless_it_is_trusted(kimi, model_type):
    with pytest.raises(ModelNotLoaded, match="pass --trust-remote-code"):
        prompt(write(kimi, {"config.json": {"model_type": model_type}}))
    assert not (kimi / "ran").exists()


def test_a_trusted_tiktoken_tokenizer_keeps_its_own_ids_and_pattern(kimi):
    folder = write(kimi, {"config.json": {"model_type": "kimi_k2"}})
    ids = prompt(folder, "HelloW12[EOS]", trust_remote_code=True)
    assert ids == [262, 266, RANKS.index(b"Hello"), *b"W12[EOS]", 268]
    assert (kimi / "ran").exists()


def tekken():
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(token).decode()} for n, token in enumerate(RANKS)
    ]
    special = [{"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(MISTRAL_TOKENS)]
    sizes = {"default_vocab_size": len(RANKS) + 10, "default_num_special_tokens": 10}
    config = {"pattern": r"\p{L}+|\p{N}|\s+|.", "version": "v7", **sizes}
    return {"config": config, "vocab": vocabulary, "special_tokens": special}


HELLO_IN_TEKKEN = [1, 3, 10 + RANKS.index(b"Hello"), 4]


@pytest.mark.parametrize(
    "template",
    [
        {"chat_template.jinja": MISTRAL_TEMPLATE},
        {"chat_template.json": {"chat_template": MISTRAL_TEMPLATE}},
        {"tokenizer_config.json": {"chat_template": MISTRAL_TEMPLATE}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_tekken_alone_loads(tmp_path, template):
    files = {"tekken.json": tekken(), "params.json": {"max_position_embeddings": 777}, **template}
    model = Model.load(write(tmp_path, files), Idle(), dialect="mistral")
    assert (model.prepare(request()).ids, model.context_length) == (HELLO_IN_TEKKEN, 777)


@pytest.mark.skipif(find_spec("mistral_common") is not None, reason="mistral-common supplies what is missing")
def test_what_tekken_lacks_is_named(tmp_path):
    folder = write(tmp_path, {"tekken.json": tekken()})
    with pytest.raises(ModelNotLoaded, match=r"--chat-template FILE.*pip install mistral-common"):
        prompt(folder)
    assert prompt(folder, chat_template=MISTRAL_TEMPLATE) == HELLO_IN_TEKKEN
    with pytest.raises(ModelNotLoaded, match=r"special tokens\. Run `pip install mistral-common`"):
        prompt(write(tmp_path, {"tekken.json": tekken() | {"special_tokens": None}}))


# Run where mistral-common is installed, on the real tekken.json that it ships. The tokenizer.json gets
# the wrong pattern that some of Mistral's repositories have.
WITH_MISTRAL_COMMON = """
import json, pathlib, shutil, sys
import site; [site.addsitedir(path) for path in json.loads(sys.argv[2])]
import mistral_common, tokenizers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from thinkroute.actors.templates.loading import load_tokenizer
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.schemas import Message, Request

folder, text = pathlib.Path(sys.argv[1]), "'The' camelCase isn't 1234 [INST]."
shutil.copy(pathlib.Path(mistral_common.__file__).parent / "data/tekken_240911.json", folder / "tekken.json")

def ids(tokenizer):
    request = Request(model="m", messages=(Message(role="user", content=text),))
    return Renderer(tokenizer, name="m").render(request, 1000).ids

tokenizer = load_tokenizer(folder)
alone = ids(tokenizer)
wrong = tokenizers.Regex(r"(?i:'s|'t)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+|\\s+")
tokenizer.backend_tokenizer.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(wrong, "isolated")
unfixed = ids(tokenizer)
tokenizer.save_pretrained(folder)
(folder / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
asked = ChatCompletionRequest(messages=[{"role": "user", "content": text}])
expected = MistralTokenizer.from_file(folder / "tekken.json").encode_chat_completion(asked).tokens
print(json.dumps([expected, alone, ids(load_tokenizer(folder)), unfixed]))
"""


@pytest.mark.heavy
def test_mistrals_files_give_mistrals_own_ids(tmp_path):
    if not engines.PYTHON.exists():
        pytest.skip("needs the engines: run tests/support/engines/setup.sh .cache/engines")
    packages = json.dumps([path for path in sys.path if path.endswith("site-packages")])
    command = [engines.PYTHON, "-c", WITH_MISTRAL_COMMON, tmp_path, packages]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected, alone, with_both_files, with_the_wrong_pattern = json.loads(done.stdout)
    assert alone == with_both_files == expected != with_the_wrong_pattern


TEMPLATE = "<|im_start|>{{ messages[0].content }}"


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.json": {"chat_template": TEMPLATE}},
        {
            "chat_template.json": "\ufeff"
            + json.dumps({"chat_template": TEMPLATE}, indent=2).replace("\n", "\r\n")
        },
        {"processor_config.json": {"chat_template": TEMPLATE}},
        {"chat_template.jinja": f"\ufeff{TEMPLATE}\r\n"},
    ],
)
def test_a_template_is_found_in_each_of_its_files(untemplated, files):
    assert prompt(write(untemplated, files)) == [1, 19556]


def test_a_model_with_a_script_in_place_of_a_template_is_told_what_to_pass(untemplated):
    (untemplated / "encoding").mkdir()
    files = {"config.json": {"model_type": "deepseek_v32"}, "encoding/encoding_dsv32.py": "raise SystemExit"}
    folder = write(untemplated, files)
    with pytest.raises(ModelNotLoaded, match=r"--chat-template FILE.*deepseek-ai-DeepSeek-V3\.2\.jinja"):
        prompt(folder)
    assert prompt(folder, chat_template=TEMPLATE) == [1, 19556]


@pytest.mark.parametrize(
    "files",
    [{}, {"config.json": {"model_type": "qwen3"}}, {"config.json": {"model_type": "llama"}}, {"m.gguf": ""}],
)
def test_a_folder_with_no_tokenizer_is_sent_to_the_chat_protocol(tmp_path, files):
    with pytest.raises(ModelNotLoaded, match="--upstream-protocol chat"):
        load_tokenizer(write(tmp_path, files))


def test_a_gguf_file_is_sent_to_the_chat_protocol(tmp_path):
    with pytest.raises(ModelNotLoaded, match=r"is a GGUF file.*--upstream-protocol chat"):
        load_tokenizer(Path(write(tmp_path, {"m.GGUF": ""}), "m.GGUF"))


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_broken_file_is_named(untemplated, name, content):
    with pytest.raises(ModelNotLoaded, match=name):
        Model.load(write(untemplated, {name: content}), ScriptedEngine())


def test_the_configuration_is_read(untemplated):
    config = {"text_config": {"max_position_embeddings": 999.0}, "vision_config": {"depth": 1}}
    generation = {"eos_token_id": [2, "7"], "temperature": 0.6, "top_k": None, "do_sample": True}
    files = read_files(write(untemplated, {"config.json": config, "generation_config.json": generation}))
    assert (files.context_length, files.stop_ids, files.sees) == (999, {2, 7}, True)
    assert files.sampling == Sampling(temperature=0.6)
    with pytest.raises(ModelNotLoaded, match="wrong max_position_embeddings"):
        read_files(write(untemplated, {"config.json": {"max_position_embeddings": "n/a"}}))


def test_a_mistyped_folder_is_named(tmp_path):
    with pytest.raises(ModelNotLoaded, match="no such folder"):
        load_tokenizer(tmp_path / "absent")


@pytest.mark.heavy
def test_a_tokenizer_loads_without_torch():
    program = (
        "import sys; from thinkroute.actors.templates.loading import load_tokenizer;"
        "from thinkroute.router.server.memory import hide_torch; hide_torch();"
        f"print(load_tokenizer({model_folder(THINKING_MODEL)!r}).eos_token, [*filter(lambda name: "
        "name.startswith('torch.'), sys.modules)])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("<|im_end|> []\n", "")
