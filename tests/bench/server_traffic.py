"""What the server benchmark sends, what the model answers, and the check of every reply.

The text is real: prose from Python's manual, and source files from its standard library.
"""

import asyncio
import json
import math
import sysconfig
import time
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


def _tool(name, description, *keys):
    properties = {key: {"type": "string", "description": f"The {key}."} for key in keys}
    schema = {"type": "object", "properties": properties, "required": list(keys)}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = [
    _tool("read_file", "Read a part of a file in the project.", "path"),
    _tool("write_file", "Replace a file in the project.", "path", "content"),
    _tool("run", "Run a shell command, and return what it prints.", "command"),
]


class Turn(NamedTuple):
    """A reply with reasoning, an answer and one call."""

    reasoning: str
    answer: str
    name: str
    arguments: dict

    @property
    def output(self):
        call = json.dumps({"name": self.name, "arguments": self.arguments})
        return f"<think>\n{self.reasoning}\n</think>\n\n{self.answer}\n<tool_call>\n{call}\n</tool_call>"


def prose(topic, words):
    return " ".join(topics[topic].split("\n\n", 1)[1].split()[:words])


LONG_TURN = Turn(prose("naming", 190), prose("objects", 110), "run", {"command": "python -m pytest -q tests"})
SHORT_TURN = Turn("The rest is in the next part.", "I'll read on.", "read_file", {"path": "src/main.py"})


def source_pieces(characters):
    """The standard library's modules, in pieces of whole lines. No piece repeats."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        piece = ""
        for line in path.read_text(encoding="utf-8").splitlines(keepends=True):
            piece += line
            if len(piece) >= characters:
                yield path.name, piece
                piece = ""


def agent_step(number, name, text):
    """One turn of an agent's history: its call, and the result."""
    function = {"name": "read_file", "arguments": json.dumps({"path": name})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": f"I'll read more of {name}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": text},
    ]


def request(api, messages, *, stream=True, **more):
    """A request's body. Only for chat may `messages` hold more than the user's."""
    body = {"model": "m", "stream": stream, **more}
    if api == "messages":
        tools = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in TOOLS
        ]
        body |= {"messages": messages, "tools": tools, "max_tokens": 2048}
    elif api == "responses":
        body |= {"input": messages, "tools": [{"type": "function", **tool} for tool in TOOLS]}
    else:
        body |= {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in TOOLS]}
        body |= {"max_tokens": 2048} | ({"stream_options": {"include_usage": True}} if stream else {})
    return json.dumps(body).encode()


def heavy_requests():
    """By name, the path and body of a very long honest prompt, and of hostile ones that are refused."""
    pieces = (text for _, text in islice(source_pieces(1300), 1499))
    honest = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(pieces)]
    question = [{"role": "user", "content": "Go on."}]
    nested = agent_step(0, "a.py", "Done.")
    nested[0]["tool_calls"][0]["function"]["arguments"] = '{"a": [' + "[]," * 5_000_000 + "0]}"
    marked = [{"type": "function", "function": {"name": "f", "description": "<think>" * 4_000_000}}]
    endless = [{"role": "user", "content": "".join(turn["content"] for turn in honest) * 14 + "🙂"}]
    words = prose("import", 20)
    many = [{"role": ("user", "assistant")[n % 2], "content": f"{n}. {words}"} for n in range(49_001)]
    bodies = {
        "2 MB of source code, counted": ("/v1/messages/count_tokens", {"messages": honest}),
        "15 MB of [], in an earlier call": (PATHS["chat"], {"messages": question + nested}),
        "28 MB of <think> in a tool's description": (PATHS["chat"], {"messages": question, "tools": marked}),
        "30 MB of source code, with an emoji": (PATHS["chat"], {"messages": endless}),
        "49,000 short messages": (PATHS["messages"], {"messages": many, "max_tokens": 1}),
    }
    return {
        name: (path, json.dumps({"model": "m", **body}).encode()) for name, (path, body) in bodies.items()
    }


class Received(NamedTuple):
    """A reply: what each read gave, and when."""

    api: str
    sent: float
    times: list[float]
    chunks: list[bytes]

    def frames(self, reads=None):
        """The whole frames of all reads, or of the first so many. A whole reply is one frame."""
        if self.chunks[0].startswith(b"{"):
            return [json.loads(b"".join(self.chunks))]
        lines = b"".join(self.chunks[:reads]).split(b"\n")[:-1]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    def first_token(self):
        """Seconds from sending the request to the first text."""
        for reads, arrived in enumerate(self.times, 1):
            if any((_parts(self.api, frame).get(0) or "").strip() for frame in self.frames(reads)):
                return arrived - self.sent
        return math.inf

    def prompt_tokens(self):
        return next(frame["usage"]["prompt_tokens"] for frame in self.frames()[::-1] if frame.get("usage"))

    def logprobs(self):
        """How many entries a chat reply has."""
        choices = [choice for frame in self.frames() for choice in frame.get("choices", ())]
        return sum(len(choice["logprobs"]["content"]) for choice in choices if choice.get("logprobs"))

    def is_right(self, turn):
        """Whitespace around a part is left out, since the servers differ on it by design."""
        parts = [_parts(self.api, frame) for frame in self.frames()]
        reasoning, answer, name, arguments = ("".join(part.get(n) or "" for part in parts) for n in range(4))
        try:
            return Turn(reasoning.strip(), answer.strip(), name, json.loads(arguments)) == turn
        except ValueError:
            return False


def check(replies, turn):
    if wrong := [reply for reply in replies if not reply.is_right(turn)]:
        raise SystemExit(f"{len(wrong)} wrong replies, such as:\n{b''.join(wrong[0].chunks).decode()}")
    return replies


def _parts(api, frame):
    """What a frame adds to the fields of a `Turn`, by their position."""
    if api == "chat":
        choice = (frame.get("choices") or [{}])[0]
        delta = choice.get("delta") or choice.get("message") or {}
        call = (delta.get("tool_calls") or [{}])[0].get("function") or {}
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        return {0: reasoning, 1: delta.get("content"), 2: call.get("name"), 3: call.get("arguments")}
    if api == "messages":
        delta, name = frame.get("delta", {}), frame.get("content_block", {}).get("name")
        return {0: delta.get("thinking"), 1: delta.get("text"), 2: name, 3: delta.get("partial_json")}
    if frame["type"] == "response.output_item.added":
        return {2: frame["item"].get("name")}
    kinds = {"reasoning_text.delta": 0, "output_text.delta": 1, "function_call_arguments.delta": 3}
    return {kinds.get(frame["type"].removeprefix("response.")): frame.get("delta")}


async def receive(session, url, api, body, *, after=0.0):
    await asyncio.sleep(after)
    received = Received(api, time.perf_counter(), [], [])
    async with session.post(
        url + PATHS[api], data=body, headers={"content-type": "application/json"}
    ) as reply:
        if reply.status != 200:
            raise SystemExit(f"{url} answered {reply.status}: {await reply.text()}")
        async for chunk in reply.content.iter_any():
            received.times.append(time.perf_counter())
            received.chunks.append(chunk)
    return received
