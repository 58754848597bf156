"""The viewer in real Chromium. Set TOKENGYM_TEST_SCREENSHOTS to a folder to keep pictures of each test's end."""

import contextlib
import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.report.records import played
from tests.support.browser import chromium, viewing

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def batch(tmp_path_factory):
    return played(tmp_path_factory.mktemp("tokenizer"), history="template")


@pytest.fixture
def page(browser):
    """A small window. It fails its test on any script error, and on any request that leaves loopback."""
    page = browser.new_page(viewport={"width": 1000, "height": 700})
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda said: said.type == "error" and "/api/" not in said.location["url"] and faults.append(said)
    )
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def view(page):
    """`view(path)` starts a viewer and opens it in the page."""
    with contextlib.ExitStack() as stack:

        def view(path, address="", port=None):
            viewer = stack.enter_context(viewing(path, port))
            page.goto(f"{viewer.url}/#{address}")
            return viewer

        yield view


@pytest.fixture(autouse=True)
def picture(page, view, request):
    """Asks for `view`, so that it is taken before the viewer stops."""
    yield
    if folder := os.environ.get("TOKENGYM_TEST_SCREENSHOTS"):
        for scheme in "light", "dark":
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder, f"{request.node.name}-{scheme}.png"))
