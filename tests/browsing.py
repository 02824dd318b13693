"""For the tests of the web UI: a real browser, and checks that hold on every page."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from support import DEADLINE_SECONDS, eventually

UI = ["--ui", "127.0.0.1:0"]
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
LAPTOP = {"width": 1366, "height": 768}

expect.set_options(timeout=DEADLINE_SECONDS * 1000)


# Not for the whole session: while Playwright runs, no other test could start an event loop.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@contextmanager
def visiting(browser, node, **options):
    """A page that must not throw, break its policy, open a dialog, or ask anyone but `node`."""
    faults = []
    options.setdefault("viewport", LAPTOP)

    def route(route):
        if route.request.url.startswith(node.ui + "/"):
            route.continue_()
        else:
            faults.append(f"fetched {route.request.url}")
            route.abort()

    with browser.new_context(base_url=node.ui, **options) as context:
        context.set_default_timeout(DEADLINE_SECONDS * 1000)
        context.route("**/*", route)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
        assert not re.search(r"\b(undefined|NaN|null)\b", page.inner_text("body"))
        assert page.locator("#page").locator("img, script").count() == 0
        context.unroute_all(behavior="ignoreErrors")
    assert faults == []


def stage(page, fragment):
    return page.locator(f'.stage[data-fragment="{fragment}"]')


def fact(page, name, within=".heading"):
    return page.locator(f'{within} dt:text-is("{name}") + dd')


def ended(server, query_id):
    """The query's record, once it has ended."""

    def probe():
        record = server.api(f"/api/queries/{query_id}")
        return record["ended_at_ms"] and record

    return eventually(probe, "the query to end")


def run_and_open(page, server, sql, *settings):
    """Runs a query to its end, opens its page, and returns its record."""
    server.sql(*settings, sql)
    [newest, *_] = [q for q in server.api("/api/queries")["queries"] if sql.startswith(q["sql"])]
    record = ended(server, newest["id"])
    page.goto(f"/#/queries/{record['id']}")
    expect(page.locator("h1")).to_have_text(record["id"])
    return record


def expect_on_first_screen(locator):
    assert locator.page.evaluate("scrollY") == 0
    expect(locator).to_be_in_viewport(ratio=0.99)


def is_wider_than_its_window(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
