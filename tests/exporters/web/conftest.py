import re

import pytest

from rollwatch.exporters.web.page import saved_report
from tests.support.browsers import Chromium, Firefox
from tests.support.processes import PATIENCE_SECONDS

# The page still polls by itself, only sooner.
_HURRY = "{ const wait = setTimeout; window.setTimeout = (call, ms) => wait(call, ms / 5); }"
_DESKTOP = {"width": 1280, "height": 720}


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("firefox_too"):
        metafunc.parametrize("browser", ["chromium", "firefox"], indirect=True)


# Not for the whole session: while Playwright runs, so does an event loop, and `asyncio.run` fails in other tests.
@pytest.fixture(scope="package")
def playwright():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with api.sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def chromium(playwright):
    with Chromium().launched(playwright) as browser:
        yield browser


@pytest.fixture(scope="package")
def firefox(playwright, tmp_path_factory):
    with Firefox(tmp_path_factory.mktemp("firefox")).launched(playwright) as browser:
        yield browser


@pytest.fixture
def browser(request):
    return request.getfixturevalue(getattr(request, "param", "chromium"))


@pytest.fixture
def visit(browser):
    """Opens a URL. A script error, a breach of the page's policy or a request to anywhere else fails the test."""
    opened, faults = [], []

    def new_page(options):
        page = browser.new_context(viewport=_DESKTOP, timezone_id="UTC", **options).new_page()
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.add_init_script(_HURRY)
        return page

    def open_url(url, viewport=_DESKTOP, **options):
        page = browser.spare_pages.pop() if browser.spare_pages and not options else new_page(options)
        home = re.split("[?#]", url)[0]
        listeners = {
            "pageerror": lambda error: faults.append(error.stack or error.message),
            "console": lambda message: (
                re.search("Content.Security.Policy", message.text) and faults.append(message.text)
            ),
            "request": lambda request: request.url.startswith((home, "data:")) or faults.append(request.url),
        }
        opened.append((page, listeners, options))
        for event, listener in listeners.items():
            page.on(event, listener)
        page.set_viewport_size(viewport)
        page.bring_to_front()
        page.goto(url)
        return page

    yield open_url
    for page, listeners, options in opened:
        if options:
            page.context.close()
        else:
            browser.spare_pages.append(_wiped(page, listeners))
    assert faults == []


def _wiped(page, listeners):
    """The page as if it were new, since a window costs more than most tests do."""
    page.evaluate("sessionStorage.clear()")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    page.unroute_all(behavior="ignoreErrors")
    page.goto("about:blank")
    page.mouse.move(0, 0)
    page.emulate_media(color_scheme="light")
    return page


@pytest.fixture
def show(visit, tmp_path):
    """Opens the saved report of some runs."""

    def open_report(*runs, at="", **options):
        path = tmp_path / "report.html"
        path.write_text(saved_report(runs, made_at=1_790_000_000), encoding="utf-8")
        return visit(path.as_uri() + at, **options)

    return open_report
