"""Outputs, sources and subscribers for the tests of streams."""

import json

import anyio

TOOLS = [{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]
CALL = ["<tool_call>", '\n{"name": "wea', 'ther", "arguments": ', '{"city": "Os', 'lo"}}\n', "</tool_call>"]
OUTPUT = [
    "<th",
    "ink>",
    "\nLet",
    " me ",
    " \n",
    "see",
    "\n",
    "</th",
    "ink>",
    "\n\nIt",
    " is ",
    "é",
    "\n",
    *CALL,
]


async def collect(events):
    return [event async for event in events]


async def ready(items):
    """A source that never suspends."""
    for item in items:
        yield item


async def paced(items):
    """A source that gives one item for each step of the event loop."""
    for item in items:
        await anyio.lowlevel.checkpoint()
        yield item


async def stalling(items):
    for item in items:
        yield item
    await anyio.sleep_forever()


async def until(condition, timeout=20):
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.002)


def assert_ordered(events):
    """Check the order that docs/reference.md promises."""
    assert [event.type for event in events].index("finished") == len(events) - 1
    start, pieces = None, []
    for event in events:
        assert getattr(event, "text", None) != ""
        if start is None:
            assert event.type not in ("tool_call_delta", "tool_call")
            start = event if event.type == "tool_call_start" else None
        elif event.type == "tool_call_delta":
            assert event.index == start.index
            pieces.append(event.text)
        else:
            assert event.type == "tool_call"
            assert (event.index, event.id, event.name) == (start.index, start.id, start.name)
            assert event.arguments == "".join(pieces)
            assert event.status != "ok" or isinstance(json.loads(event.arguments), dict)
            start, pieces = None, []
