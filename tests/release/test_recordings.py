"""Recordings that each release wrote, each beside the events that it published at the time."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.support.streams import collect
from thinkroute.router import Router
from thinkroute.router.engines import Recording
from thinkroute.schemas import Event

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = [
    *(f"recording-1-{name}" for name in ("call", "cut")),
    *(f"recording-2-{name}" for name in ("chat", "loose-schema", "own-dialect", "rewrite", "strict")),
]

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("name", NAMES)]


async def replayed(path):
    async with Router() as router:
        return await collect((await Recording.read(path).open(router)).events())


def published(name):
    return msgspec.json.Decoder(Event).decode_lines((FIXTURES / f"{name}.events.jsonl").read_bytes())


async def test_it_replays_to_the_same_events(name):
    assert await replayed(FIXTURES / f"{name}.jsonl") == published(name)


async def test_what_a_later_release_may_add_is_skipped(name, tmp_path):
    header, *steps = map(json.loads, (FIXTURES / f"{name}.jsonl").read_text(encoding="utf-8").splitlines())
    header["options"] = header.get("options", {}) | {"newer": True}
    steps[-1]["usage"]["audio_tokens"] = 3
    strangers = [{"at": 0.1, "logprobs": [-0.5]}, {"event": {"type": "citation", "url": "a"}}]
    lines = [line | {"newer": {"a": 1}} for line in (header, *strangers, *steps, *strangers)]
    (path := tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert await replayed(path) == published(name)
