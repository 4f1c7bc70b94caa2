from contextlib import ExitStack

import pytest

from tests.support.redis import redis_server, replica_app
from tests.support.server import in_process


@pytest.fixture
def redis():
    with redis_server() as server:
        yield server


@pytest.fixture
def start(tokenizer, upstream, monkeypatch):
    """Starts a replica in this process. Its `stop` shuts it down."""
    # The test's Redis may stop first.
    monkeypatch.setattr("thinkroute.router.server.streams.LAST_WRITE_SECONDS", 0.2)
    with ExitStack() as all_replicas:

        def start(redis=None, **options):
            stack = all_replicas.enter_context(ExitStack())
            server = stack.enter_context(in_process(replica_app(tokenizer, upstream, redis, **options)))
            server.stop = stack.close
            return server

        yield start
