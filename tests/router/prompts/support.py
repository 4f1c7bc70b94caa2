"""Real chat templates, each on a small tokenizer that has its tags as tokens."""

import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.asking import assistant, request, result, system, user
from thinkroute.actors import detect_dialect
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.schemas import UnknownDialect

if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl, for its chat templates", allow_module_level=True)

CONTEXT = 100_000
DOWNLOADED = Path(__file__).parents[3] / ".cache" / "templates"
_TRL = Path(TRL.submodule_search_locations[0], "chat_templates").glob("*.jinja")
_PATHS = {path.stem: path for path in sorted(_TRL) if "training" not in path.stem}
_PATHS |= {f"{path.parent.name}/{path.stem}": path for path in sorted(DOWNLOADED.glob("*/*.jinja"))}
# vLLM's examples hold templates for rerankers too. FireFunction's needs variables that only its maker passes.
_PATHS = {name: path for name, path in _PATHS.items() if not re.search("vllm/template_|firefunction", name)}

QUICK = (
    *("cohere2", "deepseekv4_1_flash", "gemma3", "gemma4", "glm4_7", "gptoss", "lfm2_2_5", "llama3_1"),
    *("mistral_medium_3_5", "nemotron_3_nano", "phi4_mini", "qwen3", "qwen3_6", "qwen3_coder", "smolvlm"),
)
TEMPLATES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.heavy) for name in _PATHS]
"""Every template's name. `make test` runs one or two of each kind."""

_TAG = re.compile(r"<[|｜][^<>\s{}'~+]+[|｜]>|</?[a-z][\w:]{4,}>|\[/?[A-Z_]{4,}\]|｜DSML｜")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"k": "v"}}}
_MESSAGES = {
    "system": {},
    "user": {},
    "assistant": {"reasoning_content": "a", "tool_calls": [_CALL]},
    "tool": {"tool_call_id": "call00001"},
}


def source_of(name):
    if name not in _PATHS:
        pytest.skip("needs more templates: run python -m tests.support.template_download")
    return _PATHS[name].read_text(encoding="utf-8")


def byte_tokenizer(*tokens, pairs=()):
    """One token for each byte and for each of these pairs of letters, and these special tokens."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, list(map(tuple, pairs))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(tokens)))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


class Subject:
    """A renderer, with short ways to look at what it gives."""

    def __init__(self, tokenizer, source=None, **settings):
        self.tokenizer = tokenizer
        self.renderer = Renderer(tokenizer, name="m", chat_template=source, **settings)
        self.dialect = self.renderer.dialect
        self.added = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}

    def ids(self, *messages, context=CONTEXT, opening=None, **fields):
        asked = request(*messages, **fields)
        rendered = self.renderer.render(asked, context)
        return self.renderer.continued(rendered, opening(rendered.phase) if opening else "", asked, context)

    def text(self, *messages, **fields):
        return self.renderer.encoder.decode(self.ids(*messages, **fields))

    def tokens(self, *messages, **fields):
        """The added tokens in a prompt."""
        return [self.added[id] for id in self.ids(*messages, **fields) if id in self.added]


def tags_of(name):
    """The tags in a template's source, and those that it assembles when it runs."""
    source = seen = source_of(name)
    for roles in (["user"], ["system", "user"], ["user", "assistant", "tool"]):
        with suppress(Exception):
            messages = [{"role": role, "content": "a", **_MESSAGES[role]} for role in roles]
            seen += render_jinja_template([messages], chat_template=source, add_generation_prompt=True)[0][0]
    return _TAG.findall(seen)


def dialect_of(name):
    try:
        return detect_dialect(source_of(name))
    except UnknownDialect:
        return "hermes"


@cache
def subject(name):
    """A real template, with its tags as tokens."""
    return Subject(byte_tokenizer(*tags_of(name)), source_of(name), dialect=dialect_of(name))


def uncorrected(name):
    """The same, under a dialect that asks for no correction of what the template writes."""
    tested = subject(name)
    hints = replace(tested.dialect.template, raw_results=False, typescript_tools=False)
    if hints == tested.dialect.template:
        return tested
    return Subject(tested.tokenizer, source_of(name), dialect=replace(tested.dialect, template=hints))


def session(word=lambda n: f"W{n}x", arguments=lambda word: f'{{"city": "{word}"}}'):
    """An agent's work, with 18 words that must all reach the model."""
    return [
        system(word(1)),
        user(word(2)),
        system(word(3)),
        assistant(word(4), ("toolu_01", arguments(word(5))), ("call_2", arguments(word(6)))),
        result("toolu_01", word(7)),
        result("call_2", word(8)),
        user(word(9)),
        assistant(word(10)),
        user(word(11)),
        user(word(12)),
        assistant("", ("c3", f"{{broken {word(13)}")),
        system(word(14)),
        result("c3", word(15)),
        assistant(
            word(16), ("c4", f'{{"a": [1, {{"b": null}}], "c": {arguments(word(17))}}}'), reasoning="Thought."
        ),
        result("c4", word(18)),
    ]
