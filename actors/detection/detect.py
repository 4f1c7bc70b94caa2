"""Finds the dialect that a model's chat template writes.

This module gets the template out of whatever the caller has, and `evidence.py` does the rest. It
may load a tokenizer from a folder or the hub.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from thinkroute.actors.detection.evidence import Evidence, examine
from thinkroute.actors.dialects.names import dialect_names
from thinkroute.actors.templates.loading import load_tokenizer, pick_templates
from thinkroute.schemas import Dialect, UnknownDialect

_HUB_NAME = re.compile(r"[\w.-]{1,200}(/[\w.-]{1,200})?")


def detect_dialect(
    source: Any,
    *,
    dialects: Iterable[Dialect] = (),
    template: str | None = None,
    trust_remote_code: bool = False,
) -> Dialect:
    """The dialect that a chat template writes. The model's name plays no part, so fine-tunes work.

    Test turns are rendered through the template and parsed back, and a dialect that misreads one
    isn't returned. Where no known dialect passes, one is derived from the template. Its name is
    `derived`, or `plain` if the template has markers for neither reasoning nor calls.

    Args:
        source: a tokenizer, a model's name or folder, or a template's text.
        dialects: your own dialects, tried before the built-in ones.
        template: a template's text to use in place of the tokenizer's.
        trust_remote_code: whether loading a model's tokenizer may run the model's own code.

    Raises:
        UnknownDialect: no dialect fits.
        ModelNotLoaded: `source` names a model that can't be loaded.
    """
    return dialect_from(
        gather_evidence(source, dialects=dialects, template=template, trust_remote_code=trust_remote_code)
    )


def gather_evidence(
    source: Any,
    *,
    dialects: Iterable[Dialect] = (),
    template: str | None = None,
    trust_remote_code: bool = False,
) -> Evidence:
    """All that `detect_dialect` tries, with the outcome. It takes the same arguments."""
    if isinstance(source, os.PathLike) or (
        isinstance(source, str) and (_HUB_NAME.fullmatch(source) or os.path.isdir(source))
    ):
        source = load_tokenizer(source, trust_remote_code=trust_remote_code)
    own = source if isinstance(source, str) else getattr(source, "chat_template", None)
    if not (templates := pick_templates(template or own)):
        return Evidence(failure="There is no chat template to go by.")
    bos, eos = (str(getattr(source, name, None) or "") for name in ("bos_token", "eos_token"))
    tokens = source.get_added_vocab() if hasattr(source, "get_added_vocab") else ()
    # Only the template for tools shows how calls are written.
    return examine(templates.tool_use, dialects=dialects, bos=bos, eos=eos, tokens=tokens)


def dialect_from(evidence: Evidence) -> Dialect:
    """The dialect that was found.

    Raises:
        UnknownDialect: there is none. The message says why, and what to do.
    """
    if evidence.dialect:
        return evidence.dialect
    raise UnknownDialect(
        f"No dialect fits this chat template. {evidence.failure} `thinkroute detect --explain` shows "
        "what was tried. Name a dialect or a dialect's file, or 'plain' for a model without "
        f"reasoning or tool-call markers. The dialects are: {', '.join(dialect_names())}."
    )
