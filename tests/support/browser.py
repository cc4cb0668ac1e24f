"""Headless Chromium, from the PATH."""

import contextlib
import os
import shutil

import pytest


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        path = None
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs Chromium and playwright")
    # No name resolves, so neither the browser nor a page can reach anything but loopback.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


def new_page(browser, width=1440, height=900, **options):
    """Its `errors` are those of its scripts, and its `requests` all that it asked for."""
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.set_default_timeout(90_000)
    page.errors, page.requests = [], []
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("request", lambda request: page.requests.append(request.url))
    return page
