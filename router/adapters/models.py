"""The bodies of `/v1/models`. One body has the fields of both the OpenAI and the Anthropic SDK."""

from collections.abc import Sequence
from datetime import UTC, datetime

from thinkroute.router.adapters.sse import dumps
from thinkroute.schemas.wire.common import ModelEntry, Page


def models_body(names: Sequence[str], created: int) -> bytes:
    """The list of models. `created` is in Unix seconds."""
    first, last = (names[0], names[-1]) if names else (None, None)
    return dumps(Page(data=[_entry(name, created) for name in names], first_id=first, last_id=last))


def model_body(name: str, created: int) -> bytes:
    """One model."""
    return dumps(_entry(name, created))


def _entry(name: str, created: int) -> ModelEntry:
    created_at = datetime.fromtimestamp(created, UTC).isoformat()
    return ModelEntry(id=name, created=created, display_name=name, created_at=created_at)
