import pytest

from tests.router.adapters.support import ADAPTERS, Clients


@pytest.fixture(scope="session")
def shared_clients():
    return Clients()


@pytest.fixture
def clients(shared_clients):
    shared_clients.keep_alive = False
    return shared_clients


@pytest.fixture(params=ADAPTERS)
def api(request):
    return request.param


@pytest.fixture
def adapter(api):
    return ADAPTERS[api]
