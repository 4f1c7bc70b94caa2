"""Keeps the process of `thinkroute serve` small. Both steps affect a whole process, so no host gets them."""

import ctypes
import os
import sys
from contextlib import suppress


def hide_torch() -> None:
    """Keep transformers from importing PyTorch, which costs about 180 MB and which a tokenizer never needs.

    This lasts for the life of the process, so it is for a server that runs no model itself. It does
    nothing once either library has been imported.
    """
    if "transformers" not in sys.modules and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def release_freed_memory() -> None:
    """Parsing a large tokenizer.json leaves about 100 MB of freed memory, which glibc would keep."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # other C libraries have no such function
            ctypes.CDLL(None).malloc_trim(0)
