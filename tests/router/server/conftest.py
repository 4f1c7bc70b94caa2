from contextlib import ExitStack

import pytest

from tests.support.server import eventually, in_process, serve
from tests.support.upstream import Upstream
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.server import create_app


# These end with the package: their health checks would disturb later tests that count memory or sockets.
@pytest.fixture(scope="package")
def shared_upstream(tokenizer):
    with Upstream(tokenizer) as upstream:
        yield upstream


@pytest.fixture
def upstream(shared_upstream):
    eventually(lambda: shared_upstream.active == 0)
    shared_upstream.script("<think>Hm.</think>Hello.")
    shared_upstream.requests.clear()
    shared_upstream.headers.clear()
    shared_upstream.disconnects.clear()
    return shared_upstream


@pytest.fixture(scope="package")
def shared_server(shared_upstream):
    with serve("--upstream", shared_upstream.url, "--keep-alive", 0.3) as server:
        yield server


@pytest.fixture
def server(shared_server, upstream):
    """One process with the default limits, shared because it takes seconds to start."""
    seen = len(shared_server.lines())
    yield shared_server
    alarms = [line for line in shared_server.lines()[seen:] if line["level"] != "info"]
    assert [line for line in alarms if not line.get("error", "").startswith("Engine")] == []


@pytest.fixture(scope="package")
def model(tokenizer, shared_upstream):
    """For one app at a time."""
    return Model(tokenizer, UpstreamEngine(shared_upstream.url), name="smol", dialect="qwen3")


@pytest.fixture
def start_app(model, upstream):
    """A function that takes `create_app`'s options, and serves that app until the test ends."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(in_process(create_app(model, **options)))
