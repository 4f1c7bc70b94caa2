"""Clients that use stored responses at random on two replicas, and know what each answer may be.

The scripted model answers with the numbers of all the questions in its prompt, so a reply shows its history.
"""

import random
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import httpx

from tests.router.server.wire import RESPONSES, answer, frames
from tests.support.upstream import Reply

http = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
ENDINGS = ("completed", "cancelled", "failed")


def words(numbers):
    return ["Saw", *(f" {number}" for number in numbers), *[" on"] * 6, "."]


def reply_to(prompt):
    return Reply(words(re.findall(r"Question (\d+)", prompt)), delay=0.04)


@dataclass
class Known:
    """What the clients know of one response. `tried` and `done` hold `delete` and `cancel`."""

    id: str
    numbers: list
    owner: object
    background: bool
    ending: tuple | None = None
    tried: set = field(default_factory=set)
    done: set = field(default_factory=set)


class Clients:
    """`replicas` have a `url`, and `killed` once they are. Each step raises if an answer isn't the truth."""

    def __init__(self, replicas):
        self.replicas, self.known, self.answers = replicas, [], Counter()
        self._numbers = count()

    def run(self, seed, stopped):
        chance = random.Random(seed)
        steps = [
            self.create,
            self.extend,
            self.extend,
            self.read,
            self.read,
            self.resume,
            self.cancel,
            self.delete,
        ]
        while not stopped.wait(0.01):
            replica, step = chance.choice(self.replicas), chance.choice(steps) if self.known else self.create
            known = chance.choice(self.known[-chance.choice([3, 30]) :] or [None])
            try:
                status = step(replica, known, chance)
            except (httpx.TransportError, AssertionError):
                if not replica.killed:
                    raise
            else:
                self.answers[step.__name__, status] += 1

    def create(self, replica, _, chance):
        return self._ask(replica, None, chance)

    def extend(self, replica, known, chance):
        return self._ask(replica, known, chance)

    def read(self, replica, known, chance=None):
        return self._fetch(replica, known, "GET", "")

    def cancel(self, replica, known, chance):
        if not known.background:
            return None
        known.tried.add("cancel")
        status = self._fetch(replica, known, "POST", "/cancel")
        assert status != 200 or known.ending
        return status

    def delete(self, replica, known, chance):
        known.tried.add("delete")
        was_deleted, reply = "delete" in known.done, http.delete(f"{replica.url}{RESPONSES}/{known.id}")
        if self._is_found(known, reply, was_deleted):
            known.done.add("delete")
        return reply.status_code

    def resume(self, replica, known, chance):
        before, was_deleted = known.ending, "delete" in known.done
        reply = http.get(f"{replica.url}{RESPONSES}/{known.id}?stream=true")
        if self._is_found(known, reply, was_deleted):
            seen = list(frames(reply.text.splitlines()))
            assert "".join(words(known.numbers)).startswith(answer(seen))
            if seen[-1]["type"] == "error":
                assert "delete" in known.tried, seen[-1]
            else:
                last = seen[-1]["response"]
                assert last["status"] in ENDINGS
                assert last["status"] == "failed" or answer(seen) == text_of(last)
                self._check(known, last, before)
        return reply.status_code

    def _ask(self, replica, previous, chance):
        number, background = next(self._numbers), chance.random() < 0.5
        had_ended, was_deleted = previous and previous.ending, previous and "delete" in previous.done
        body = {"input": f"Question {number}", "background": background, "stream": not background}
        body["previous_response_id"] = previous and previous.id
        with http.stream("POST", replica.url + RESPONSES, json=body) as reply:
            if reply.status_code == 400:
                reply.read()
                if reply.json()["error"]["code"] == "previous_response_not_found":
                    assert "delete" in previous.tried or previous.owner.killed
                else:
                    assert "in progress" in reply.text and not had_ended, reply.text
            elif reply.status_code != 503:
                assert reply.status_code == 200 and not was_deleted, reply.read()
                numbers = [*(previous.numbers if previous else ()), number]
                self.known.append(known := Known(reply.headers["x-stream-id"], numbers, replica, background))
                if not background:
                    last = list(frames(reply.iter_lines()))[-1]["response"]
                    assert last["status"] in ("completed", "cancelled")
                    self._check(known, last, None)
        return reply.status_code

    def _fetch(self, replica, known, method, suffix):
        before, was_deleted = known.ending, "delete" in known.done
        reply = http.request(method, f"{replica.url}{RESPONSES}/{known.id}{suffix}")
        if self._is_found(known, reply, was_deleted):
            self._check(known, reply.json(), before)
        return reply.status_code

    def _is_found(self, known, reply, was_deleted):
        allowed = {503, *([] if was_deleted else [200]), *([404] if "delete" in known.tried else [])}
        assert reply.status_code in allowed, (known, reply.text)
        return reply.status_code == 200

    def _check(self, known, response, before):
        """`before` is the ending that some client had seen before this request was sent."""
        status, text, whole = response["status"], text_of(response), "".join(words(known.numbers))
        assert text == whole if status == "completed" else whole.startswith(text), (known, text)
        assert status != "cancelled" or known.tried or known.owner.killed, known
        assert status != "failed" or known.owner.killed, known
        # An ending is lost only if its replica is killed while it can't reach Redis.
        assert before in (None, (status, text)) or status == "failed", (known, status, text)
        if status in ENDINGS:
            known.ending = status, text


def text_of(response):
    return "".join(part["text"] for item in response["output"] for part in item["content"])
