"""Headless Chromium that can reach only the page under test."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]
TIMEOUT_MILLISECONDS = 60_000
# Markup, path separators, formula and template syntax, and non-Latin scripts. A page must show each as plain text.
HOSTILE_EXPRESSIONS = [
    "<img src=x onerror=alert(1)></p><b>cup",
    "../a/b \"c\" 'd' &amp;",
    "=SUM(A1) {{ 7 * 7 }}",
    "左边的狗 الكلب",
]


@contextlib.contextmanager
def open_page(url):
    """Yield a Playwright page at `url`. The test fails if it requests another URL prefix, opens a dialog or throws."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium_path:
        pytest.skip("needs chromium on the PATH")
    violations = []

    def block_request(route):
        violations.append(route.request.url)
        route.abort()

    def dismiss_dialog(dialog):
        violations.append(dialog.message)
        dialog.dismiss()

    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium_path, args=CHROMIUM_FLAGS) as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        playwright.expect.set_options(timeout=TIMEOUT_MILLISECONDS)
        page.route(lambda request_url: not request_url.startswith(url), block_request)
        page.on("dialog", dismiss_dialog)
        page.on("pageerror", lambda error: violations.append(error.message))
        page.goto(url)
        yield page
    assert not violations


def save_screenshot(page, name):
    """Save `page` as `name`.png in the directory that REFSEG_TEST_SCREENSHOTS specifies, if that variable is set."""
    if directory := os.environ.get("REFSEG_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"), full_page=True)
