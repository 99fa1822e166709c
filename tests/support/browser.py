"""Debian's Chromium, or any on the PATH, driven by playwright."""

import os
import shutil
from contextlib import contextmanager

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def chromium():
    """Without a browser this skips, or fails where CI is set."""
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    program = next(filter(None, map(shutil.which, _NAMES)), None)
    if program is None:
        stop("no Chromium is on the PATH: apt-get install chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        stop("playwright is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        yield browser
        browser.close()
