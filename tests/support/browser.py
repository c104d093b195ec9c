"""Launch real Chromium in offline mode."""

import contextlib
import shutil

import pytest

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def launch_chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


def open_page(browser, file, **options):
    """The page, with `.errors` listing every error, dialog and request for anything but the file."""
    page = browser.new_context(offline=True, **options).new_page()
    page.errors = []
    page.on("console", lambda message: page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("dialog", lambda dialog: (page.errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url.startswith((file.as_uri(), "data:")) or page.errors.append(sent.url))
    page.goto(file.as_uri())
    return page


def list_visible_ids(page):
    return page.locator("#capabilities > tbody:visible").evaluate_all("rows => rows.map(row => row.id.slice(2))")
