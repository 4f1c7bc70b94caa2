"""The server's keys, and the names that stand for them in logs, metrics, labels and stored responses."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from thinkroute.schemas import InvalidOptions

MAX_NAME_LENGTH = 64


class Keys:
    """With no API key, the server is open. With no admin key, it has no admin routes.

    Raises:
        InvalidOptions: a key is empty, a name is empty or long, or one key has two names.
    """

    def __init__(self, api_keys: Mapping[str, str] | Sequence[str], admin_key: str | None) -> None:
        if not isinstance(api_keys, Mapping):
            api_keys = {name_of(key): key for key in ([api_keys] if isinstance(api_keys, str) else api_keys)}
        self._admin = None if admin_key is None else _digest(admin_key, "The admin key")
        self._names: dict[bytes, str] = {}
        for name, key in api_keys.items():
            if not 0 < len(name) <= MAX_NAME_LENGTH:
                raise InvalidOptions(f"A key's name must have 1 to {MAX_NAME_LENGTH} characters: {name!r}.")
            other = self._names.setdefault(_digest(key, f"The API key {name!r}"), name)
            if other != name:
                raise InvalidOptions(f"The API keys {other!r} and {name!r} are the same key.")

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    @property
    def required(self) -> bool:
        return bool(self._names)

    @property
    def has_admin(self) -> bool:
        return self._admin is not None

    def name(self, offered: bytes) -> str | None:
        """The name of an API key, or None if it isn't one."""
        # The time that a lookup takes can tell something of a digest, but nothing of a key.
        return self._names.get(hashlib.sha256(offered).digest())

    def is_admin(self, offered: bytes) -> bool:
        return self._admin is not None and hmac.compare_digest(hashlib.sha256(offered).digest(), self._admin)


def name_of(key: str) -> str:
    """A name for a key that was given none. It depends on the key alone, so all replicas agree on it."""
    # Names are shown in logs, so the hash is a slow one: guessing a short key from its name is costly.
    return "key-" + hashlib.pbkdf2_hmac("sha256", _bytes(key), b"thinkroute key name", 20_000, 6).hex()


def _digest(key: str, what: str) -> bytes:
    if not key.strip():
        raise InvalidOptions(f"{what} is empty. Give a key, or leave it unset for none.")
    return hashlib.sha256(_bytes(key)).digest()


def _bytes(key: str) -> bytes:
    # A key that was read from a file ends in a newline, which no header can carry.
    return key.strip().encode(errors="surrogateescape")
