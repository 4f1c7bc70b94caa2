"""Values that we put in a reply for the client to send back, so that a server needs no memory of the turn.

There are two: reasoning that the client doesn't show, and the suffix that makes a repeated call id distinct.
"""

import base64
import hashlib
import re

_SEAL = "thinkroute1."
_SUFFIX = re.compile(r"_tr[0-9a-f]{12}\Z")


def seal(reasoning: str) -> str:
    """Reasoning as an opaque field. It is encoded, not encrypted."""
    return _SEAL + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unseal(field: object) -> str:
    """The reasoning in a field, or nothing if another provider wrote it."""
    if not isinstance(field, str) or not field.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(field.removeprefix(_SEAL)).decode()
    except ValueError:
        return ""


def distinct_id(call_id: str, reply_id: str, index: int) -> str:
    """Another id for a call whose model repeated one. Clients match results to calls by id."""
    return f"{call_id}_tr{hashlib.sha256(f'{reply_id}/{index}'.encode()).hexdigest()[:12]}"


def written_id(call_id: str) -> str:
    """A call's id as its model wrote it."""
    return _SUFFIX.sub("", call_id) if "_tr" in call_id else call_id
