"""A scripted /v1/completions server that streams as vLLM and SGLang do, and llama-server's /completion.

`Upstream` runs in a thread of the test. `upstream_process` runs one in a process of its own.
"""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from aiohttp import web

from tests.support.parsing import token_texts

MODEL = "scripted"


@dataclass(frozen=True)
class Reply:
    text: str | list[str] = ""
    """A list is sent chunk by chunk as it is, without ids. A string is cut into tokens, or words."""
    finish: str | None = "stop"
    delay: float = 0.0
    """Seconds before each chunk or, if the request sets `stream_interval`, for each of its tokens."""
    ids: bool = True
    per_chunk: int = 1
    cached: int = 0
    status: int = 200
    error: str | None = None
    """The message of a refusal, or of `then="error"`."""
    then: str = "end"
    """What follows the text: "end", "stall", "die" or "error"."""
    wait: float = 0.0
    """Seconds before the response's headers."""


def frame(data):
    return b"data: " + json.dumps(data).encode() + b"\n\n"


def chunk(text, ids=None, finish=None, logprobs=None):
    choice = {"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish, "token_ids": ids}
    return frame({"id": "cmpl-1", "object": "text_completion", "model": MODEL, "choices": [choice]})


def _logprobs(ids, top):
    """As vLLM gives them, with made-up values. It lists the sampled token even if `top` is 0."""
    if top is None or not ids:
        return None
    rows = [{f"token_id:{id + rank}": -(id % 97) / 53 - rank for rank in range(max(top, 1))} for id in ids]
    return {
        "text_offset": list(range(len(ids))),
        "token_logprobs": [max(row.values()) for row in rows],
        "tokens": [f"token_id:{id}" for id in ids],
        "top_logprobs": rows,
    }


class Upstream:
    """`cards` replaces its list of models, or is a status. `routes` adds routes, each with its JSON.

    While `hung` is set, it answers no GET. A route's JSON may be a status too.
    """

    route = "/v1/completions"

    def __init__(self, tokenizer=None, *, context_length=None, api_key=None, cards=None, routes=None):
        self.cards = cards
        self.routes = routes or {}
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.api_key = api_key
        self.requests, self.headers, self.disconnects = [], [], []
        self.active = 0
        self.hung = False
        self.script(Reply("Hello."))
        self._frames = lru_cache(64)(self._frames)

    def script(self, *replies):
        """Queue replies. They are used in order, and the last one repeats."""
        self._replies, self._died = list(replies), None

    def respond(self, body):
        return self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]

    def prompt(self, request=-1):
        """The text of a request's prompt, given its body or its index."""
        body = self.requests[request] if isinstance(request, int) else request
        return self.tokenizer.decode(body["prompt"])

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()
        return self

    def __exit__(self, *exc_info):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, listener):
        app = web.Application(client_max_size=2**28)
        app.router.add_post(self.route, self._complete)
        app.router.add_post("/completion", self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/seen", self._seen)
        for path in self.routes:
            app.router.add_route("*", path, self._fixed)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05, access_log=None)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()

    def _check_key(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized(text='{"error": "Unauthorized"}', content_type="application/json")

    async def _models(self, request):
        self._check_key(request)
        while self.hung:
            await asyncio.sleep(0.01)
        if isinstance(self.cards, int):
            return web.Response(status=self.cards)
        usual = [{"id": MODEL, "max_model_len": self.context_length}]
        return web.json_response({"data": usual if self.cards is None else self.cards})

    async def _fixed(self, request):
        answer = self.routes[request.path]
        return web.Response(status=answer) if isinstance(answer, int) else web.json_response(answer)

    async def _seen(self, request):
        counts = {"requests": len(self.requests), "disconnects": len(self.disconnects), "active": self.active}
        return web.json_response(counts)

    async def _complete(self, request):
        self._check_key(request)
        body = await request.json()
        self.requests.append(body)
        self.headers.append(dict(request.headers))
        # Having died, it stays down for whoever would continue that reply, unless more is scripted.
        died = self._died
        if died and len(body["prompt"]) > len(died) and body["prompt"][: len(died)] == died:
            request.transport.close()
            return web.Response()
        is_last = len(self._replies) == 1
        reply = self.respond(body)
        if is_last and isinstance(reply, Reply) and (reply.then == "die" or reply.finish is None):
            self._died = body["prompt"]
        self.active += 1
        try:
            return await self._send(request, body, reply if isinstance(reply, Reply) else Reply(reply))
        except asyncio.CancelledError:
            self.disconnects.append(time.monotonic())
            raise
        except ConnectionError:
            self.disconnects.append(time.monotonic())
            return web.Response()
        finally:
            self.active -= 1

    async def _send(self, request, body, reply):
        await asyncio.sleep(reply.wait)
        error = {"error": {"message": reply.error or "scripted failure", "code": reply.status}}
        if reply.status != 200:
            return web.json_response(error, status=reply.status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if request.path == "/completion":
            await response.write_eof(self._llama_frames(body, reply))
            return response
        text = reply.text if isinstance(reply.text, str) else tuple(reply.text)
        ids = reply.ids and bool(body.get("return_token_ids"))
        # Text without ids stands for a server that doesn't know this field.
        interval = body.get("stream_interval", 1) if ids and self.tokenizer and isinstance(text, str) else 1
        limit, top = body.get("max_tokens") or 16, body.get("logprobs")
        frames, tokens, cut = self._frames(text, ids, reply.per_chunk, interval, limit, top)
        for number, data in enumerate(frames):
            await asyncio.sleep(reply.delay * (interval if number else 1))
            await response.write(data)
        then = "end" if cut else reply.then
        if then == "stall":
            await asyncio.Event().wait()
        if then == "die":
            request.transport.close()
            return response
        if then == "error":
            ending = frame(error)
        else:
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": reply.cached}
            ending = chunk("", finish="length" if cut else reply.finish)
            ending += frame({"choices": [], "usage": usage})
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response

    def _llama_frames(self, body, reply):
        """The whole text, in llama-server's events."""
        ids = self.tokenizer.encode(reply.text, add_special_tokens=False)
        texts = enumerate(zip(token_texts(self.tokenizer, ids), ids, strict=True), 1)
        events = [{"content": text, "tokens": [id], "tokens_predicted": n} for n, (text, id) in texts if text]
        counts = {"tokens_evaluated": len(body["prompt"]), "timings": {"cache_n": reply.cached}}
        return b"".join(map(frame, [*events, {"stop_type": "eos", **counts}]))

    def _frames(self, text, with_ids, per_chunk, interval, limit, top):
        ids = None
        if isinstance(text, tuple):
            pieces = list(text)
        elif self.tokenizer is None:
            pieces = [piece for piece in text.replace(" ", "\0 ").split("\0") if piece]
        else:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            pieces = token_texts(self.tokenizer, ids)
        count = min(len(pieces), limit)
        # Whatever the interval, vLLM sends the first token at once.
        starts = sorted({0, *range(per_chunk, count, per_chunk * interval), count})
        spans = [slice(start, end) for start, end in pairwise(starts)]
        sent = [ids[span] if ids and with_ids else None for span in spans]
        frames = [
            chunk("".join(pieces[span]), part, logprobs=_logprobs(part, top))
            for span, part in zip(spans, sent, strict=True)
        ]
        return frames, count, count < len(pieces)


@contextmanager
def upstream_process(text, *, tokenizer=None, **reply):
    """Yield the URL of an upstream that gives every request `Reply(text, **reply)`."""
    command = [sys.executable, "-m", "tests.support.upstream"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as process:
        try:
            script = {"tokenizer": tokenizer and str(tokenizer), "text": text, **reply}
            print(json.dumps(script), file=process.stdin, flush=True)
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def main():
    script = json.loads(input())
    if tokenizer := script.pop("tokenizer"):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    with Upstream(tokenizer) as upstream:
        upstream.script(Reply(**script))
        print(upstream.url, flush=True)
        sys.stdin.read()  # until the parent has gone


if __name__ == "__main__":
    main()
