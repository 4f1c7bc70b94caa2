import os
import signal

import pytest
import structlog
from hypothesis import HealthCheck, settings

from tests.support.hub import THINKING_MODEL, load_tokenizer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def fail_if_skipped(report):
    """CI installs everything that a test can need, so there a skip hides a fault."""
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped under NO_SKIPS: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """`capture_logs` leaves structlog configured, and it would then print in the tests that follow."""
    yield
    structlog.reset_defaults()


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer(THINKING_MODEL)
