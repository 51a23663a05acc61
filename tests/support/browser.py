"""Browser fixtures: one Chromium for a test process, and pages that are logged in to a server."""

import asyncio
import shutil
from typing import NamedTuple

import pytest

from gluon_car.library.indexing.update import update_index
from gluon_car.server.runner import RunningServer, run_server_in_background
from tests.support.serving import ApiClient, ServedDirectories, create_client

TIMEOUT_MS = 60_000
PHONE_VIEWPORT = {"width": 360, "height": 700}
_DESKTOP_VIEWPORT = {"width": 1100, "height": 700}
_CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
_DISPATCH_FILE_EVENT_SCRIPT = """([eventType, files]) => {
    const transfer = new DataTransfer();
    for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(eventType === "drop"
        ? new DragEvent(eventType, {dataTransfer: transfer, bubbles: true})
        : new ClipboardEvent(eventType, {clipboardData: transfer, bubbles: true}));
}"""


@pytest.fixture(scope="session")
def browser_and_event_loop():
    if not (executable_path := next(filter(None, map(shutil.which, _CHROMIUM_NAMES)), None)):
        pytest.skip("install Chromium to test the page")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        event_loop = asyncio.get_running_loop()
        yield playwright.chromium.launch(executable_path=executable_path), event_loop
        asyncio._set_running_loop(event_loop)


@pytest.fixture
def open_page(browser_and_event_loop):
    """A function that takes a server's token URL and returns an authenticated page of that server.

    The test fails on a script error, a dialog, a CSP violation or an external request.
    """
    (browser, event_loop), contexts, violations = browser_and_event_loop, [], []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            violations.append(message.text)

    def create_page(url, **context_options):
        origin = url.partition("?")[0].rstrip("/")

        def record_external_request(request):
            if not request.url.startswith((origin, "data:", "blob:")):
                violations.append(request.url)

        options = {"base_url": origin, "viewport": _DESKTOP_VIEWPORT} | context_options
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda event: violations.append(event.error))
        context.on("dialog", lambda dialog: violations.append(dialog))
        context.on("console", record_csp_violation)
        context.on("request", record_external_request)
        context.request.get(url)  # stores the token's cookie
        return context.new_page()

    # Playwright marks its loop as running in this thread, which would break `asyncio.run` and
    # Dask's synchronous client in other tests. The mark is set only during a browser test.
    asyncio._set_running_loop(event_loop)
    yield create_page
    for context in contexts:
        context.close()
    asyncio._set_running_loop(None)
    assert not violations


@pytest.fixture
def page(shared_server, api_client, open_page):
    """A page of `shared_server`. `page.context.new_page()` opens a second tab."""
    return open_page(shared_server.url)


class MutableServer(NamedTuple):
    """A server whose library the test can modify. It has no watcher: call `update_index`."""

    server: RunningServer
    client: ApiClient
    directories: ServedDirectories

    def update_index(self):
        update_index(*self.directories, interactive=True)
        self.server.workspace.labels.sync_with_index()


@pytest.fixture
def mutable_server(served_directories_copy):
    with (
        run_server_in_background(*served_directories_copy, port=0, watch=False) as server,
        create_client(server.url) as client,
    ):
        yield MutableServer(server, client, served_directories_copy)


def click_button(page, name):
    page.get_by_role("button", name=name).first.click()


def download_link(page, name):
    """Click the link named `name` and return the downloaded bytes."""
    with page.expect_download() as download:
        page.get_by_role("link", name=name, exact=True).click()
    return download.value.path().read_bytes()


def dispatch_file_event(page, event_type, contents_by_name):
    """Dispatch on `page` an `event_type` ("drop" or "paste") with the files `contents_by_name`."""
    files = [[name, list(content)] for name, content in contents_by_name.items()]
    page.evaluate(_DISPATCH_FILE_EVENT_SCRIPT, [event_type, files])


def poll_status(page):
    """Make `page` poll `/api/status` immediately, instead of after its polling interval."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
