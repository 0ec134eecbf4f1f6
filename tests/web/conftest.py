import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.chat import Chat

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The omnibox pop-ups are half the cost of a new browser context. The other features repeat Playwright's own list,
# because Chromium uses only the last --disable-features flag.
DISABLED_FEATURES = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,MediaRouter,OptimizationHints,PaintHolding,Translate"
FLAGS += ["--disable-gpu", f"--disable-features={DISABLED_FEATURES}"]
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop, which other tests need
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        pytest.skip("The page's tests need Chromium on PATH. On Debian: apt install chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def create_context(browser):
    """Factory for browser contexts with empty storage. An uncaught error or a CSP violation fails the test."""
    contexts, page_errors = [], []

    def create_isolated_context(**options):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda failure: page_errors.append(failure.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and page_errors.append(line.text))
        contexts.append(context)
        return context

    yield create_isolated_context
    for context in contexts:
        context.close()
    assert page_errors == []


@pytest.fixture
def open_chat(create_context):
    """Factory that opens url in a tab, in a new browser context unless context is provided."""

    def open_tab(url, context=None, **options):
        page = (context or create_context(**options)).new_page()
        page.goto(url)
        return Chat(page).wait_until_ready()

    return open_tab


@pytest.fixture
def chat(open_chat, server):
    return open_chat(server.url)
