"""Another server's /v1/completions, as a token source."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from importlib.util import find_spec
from time import monotonic
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

import msgspec

from thinkroute.router.engines.base import Engine, Job
from thinkroute.router.engines.completions import REASONS, Card, Cards, Chunk, complaint, request_body
from thinkroute.schemas import (
    End,
    EngineBusy,
    EngineError,
    InvalidOptions,
    InvalidRequest,
    Item,
    MissingExtra,
    PromptTooLong,
)

if TYPE_CHECKING:
    from aiohttp import ClientResponse, StreamReader

CONNECT_SECONDS = 10.0
LISTING_SECONDS = 3.0
# The first chunk repeats the prompt's ids, at up to seven bytes each.
MAX_LINE_BYTES = 32 << 20
MAX_ERROR_BYTES = 1 << 20
# SGLang keeps some of the context back for speculative decoding, and doesn't say how much.
RESERVED_TOKENS = 256

_decode_chunk = msgspec.json.Decoder(Chunk).decode


class UpstreamEngine(Engine):
    """Drives vLLM, SGLang or llama-server at a base URL such as `http://127.0.0.1:8001/v1`. Needs asyncio.

    `model` is the name that the upstream serves, if it lists several. `timeout` is the longest
    silence, in seconds, after which the upstream counts as stalled.

    Raises:
        MissingExtra: aiohttp isn't installed.
        InvalidOptions: the URL or the timeout can't be used.
    """

    grammars = True

    def __init__(
        self, url: str, *, model: str | None = None, api_key: str | None = None, timeout: float = 600.0
    ) -> None:
        if find_spec("aiohttp") is None:
            raise MissingExtra(
                "An upstream engine needs aiohttp. Install thinkroute with its `server` extra."
            )
        if timeout <= 0:
            raise InvalidOptions(f"The upstream timeout must be above 0 seconds, not {timeout}.")
        self._url = _base_url(url)
        self._model = model
        self._api_key = (api_key or "").strip()
        self._timeout = timeout
        self._cards: list[Card] | None = None

    async def __aenter__(self) -> Self:
        import aiohttp

        self._session = aiohttp.ClientSession(
            # llama-server drops a connection after a stream without saying so, so none is reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            await self._list_models()
        except BaseException:
            await self._session.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        response = await self._start(job)
        watchdog = _Watchdog(response.content, self._timeout)
        try:
            async with aclosing(self._items(response.content, watchdog)) as items:
                yield items
        finally:
            watchdog.cancel()
            # Closing the connection is how all three servers are told to stop.
            response.close()

    async def _list_models(self) -> None:
        """Learn the served name and the context length. One that isn't up yet is asked again later."""
        import aiohttp

        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(LISTING_SECONDS),
                self._session.get(f"{self._url}/models", allow_redirects=False) as response,
            ):
                if response.status < 500:
                    body, self._cards = await response.read(), []
                    with suppress(ValueError):
                        self._cards = msgspec.json.decode(body, type=Cards).data
                    self.context_length = self._card("").context_length

    def _card(self, name: str) -> Card:
        cards = self._cards or [Card(name)]
        card = next((card for card in cards if card.id == (self._model or name)), cards[0])
        return msgspec.structs.replace(card, id=self._model or card.id)

    async def _start(self, job: Job) -> "ClientResponse":
        if self._cards is None:
            await self._list_models()
        try:
            return await self._post(job)
        except PromptTooLong as error:
            room = error.maximum + 1 - len(job.ids)
            if room < 1:
                raise
        # The prompt fits, and only the limit on the output was too high.
        limit = room if room < job.max_tokens else max(1, room - RESERVED_TOKENS)
        return await self._post(msgspec.structs.replace(job, max_tokens=min(limit, job.max_tokens)))

    async def _post(self, job: Job) -> "ClientResponse":
        import aiohttp

        try:
            async with asyncio.timeout(self._timeout):
                response = await self._session.post(
                    f"{self._url}/completions",
                    data=msgspec.json.encode(request_body(job, self._card(job.model))),
                    headers={"Content-Type": "application/json"},
                    allow_redirects=False,
                )
                if response.status == 200:
                    return response
                async with response:
                    try:
                        body = await response.content.readexactly(MAX_ERROR_BYTES)
                    except asyncio.IncompleteReadError as shorter:
                        body = shorter.partial
        except aiohttp.ClientError as error:
            self._cards = None  # it may come back with another model
            # aiohttp's own message names the host, which is none of a client's business.
            raise EngineError(f"The upstream engine can't be reached ({type(error).__name__}).") from error
        except TimeoutError:
            raise _stalled(self._timeout) from None
        raise self._refusal(response.status, body, job)

    def _refusal(self, status: int, body: bytes, job: Job) -> Exception:
        if status in (401, 403):
            return EngineError(f"The upstream engine refused this server's API key (HTTP {status}).")
        if status == 404:
            self._cards = None
        if status == 400 and (context := complaint(body)[1]):
            self.context_length = context
            return PromptTooLong(len(job.ids), context - 1)
        message = f"The upstream engine refused the request (HTTP {status}){self._cause(body)}"
        if status in (400, 413, 422):
            return InvalidRequest(message)
        return EngineBusy(message) if status in (429, 503) else EngineError(message)

    def _cause(self, body: bytes) -> str:
        message = complaint(body)[0]
        if self._api_key:
            message = message.replace(self._api_key, "[key]")
        return f": {message[:300]}" if message else "."

    async def _items(self, content: "StreamReader", watchdog: "_Watchdog") -> AsyncGenerator[Item, None]:
        # This loop runs once for every token of every stream, so it is flat and sets no timer.
        reason = usage = failure = None
        by_ids = done = False
        rest = b""
        while not done:
            try:
                data = await content.readany()
            except Exception as error:
                # aiohttp raises before it hands over what it has received, and that text must not be lost.
                data, failure, done = content._read_nowait(-1), error, True
            if not data:
                data, done = b"\n", True
            watchdog.heard = monotonic()
            lines = (rest + data).split(b"\n")
            if (rest := lines.pop()) and len(rest) > MAX_LINE_BYTES:
                raise EngineError(
                    "The upstream engine sent a line that is too long to be a completion chunk."
                )
            ids: list[int] = []  # of every chunk in this read, so that a server that lags works in batches
            problem = None
            for line in lines:
                if not line or not line.startswith(b"data:"):
                    continue
                try:
                    chunk = _decode_chunk(line[5:])
                except (ValueError, RecursionError):
                    if not (done or line[5:].strip() == b"[DONE]"):
                        problem = "The upstream engine sent something that isn't a completion chunk."
                    done = True
                    break
                if chunk.choices:
                    choice = chunk.choices[0]
                    if choice.token_ids:
                        by_ids = True
                        ids += choice.token_ids
                    # Text can lag behind ids, and would then say the same thing twice.
                    elif choice.text and not by_ids:
                        yield choice.text
                    reason = choice.finish_reason or reason
                if chunk.usage is not None:
                    usage = chunk.usage.as_usage()
                if chunk.error is not None:
                    problem = f"The upstream engine failed{self._cause(line[5:])}"
                    break
            if ids:
                yield ids
            if problem:
                raise EngineError(problem)
        if reason in REASONS:
            yield End(REASONS[reason], usage)
        elif reason:
            raise EngineError(f"The upstream engine ended the reply with the reason {reason[:40]!r}.")
        elif isinstance(failure, EngineError):
            raise failure
        else:
            raise EngineError("The upstream engine's stream ended before the reply did.") from failure


class _Watchdog:
    """Fails a response that has gone silent. Unlike aiohttp's read timeout, it costs nothing per chunk."""

    def __init__(self, content: "StreamReader", timeout: float) -> None:
        self.heard = monotonic()
        self._content = content
        self._timeout = timeout
        self._check()

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        left = self.heard + self._timeout - monotonic()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._content.set_exception(_stalled(self._timeout))


def _stalled(timeout: float) -> EngineError:
    return EngineError(f"The upstream engine stalled: it sent nothing for {timeout:g} seconds.")


def _base_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/completions")
            return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
    raise InvalidOptions("The upstream must be a base URL, such as http://127.0.0.1:8001/v1.")
