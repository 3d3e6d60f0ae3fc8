"""A headless browser for the tests of HTML pages."""

import shutil
from contextlib import contextmanager

import pytest

# This only detects a hang. WebGL runs in software, and shares its cores with other test processes.
TIMEOUT_MS = 300_000

requires_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="Chromium is not installed"
)


@contextmanager
def open_page(**page_options):
    """Launch Chromium, and yield a blank page."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"]
        )
        page = browser.new_page(**page_options)
        page.set_default_timeout(TIMEOUT_MS)
        yield page
