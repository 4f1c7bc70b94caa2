import pytest

from tests.support.server import eventually, serve
from tests.support.upstream import Upstream


@pytest.fixture(scope="package")
def shared_upstream(tokenizer):
    with Upstream(tokenizer) as upstream:
        yield upstream


@pytest.fixture
def upstream(shared_upstream):
    eventually(lambda: shared_upstream.active == 0)
    shared_upstream.script("<think>Hm.</think>Hello.")
    shared_upstream.requests.clear()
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
    assert [line for line in alarms if line.get("error") != "EngineError"] == []
