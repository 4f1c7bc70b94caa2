"""Asks an upstream the two things that no reply shows: how it tokenizes, and whether it counts cache hits."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from thinkroute.router.check.bench import Bench
from thinkroute.router.engines.upstream.connection import MAX_QUERY_BYTES, Connection, read_at_most
from thinkroute.router.engines.upstream.discovery import Card, Listing, list_models, token_mismatch
from thinkroute.router.engines.upstream.servers import LLAMA_SERVER, OLLAMA
from thinkroute.router.models.engine import ModelProfile
from thinkroute.schemas import EngineError

_CACHED_COUNT = re.compile(rb'"cached_tokens":\s*\d')


@asynccontextmanager
async def _connected(bench: Bench, url: str) -> AsyncIterator[tuple[Connection, Listing, Card | None]]:
    """A connection to an upstream, what it serves, and which of those is our model."""
    connection = Connection(url, bench.config.upstream_api_key)
    connection.open()
    try:
        try:
            listing = await list_models(connection)
        except EngineError:
            listing = Listing()  # The first probe has said if it is down.
        yield connection, listing, listing.choose(bench.config.upstream_model, bench.model.name)
    finally:
        await connection.close()


async def compare_tokenizers(bench: Bench) -> tuple[str | None, bool]:
    """How our tokenizer differs from an upstream's, if it does, and whether each upstream could be asked."""
    profile = ModelProfile(name=bench.model.name, tokenizer=bench.model.tokenizer)
    all_answered = True
    for url in bench.config.upstream:
        async with _connected(bench, url) as (connection, _, card):
            if card is None:
                return None, False
            if mismatch := await token_mismatch(connection, card, profile):
                return mismatch, True
            # That finds no mismatch with an upstream that can't be asked, either.
            body = {"model": card.id, "prompt": "Hi", "content": "Hi"}
            answer = await connection.query_if_able("/tokenize", dict[str, Any], body)
            all_answered &= bool(answer and answer.get("tokens"))
    return None, all_answered


async def reports_cache_hits(bench: Bench) -> bool:
    """Whether the engine counts cached tokens. In a `Usage`, no count looks the same as a count of 0."""
    if not bench.config.upstream:
        return True
    async with _connected(bench, bench.config.upstream[0]) as (connection, listing, card):
        if listing.server in (LLAMA_SERVER, OLLAMA):
            return listing.server is LLAMA_SERVER
        body: dict[str, Any] = {"model": card.id if card else bench.model.engine.served_name, "max_tokens": 1}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if bench.has_tokenizer:
            route, body["prompt"] = "completions", bench.model.tokenizer.encode("Hi")
        else:
            route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hi"}]
        try:
            async with (
                asyncio.timeout(bench.settings.timeout),
                await connection.send(route, body, {}) as reply,
            ):
                return bool(_CACHED_COUNT.search(await read_at_most(reply.content, MAX_QUERY_BYTES)))
        except (TimeoutError, EngineError):
            return False
