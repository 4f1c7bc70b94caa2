"""Dialects: how each model family frames its output. They are data, and nothing here parses.

`catalog` and `families` hold the built-in ones, `names` finds one of those, and `files` reads a user's own.
"""

import os

from thinkroute.actors.dialects.files import read_dialect
from thinkroute.actors.dialects.names import by_name
from thinkroute.schemas import Dialect


def get_dialect(dialect: str | os.PathLike[str] | Dialect) -> Dialect:
    """The dialect with this name or alias, or in this file. A `Dialect` is itself.

    A name may be in any letter case, with `-` or `_`. A string is a path if it has a slash in it,
    or ends in `.json`. A file is read at each call, so keep the result.

    Raises:
        UnknownDialect: no dialect has this name.
        InvalidDialect: the file can't be read, or doesn't hold a dialect.
    """
    if isinstance(dialect, Dialect):
        return dialect
    text = str(dialect)
    if isinstance(dialect, os.PathLike) or "/" in text or os.sep in text or text.lower().endswith(".json"):
        return read_dialect(dialect)
    return by_name(text)
