import re

import pytest

from rollwatch.exporters.web.page import saved_report
from tests.support.processes import PATIENCE_SECONDS, program

_QUIET_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
# The page still polls by itself, only sooner.
_HURRY = "{ const wait = setTimeout; window.setTimeout = (call, ms) => wait(call, ms / 5); }"


# Not for the whole session: while Playwright runs, so does an event loop, and `asyncio.run` fails in other tests.
@pytest.fixture(scope="package")
def browser():
    path = program("chromium", "chromium-browser")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a URL. A script error, a breach of the page's policy or a request to anywhere else fails the test."""
    contexts, faults = [], []

    def open_url(url, **options):
        contexts.append(
            browser.new_context(**{"viewport": {"width": 1280, "height": 720}, "timezone_id": "UTC", **options})
        )
        page, home = contexts[-1].new_page(), re.split("[?#]", url)[0]
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((home, "data:")) or faults.append(request.url))
        page.add_init_script(_HURRY)
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def show(visit, tmp_path):
    """Opens the saved report of some runs."""

    def open_report(*runs, at="", **options):
        path = tmp_path / "report.html"
        path.write_text(saved_report(runs, made_at=1_790_000_000), encoding="utf-8")
        return visit(path.as_uri() + at, **options)

    return open_report
