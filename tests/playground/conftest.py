import re
import shutil
import socket
from contextlib import ExitStack
from itertools import count
from unittest.mock import patch

import pytest
from playwright.sync_api import expect, sync_playwright
from support.browsing import DESK
from support.serving import serving

from rabbet._server import playground
from rabbet._server.serve import listen

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Runs once the last test's page has gone, which saves its state as it does.
FORGET = """if (performance.getEntriesByType("navigation")[0]?.type === "navigate") {
    sessionStorage.clear();
    localStorage.clear();
    indexedDB.deleteDatabase("rabbet-playground");
}"""
VISITS = count()  # a visit to the same URL would be a reload


@pytest.fixture(scope="package")  # no longer, since its event loop is in the way of other tests' loops
def tab():
    """One for all tests, since a new tab that fetches the page's files costs more than most of them do."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=20_000)
    with (
        patch.dict(playground._HEADERS, {"Cache-Control": "max-age=3600"}),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser,
    ):
        yield browser.new_context(viewport=DESK, reduced_motion="reduce").new_page()


@pytest.fixture(scope="package")
def port():
    """Stays bound without listening, so that nothing else is given it between two servers."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Server:
    """Serves one model at a time, always at the same address."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._port, self._running = port, ExitStack()

    def start(self, model, **settings):
        self.stop()
        with patch("support.serving.listen", lambda host, _: listen(host, self._port)):
            self._running.enter_context(serving(self._running.enter_context(model), **settings))

    def stop(self):
        self._running.close()


@pytest.fixture
def server(port):
    yield (server := Server(port))
    server.stop()


@pytest.fixture
def visit(tab, server):
    """Opens the playground. Any request to another origin, and any error in the console, fails the test."""
    context, faults, undoing = tab.context, [], ExitStack()
    listeners = {
        "request": lambda sent: sent.url.startswith((f"{server.url}/", "data:")) or faults.append(sent.url),
        "console": lambda entry: entry.type != "error" or is_refusal(entry) or faults.append(entry.text),
        "weberror": lambda event: faults.append(event.error),
    }

    def visit(model=None, viewport=DESK, script="", **settings):
        """Without a model, it opens another tab. `script` runs before the page's own."""
        if model:
            server.start(model, **settings)
            page, script = tab, FORGET + script
        else:
            page = undoing.enter_context(context.new_page())
        if viewport != page.viewport_size:
            page.set_viewport_size(viewport)
        undoing.enter_context(page.add_init_script(script or ";"))
        page.goto(f"{server.url}/?{next(VISITS)}")
        expect(page.locator("#model")).to_have_text(re.compile("."))
        return page

    with undoing:
        for event, listener in listeners.items():
            context.on(event, listener)
            undoing.callback(context.remove_listener, event, listener)
        undoing.callback(tab.unroute_all)
        yield visit
    assert not faults


def is_refusal(entry):
    """The browser itself logs each failed call of the API."""
    return entry.text.startswith("Failed to load resource") and "/v1/" in entry.location["url"]
