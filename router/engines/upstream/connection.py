"""HTTP to one upstream: its URL, credentials and proxy. It knows nothing of what the bodies mean.

aiohttp is an extra, so it is imported only when a connection opens.
"""

import asyncio
import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec

from thinkroute.schemas import EngineBusy, EngineError, EngineLost, InvalidOptions, MissingExtra

if TYPE_CHECKING:
    from aiohttp import ClientResponse, StreamReader

T = TypeVar("T")

CONNECT_SECONDS = 10.0
QUERY_SECONDS = 3.0
# A busy server needs an idle connection again well within this time, and a quiet one can afford a new one.
IDLE_SECONDS = 1.0
# One request in so many closes its connection. A balancer of connections, such as a Kubernetes Service,
# could otherwise give no work to an upstream that has just joined.
REQUESTS_PER_CONNECTION = 16
MAX_QUERY_BYTES = 16 << 20
# A shorter value in the URL's query is a setting, such as a version, and too common a text to hide.
MIN_SECRET_LENGTH = 8


class NoAnswer(EngineLost):
    """The upstream is too slow with a simple question. It may be hung, or only overloaded."""

    def __init__(self) -> None:
        super().__init__(f"The upstream engine didn't answer in {QUERY_SECONDS:g} seconds.")


class Connection:
    """Sends requests to the routes of a base URL, such as `http://127.0.0.1:8001/v1`.

    Raises:
        MissingExtra: aiohttp isn't installed.
        InvalidOptions: the URL can't be used.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        if find_spec("aiohttp") is None:
            raise MissingExtra(
                "An upstream engine needs aiohttp. Install thinkroute with its `server` extra."
            )
        parts = _split(url)
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        host = parts.netloc.rpartition("@")[2]
        self.url = f"{parts.scheme}://{host}{path or '/v1'}"
        """The base URL without its credentials and query, so it is safe to log."""
        self._query = f"?{parts.query}" if parts.query else ""
        self._proxy = _proxy_for(parts.scheme, host)
        self._requests = count(1)
        self._headers = {"Content-Type": "application/json"}
        self._secrets = [value for _, value in parse_qsl(parts.query) if len(value) >= MIN_SECRET_LENGTH]
        api_key = (api_key or "").strip()
        if parts.username or parts.password:
            if api_key:
                raise InvalidOptions(
                    "The upstream has both credentials in its URL and an API key, but a request has only "
                    "one Authorization header. Give one of them."
                )
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            token = b64encode(f"{user}:{password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {token}"
            self._secrets += [token, password or user]
        elif api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
            self._secrets.append(api_key)

    def open(self) -> None:
        import aiohttp

        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._reusing, self._fresh = (
            aiohttp.ClientSession(
                connector=connector,
                trace_configs=[tracing],
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            for connector in (
                aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
                aiohttp.TCPConnector(limit=0, force_close=True),
            )
        )

    async def close(self) -> None:
        await self._reusing.close()
        await self._fresh.close()

    async def send(self, route: str, body: Any, headers: Mapping[str, str]) -> "ClientResponse":
        """POST the body as JSON, or GET if it is `None`. The caller must close the response.

        A route that starts with a slash stands beside `/v1`, as `/tokenize` does, and any other under it.

        Raises:
            EngineLost: no response came.
        """
        import aiohttp

        url = self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"
        data = None if body is None else msgspec.json.encode(body)
        # Not the session's own headers, which aiohttp would also send to a proxy.
        headers = {**headers, **self._headers}
        if next(self._requests) % REQUESTS_PER_CONNECTION == 0:
            headers["Connection"] = "close"
        trace = SimpleNamespace(reused=False)
        method = "GET" if data is None else "POST"
        settings: dict[str, Any] = {"data": data, "headers": headers, "proxy": self._proxy}
        settings |= {"allow_redirects": False, "trace_request_ctx": trace}
        try:
            try:
                return await self._reusing.request(method, url + self._query, **settings)
            except aiohttp.ClientConnectionError:
                # A server may close an idle connection at any time, as llama-server does after each stream.
                if not trace.reused:
                    raise
            return await self._fresh.request(method, url + self._query, **settings)
        except aiohttp.ClientError as error:
            # aiohttp's own message names the host, which is none of a client's business.
            raise EngineLost(f"The upstream engine can't be reached ({type(error).__name__}).") from error

    async def ping(self, route: str) -> None:
        """GET a route, and raise `EngineLost` unless the upstream is up. A 404 or a 429 shows that it is."""
        try:
            async with asyncio.timeout(QUERY_SECONDS), await self.send(route, None, {}) as response:
                _check_ready(response.status)
        except TimeoutError:
            raise NoAnswer from None

    async def query_if_able(self, route: str, kind: type[T], body: Any = None) -> T | None:
        """`query`, for a route that a balancer may not pass on. Any failure gives `None`."""
        with suppress(EngineError):
            return await self.query(route, kind, body)
        return None

    async def query(self, route: str, kind: type[T], body: Any = None) -> T | None:
        """A route's JSON, or `None` if the upstream has no such route or answers something else there.

        Raises:
            EngineLost: the upstream is down, slow or still loading, so it is worth asking again.
            EngineBusy: it has had too many requests.
        """
        try:
            async with asyncio.timeout(QUERY_SECONDS), await self.send(route, body, {}) as response:
                data = await read_at_most(response.content, MAX_QUERY_BYTES)
        except TimeoutError:
            raise NoAnswer from None
        _check_ready(response.status)
        if response.status == 429:
            raise EngineBusy("The upstream engine is busy (HTTP 429).")
        if response.status == 200:
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                return msgspec.json.decode(data, type=kind)
        return None

    def redact(self, text: str) -> str:
        """An upstream's words, without any credential of ours that they repeat."""
        for secret in self._secrets:
            # A short one, such as a dummy `x`, may be a part of any word.
            pattern = "{}" if len(secret) >= MIN_SECRET_LENGTH else r"(?<!\w){}(?!\w)"
            text = re.sub(pattern.format(re.escape(secret)), "[key]", text)
        return text


def _check_ready(status: int) -> None:
    if status >= 500 and status != 501:
        raise EngineLost(f"The upstream engine isn't ready (HTTP {status}).")


async def _note_reuse(session: object, trace: SimpleNamespace, params: object) -> None:
    trace.trace_request_ctx.reused = True


async def read_at_most(content: "StreamReader", limit: int) -> bytes:
    """The start of a body: all that comes before its end, a broken connection or the limit."""
    import aiohttp

    data = bytearray()
    with suppress(aiohttp.ClientError):
        while piece := await content.read(limit - len(data)):
            data += piece
    return bytes(data)


def salvage(content: "StreamReader") -> bytes:
    """The unread bytes of a body whose connection has broken."""
    # aiohttp raises the failure ahead of the bytes that came before it, unless the failure is taken back.
    content.set_exception(None)  # type: ignore[arg-type]
    return content.read_nowait()


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise InvalidOptions("The upstream must be a base URL, such as http://127.0.0.1:8001/v1.")


def _proxy_for(scheme: str, host: str) -> str | None:
    """Read the environment once. aiohttp's `trust_env` would do so on a thread for every request."""
    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    # aiohttp doesn't speak SOCKS, which is what ALL_PROXY often names for the sake of other programs.
    return proxy if proxy.startswith(("http://", "https://")) else None
