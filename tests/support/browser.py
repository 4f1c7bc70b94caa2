"""Chromium, driven by Playwright, and pages that fail their test if they misbehave."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

# Without these, Chromium calls its maker's servers as it starts.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
TIMEOUT_MS = 60_000

REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => console.error("Violates " + event.violatedDirective));
"""


@contextmanager
def chromium():
    """Playwright holds this thread's event loop meanwhile, so don't keep it past a module's tests."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=TIMEOUT_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=QUIET)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def watched_page(browser, url, *, secret=None, **options):
    """A page at `url` in a profile of its own. `options` are those of `new_context`.

    It must raise nothing, log no error, break no policy, ask no other origin, and put `secret` in no URL.
    The browser itself logs each failed request, so those pass if they are to the API.
    """
    defaults = {"viewport": {"width": 1360, "height": 800}, "locale": "en-US", "timezone_id": "UTC"}
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **defaults | options)
    context.set_default_timeout(TIMEOUT_MS)
    context.add_init_script(REPORT_VIOLATIONS)
    page, faults, urls = context.new_page(), [], []

    def note(message):
        is_refusal = message.text.startswith("Failed to load") and "/inspect/api/" in message.location["url"]
        if message.type == "error" and not is_refusal:
            faults.append(message.text)

    page.on("console", note)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("framenavigated", lambda frame: urls.append(frame.url))
    context.on("request", lambda request: urls.append(request.url))
    try:
        page.goto(url)
        yield page
    finally:
        context.close()
    assert faults == []
    assert {urlsplit(one.removeprefix("blob:")).netloc for one in urls} == {urlsplit(url).netloc}
    assert [one for one in urls if secret and secret in one] == []
