"""The grammars that a model's engine has refused, so that an agent's next turn doesn't send them again."""

import hashlib

import msgspec
from cachetools import TTLCache

from thinkroute.router.models.engine import REFUSAL_ENTRIES, REFUSAL_SECONDS, TokenJob


class RefusedGrammars:
    """Each caller has its own, by the job's `cache_salt`."""

    def __init__(self) -> None:
        self._known: TTLCache[bytes, bool] = TTLCache(REFUSAL_ENTRIES, REFUSAL_SECONDS)

    def __contains__(self, job: TokenJob) -> bool:
        return bool(self._known) and _digest(job) in self._known

    def add(self, job: TokenJob) -> None:
        self._known[_digest(job)] = True


def _digest(job: TokenJob) -> bytes:
    return hashlib.sha256(msgspec.json.encode([job.sampling.cache_salt, job.schema, job.calls])).digest()
