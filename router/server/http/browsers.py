"""Keeps web pages away from a server without keys, which they could otherwise use from a visitor's browser.

Any page can send a plain POST to 127.0.0.1, and only its `Origin` gives it away. A page whose own name has
been pointed at 127.0.0.1 (DNS rebinding) can even read the reply, and only its `Host` gives that away.
"""

import re
from collections.abc import Sequence
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import Scope

from thinkroute.router.server.http.errors import HttpError
from thinkroute.schemas import InvalidOptions

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")


class BrowserGuard:
    """`origins` may call the server from a browser, and `hosts` are its names. In either, `*` allows all.

    Raises:
        InvalidOptions: one is misspelt.
    """

    def __init__(self, origins: Sequence[str], hosts: Sequence[str]) -> None:
        self.origins = [_origin(text) for text in origins]
        self._hosts = {"*" if text == "*" else _name_in(text) for text in hosts}
        if "" in self._hosts:
            raise InvalidOptions("An allowed host is * or a name like llm.example, with no scheme or path.")

    def check(self, scope: Scope, headers: Headers) -> None:
        """Raise `HttpError` for a request that a foreign page may have sent."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        address, _ = scope.get("server") or ("", None)
        # On another address, we don't know the names that lead here unless they were given.
        if host and "*" not in self._hosts and (self._hosts or is_loopback(address)):
            name = _name_in(host)
            is_local = name in (address, "0.0.0.0", "localhost") or name.endswith(".localhost")
            if not (is_local or is_loopback(name) or name in self._hosts):
                raise HttpError(
                    403, "This server has no API key, and the Host isn't one of its --allowed-host."
                )
        is_allowed = origin is None or "*" in self.origins or origin.lower() in self.origins
        if not (is_allowed or (origin or "").lower() in (f"http://{host}", f"https://{host}")):
            raise HttpError(403, "This server has no API key, and the Origin isn't one of its --cors-origin.")


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _name_in(host: str) -> str:
    """A host's name or address without its port, or nothing if it isn't a host."""
    found = _HOST.fullmatch(host.strip().lower())
    return found["address"] or found["name"] if found else ""


def _origin(text: str) -> str:
    """An origin as a browser sends it. One that is copied from the address bar ends in a slash."""
    origin = text.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise InvalidOptions(f"A CORS origin is * or like https://app.example:8443, which {text!r} isn't.")
    return origin
