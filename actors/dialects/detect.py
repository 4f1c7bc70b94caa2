"""Recognising a dialect from what a model's chat template writes."""

import os
import re
from collections.abc import Iterable
from typing import Any

from thinkroute.actors.dialects.catalog import CATALOG
from thinkroute.actors.dialects.loading import load_tokenizer
from thinkroute.actors.dialects.names import dialect_names
from thinkroute.schemas import Dialect, UnknownDialect

_HUB_NAME = re.compile(r"[\w.-]{1,200}(/[\w.-]{1,200})?")


def detect_dialect(source: Any, *, dialects: Iterable[Dialect] = ()) -> Dialect:
    """The dialect that a chat template writes. The model's name plays no part, so fine-tunes work.

    Args:
        source: a tokenizer, a model's name or folder, or a template's text.
        dialects: your own dialects, tried before the built-in ones.

    Raises:
        UnknownDialect: no dialect fits.
        ModelNotLoaded: `source` names a model that can't be loaded.
    """
    if isinstance(source, os.PathLike) or (
        isinstance(source, str) and (_HUB_NAME.fullmatch(source) or os.path.isdir(source))
    ):
        source = load_tokenizer(source)
    template = source if isinstance(source, str) else getattr(source, "chat_template", None)
    if isinstance(template, dict):  # a tokenizer may keep its tool-use template apart
        template = "\n".join(template.values())
    text = _without_comments(template or "")
    for dialect in (*dialects, *CATALOG):
        if any(all(sign in text for sign in signs) for signs in dialect.signs):
            return dialect
    cause = "No dialect fits this chat template." if template else "There is no chat template to go by."
    raise UnknownDialect(
        f"{cause} Name a dialect, or 'plain' for a model without reasoning or tool-call markers. "
        f"The dialects are: {', '.join(dialect_names())}."
    )


def _without_comments(template: str) -> str:
    """A fine-tune's comments may name the markers of the template that it began as."""
    first, *rest = template.split("{#")
    return first + "".join(piece.partition("#}")[2] if "#}" in piece else piece for piece in rest)
