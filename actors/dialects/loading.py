"""Loads a model's tokenizer and chat template from a folder or the hub."""

import os
from typing import Any

from thinkroute.schemas import ModelNotLoaded


def load_tokenizer(model: str | os.PathLike[str]) -> Any:
    """A model's tokenizer, from a folder or the Hugging Face hub. It runs none of the model's own code.

    Raises:
        ModelNotLoaded
    """
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(os.fspath(model), trust_remote_code=False)
    except Exception as error:  # transformers and the hub's client raise many unrelated kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelNotLoaded(f"Can't load the tokenizer of {os.fspath(model)!r}: {cause}") from error
