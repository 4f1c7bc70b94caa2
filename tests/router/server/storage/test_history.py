"""Seeded histories on a real Redis, as deploy/ runs it: through every fault, the truth or a 503."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.router.server.storage.history import ENDINGS, Clients, reply_to
from tests.support.redis import deployed_options, follow, link_to, redis_server, replica_app
from tests.support.server import eventually, in_process, serve
from tests.support.upstream import Upstream

FAULTS = ("kill", "cut", "slow", "pause", "fill", "restart", "fail_over")


class Fleet:
    """Two replicas, each with its own link to Redis. `launch(link)` runs one that has a `kill`."""

    def __init__(self, stack, launch, lease, chance):
        self._stack, self._launch, self._lease, self._chance = stack, launch, lease, chance
        self.redis = stack.enter_context(redis_server(*deployed_options()))
        self.replicas = [self._start(), self._start()]

    def kill(self):
        victim = self.replicas[index := self._chance.randrange(2)]
        successor = self._start()
        self.replicas[index], victim.killed = successor, True
        victim.kill()

    def cut(self):
        link = self._chance.choice(self.replicas).link
        link.cut = True
        self._last(1.4)
        link.cut = False

    def slow(self):
        link = self._chance.choice(self.replicas).link
        link.delay = 0.06 * self._lease
        self._last(1)
        link.delay = 0

    def pause(self):
        with self.redis.frozen():
            self._last(1.2)

    def fill(self):
        with self.redis.full():
            self._last(1.2)
        with self.redis.client() as client:
            client.config_set("maxmemory-policy", "volatile-lru")

    def restart(self):
        self.redis.stop()
        self._last(1.2)
        self.redis.start()

    def fail_over(self):
        """As Redis's own FAILOVER does it, which loses no write. Connections to the old primary stay open."""
        old, new = self.redis, self._stack.enter_context(redis_server(*deployed_options()))
        follow(new, old)
        with old.client() as client:
            client.execute_command("FAILOVER", "TO", "127.0.0.1", new.port)
            eventually(lambda: client.info("replication")["master_failover_state"] == "no-failover")
        self.redis = new
        for replica in self.replicas:
            replica.link.primary = new

    def _last(self, leases):
        time.sleep(self._chance.uniform(0.1, leases) * self._lease)

    def _start(self):
        link = self._stack.enter_context(link_to(self.redis))
        replica = self._stack.enter_context(self._launch(link))
        replica.link, replica.killed = link, False
        return replica


def check_history(launch, lease, seed, rounds):
    chance, stopped = random.Random(seed), threading.Event()
    with ExitStack() as stack:
        fleet = Fleet(stack, launch, lease, chance)
        clients = Clients(fleet.replicas)
        with ThreadPoolExecutor(6) as pool:
            runs = [pool.submit(clients.run, f"{seed} {number}", stopped) for number in range(6)]
            try:
                for fault in [fault for _ in range(rounds) for fault in chance.sample(FAULTS, len(FAULTS))]:
                    time.sleep(0.4 * lease)
                    getattr(fleet, fault)()
            finally:
                stopped.set()
        for run in runs:
            run.result()

        # With the faults over, every response comes to a final answer.
        for known in clients.known:

            def is_settled(known=known):
                status = clients.read(chance.choice(fleet.replicas), known)
                return status == 404 or (status == 200 and (known.ending or [None])[0] in ENDINGS)

            eventually(is_settled, 60)
    print(dict(clients.answers))
    for step in ("create", "extend", "read", "resume", "delete"):
        assert clients.answers[step, 200], step
    assert any(status == 503 for _, status in clients.answers)


@pytest.fixture
def scripted(tokenizer):
    with Upstream(tokenizer) as upstream:
        upstream.respond = lambda body: reply_to(upstream.prompt(body))
        yield upstream


def test_a_short_history(tokenizer, scripted, monkeypatch):
    # A busy machine must not make a replica look dead, however short the lease.
    monkeypatch.setattr("thinkroute.router.server.storage.responses._GRACE_LEASES", 5)
    monkeypatch.setattr("thinkroute.router.server.streams.LAST_WRITE_SECONDS", 0)
    monkeypatch.setattr("thinkroute.router.stores.redis._META_LEASES", 20)

    @contextmanager
    def launch(link):
        """To Redis, a replica that is cut off for good is a dead one."""
        with in_process(replica_app(tokenizer, scripted, link, lease=0.8)) as replica:

            def kill():
                link.cut = True
                replica.run(replica.app.drain(0))

            replica.kill = kill
            yield replica

    check_history(launch, 0.8, seed=1, rounds=1)


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_long_history_of_real_processes(scripted):
    @contextmanager
    def launch(link):
        with serve("--upstream", scripted.url, "--redis", link.url) as replica:
            replica.kill = replica.process.kill
            yield replica

    check_history(launch, 6, seed=2, rounds=2)
