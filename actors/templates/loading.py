"""Loads a model's tokenizer and chat template from a folder or the hub, in each layout that makers publish.

Whatever the layout, the result is a transformers tokenizer on the `tokenizers` library. transformers is
imported only when a model is loaded, and a repository's own code runs only when the caller allows it.
"""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from thinkroute.schemas import Dialect, ModelNotLoaded

_USE_CHAT = "use --upstream-protocol chat, which needs neither a tokenizer nor a template"
_USE_TRUST = (
    "its tokenizer is code in the model's own repository. If you trust that code, pass --trust-remote-code "
    f"(trust_remote_code=True in Python). Otherwise {_USE_CHAT}."
)
_TIKTOKEN = "tiktoken.model"
# Files that get mistaken for a template, by how they begin. Jinja would take most of them, and a JSON file or
# a web page that has a template inside would even write the conversation, amid its other text.
_WRONG_FILES = {
    r"\Z": "it is empty",
    r"version https://git-lfs": "it is a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    r'\{\s*"[^"]*"\s*:.*"chat_template"|\{\s*"chat_template"': "it is a JSON file, such as "
    "tokenizer_config.json. Save the text of its chat_template as a Jinja file, or let the model's own apply",
    r"(?i:<!doctype html|<html)": "it is a web page. Download the raw file",
    r"(?!.*(messages|\{%))": "it has no Jinja statement, so it can't write the user's message. Give "
    "the text of a chat template, and not its name or another of the model's files",
}


def load_tokenizer(model: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Any:
    """A model's tokenizer, from a folder or the Hugging Face hub, with its chat template if it has one.

    Args:
        trust_remote_code: run the repository's own code, if that is where its tokenizer is.

    Raises:
        ModelNotLoaded
    """
    name = os.fspath(model)
    try:
        if name.lower().endswith(".gguf") and not os.path.isdir(name):
            raise ModelNotLoaded(
                f"it is a GGUF file. Name the model that it was converted from, or {_USE_CHAT}."
            )
        if (os.path.isabs(name) or name.startswith((".", "~"))) and not os.path.isdir(name):
            raise ModelNotLoaded("there is no such folder.")
        tokenizer = _load(name, trust_remote_code)
        # transformers reads these two files only for a multimodal model's processor.
        for filename in ("chat_template.json", "processor_config.json"):
            tokenizer.chat_template = tokenizer.chat_template or read_json(name, filename).get(
                "chat_template"
            )
    except ModelNotLoaded as error:
        raise ModelNotLoaded(f"Can't load the tokenizer of {name!r}: {error}") from error.__cause__
    except Exception as error:  # transformers and the hub's client raise many unrelated kinds
        raise ModelNotLoaded(
            f"Can't load the tokenizer of {name!r}: {_first_line(error)} "
            f"If the model has no Hugging Face tokenizer, {_USE_CHAT}."
        ) from error
    return tokenizer


class TemplateSources(NamedTuple):
    """A model's chat template for a request without tools, and for one with them: mostly the same."""

    default: str
    tool_use: str


def pick_templates(chat_template: object) -> TemplateSources | None:
    """The templates in a tokenizer's `chat_template`, or `None` if it holds none.

    That is one template's text, or several by name: as a dict or, in tokenizer_config.json, as a list.
    Of several, transformers takes `tool_use` when there are tools and `default` otherwise, and so do we.
    """
    if isinstance(chat_template, list):
        entries = [entry for entry in chat_template if isinstance(entry, dict)]
        chat_template = {str(entry.get("name")): entry.get("template") for entry in entries}
    named = chat_template if isinstance(chat_template, dict) else {"default": chat_template}
    texts = {
        name: text.removeprefix("\ufeff") for name, text in named.items() if text and isinstance(text, str)
    }
    if not texts:
        return None
    default = texts.get("default") or texts.get("tool_use") or next(iter(texts.values()))
    return TemplateSources(default, texts.get("tool_use", default))


def templates_of(tokenizer: Any, replacement: str | None = None) -> TemplateSources:
    """A tokenizer's chat templates, unless `replacement` takes their place.

    Raises:
        ModelNotLoaded: there is none, or it is some other file.
    """
    found = pick_templates(tokenizer.chat_template if replacement is None else replacement or " ")
    for source in found or ():
        for beginning, cause in _WRONG_FILES.items():
            if re.match(beginning, source.strip(), re.DOTALL):
                raise ModelNotLoaded(f"The chat template can't be used: {cause}.")
    if found:
        return found
    raise ModelNotLoaded(
        f"{tokenizer.name_or_path or 'The model'} has no chat template. Give a Jinja template with "
        f"--chat-template FILE (chat_template= in Python), or {_USE_CHAT}. For models that are published "
        "without one, llama.cpp keeps templates in models/templates/: DeepSeek V3.2 and V4, which have "
        "an encoding script instead, take deepseek-ai-DeepSeek-V3.2.jinja and "
        "deepseek-ai-DeepSeek-V4.jinja. For a Mistral model with only tekken.json, "
        "`pip install mistral-common` is enough."
    )


def has_think_block(dialect: Dialect, template: str) -> bool:
    """Whether a template knows its dialect's reasoning. A family's models that never think may share one."""
    return dialect.think is not None and dialect.think.close.strip() in template


def read_json(model: str, filename: str) -> dict[str, Any]:
    """The object in one of a model's JSON files, or an empty one if the model has no such file.

    Raises:
        ModelNotLoaded: the file holds something else.
    """
    path = _find(model, filename)
    try:
        value = json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise ModelNotLoaded(f"{path} isn't JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ModelNotLoaded(f"{path} must hold a JSON object.")
    return value


def _find(model: str, filename: str) -> str | None:
    """The path of one of a model's files, which is downloaded if need be."""
    from transformers.utils.hub import cached_file

    try:
        return cached_file(model, filename)
    except OSError:
        return None


def _load(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    settings = read_json(name, "tokenizer_config.json")
    standard, tekken = _find(name, "tokenizer.json"), _find(name, "tekken.json")
    if tekken and not standard:
        return _from_tekken(name, tekken, settings.get("chat_template"))
    needs_trust = "auto_map" in settings and not trust_remote_code
    # transformers would convert these ranks with another model's splitting pattern, and give wrong ids.
    if needs_trust and not standard and _find(name, _TIKTOKEN):
        raise ModelNotLoaded(_USE_TRUST)
    # Where mistral-common is installed, transformers would prefer its tokenizer, which takes no template.
    # And the tokenizer.json of some Mistral models has a wrong pattern, which transformers can correct.
    mistral = {"mistral_format": False, "fix_mistral_regex": True} if tekken else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **mistral)
    except Exception as error:
        if needs_trust:
            raise ModelNotLoaded(_USE_TRUST) from error
        raise
    if not hasattr(tokenizer, "backend_tokenizer"):
        return _from_tiktoken(name, tokenizer)
    # Given a config.json and nothing else, transformers makes up a tokenizer of special tokens alone.
    if len(tokenizer) == len(tokenizer.added_tokens_decoder):
        raise ModelNotLoaded(f"it has no tokenizer.json. Name a model that has one, or {_USE_CHAT}.")
    return tokenizer


def _from_tekken(name: str, path: str, template: str | None) -> Any:
    """Mistral's own format. If mistral-common is installed, it supplies a missing template."""
    try:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
    except ImportError:
        raise ModelNotLoaded(
            f"tekken.json needs a newer transformers. Run `pip install -U transformers`, or {_USE_CHAT}."
        ) from None
    # The converter looks for these beside the file, so they must be downloaded too.
    for filename in ("chat_template.jinja", "chat_template.json"):
        _find(name, filename)
    try:
        tokenizer = convert_tekken_tokenizer(path, template)
    except ImportError:
        raise ModelNotLoaded(
            "its tekken.json doesn't list the special tokens. "
            f"Run `pip install mistral-common`, or {_USE_CHAT}."
        ) from None
    tokenizer.name_or_path = name
    return tokenizer


def _from_tiktoken(name: str, tokenizer: Any) -> Any:
    """The same tokenizer on the `tokenizers` library, from one that a repository built on `tiktoken`."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = next(
        (value for value in vars(tokenizer).values() if hasattr(value, "special_tokens_set")), None
    )
    if encoding is None:
        raise ModelNotLoaded(
            f"its {type(tokenizer).__name__} is built on neither `tokenizers` nor `tiktoken`. "
            f"Name a copy of the model that has a tokenizer.json, or {_USE_CHAT}."
        )
    special = {encoding.encode_single_token(token): token for token in encoding.special_tokens_set}
    converted = TikTokenConverter(
        vocab_file=getattr(tokenizer, "vocab_file", None) or _find(name, _TIKTOKEN),
        pattern=encoding._pat_str,  # tiktoken's own guide to extending an encoding reads it this way
    ).converted()  # type: ignore[no-untyped-call]
    # Added tokens are numbered in turn, so a gap between two ids has to be filled.
    free = range(converted.get_vocab_size(), encoding.n_vocab)
    converted.add_special_tokens([special.get(id, f"<|unused_{id}|>") for id in free])
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=converted,
        name_or_path=name,
        chat_template=tokenizer.chat_template,
        model_max_length=tokenizer.model_max_length,
        **{role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )


def _first_line(error: Exception) -> str:
    """Later lines tend to be advice for programmers. But a line that ends in a colon needs its list."""
    text = str(error).strip()
    line = text.partition("\n")[0].strip()
    line = " ".join(text.split())[:400] if line.endswith(":") else line
    return (line or type(error).__name__).rstrip(".:") + "."
