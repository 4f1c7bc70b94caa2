"""Short ways to write requests, and to run them."""

import anyio

from thinkroute.router import Router
from thinkroute.schemas import Message, PastCall, Request, Sampling, Tool

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool(name="get_weather", description="Today's weather.", parameters=CITY)
CLOCK = Tool(name="get_time", description="The time now.", parameters=CITY)
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def system(text):
    return Message(role="system", content=text)


def user(text):
    return Message(role="user", content=text)


def assistant(text="", *calls, reasoning=None):
    """Each call is (id, arguments)."""
    past = tuple(PastCall(id=id, name="get_weather", arguments=arguments) for id, arguments in calls)
    return Message(role="assistant", content=text, reasoning=reasoning, tool_calls=past)


def result(id, text):
    return Message(role="tool", content=text, tool_call_id=id)


def request(*messages, max_tokens=None, **fields):
    fields.setdefault("sampling", Sampling(max_tokens=max_tokens))
    return Request(model="any", messages=messages or (user("Hello"),), **fields)


async def ask(model, request, **settings):
    """The turn, and its `Finished`."""
    async with Router() as router:
        stream = await model.open(router, model.prepare(request), **settings)
        return await stream.result(), await stream.wait()


async def until(condition, seconds=10):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.005)
