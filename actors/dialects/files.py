"""A dialect as JSON: the file that `--dialect` takes, and the object that a recording holds.

This module converts between a `Dialect` and that format, and reads such a file. It knows the
built-in dialects only so that they can be stored by name.
"""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from thinkroute.actors.dialects.names import BUILT_IN, by_name
from thinkroute.schemas import Dialect, InvalidDialect

FORMAT = "thinkroute-dialect"
VERSION = 1
MAX_FILE_BYTES = 64 * 1024


def to_json(dialect: Dialect) -> dict[str, Any]:
    """The content of a dialect's file. A field that has its default is left out."""
    return {"format": FORMAT, "version": VERSION, **msgspec.json.decode(msgspec.json.encode(dialect))}


def from_json(value: object) -> Dialect:
    """The dialect that `to_json` gave this for.

    Raises:
        InvalidDialect: the message names the field at fault.
    """
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise InvalidDialect(
            f'A dialect is a JSON object with "format": "{FORMAT}". `thinkroute detect --json` writes one.'
        )
    version = value.get("version")
    if type(version) is not int or version < 1:
        raise InvalidDialect(f'A dialect needs a "version" that is a whole number, such as {VERSION}.')
    if version > VERSION:
        raise InvalidDialect(
            f"This dialect is of version {version}, and this thinkroute reads up to {VERSION}. Upgrade it."
        )
    fields = {key: field for key, field in value.items() if key not in ("format", "version")}
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=Dialect)
    except UnicodeEncodeError:
        raise InvalidDialect("A string holds half a character: a surrogate without its pair.") from None
    except msgspec.ValidationError as error:
        raise InvalidDialect(str(error)) from None


def read_dialect(path: str | os.PathLike[str]) -> Dialect:
    """The dialect in a file.

    Raises:
        InvalidDialect: the message names the file and the cause.
    """
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InvalidDialect(f"A dialect's file has at most {MAX_FILE_BYTES // 1024} KiB.")
        return from_json(json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats))
    except OSError as error:
        cause = error.strerror or str(error)
    except UnicodeDecodeError:
        cause = "This isn't UTF-8 text. Save the file as UTF-8."
    except json.JSONDecodeError as error:
        cause = f"This isn't valid JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
    except RecursionError:
        cause = "This JSON is nested too deeply."
    except ValueError as error:
        cause = str(error)
    raise InvalidDialect(f"{os.fspath(path)}: {cause}")


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in members:
        if key in found:
            raise InvalidDialect(f"The field {json.dumps(key)} comes twice.")
        found[key] = value
    return found


def to_stored(dialect: Dialect) -> str | dict[str, Any]:
    """What another process needs to get this dialect back: a built-in one's name, or else all of it."""
    return dialect.name if dialect in BUILT_IN else to_json(dialect)


def from_stored(stored: str | dict[str, Any]) -> Dialect:
    """The reverse of `to_stored`. A string is only ever a name, so stored data can't point at a file.

    Raises:
        UnknownDialect, InvalidDialect
    """
    return by_name(stored) if isinstance(stored, str) else from_json(stored)
