"""Headless Chromium, and the servers that its pages show."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

from support.mixtures import write_mixture
from support.server import serving
from support.tools import find_tool

from .common import EXPERTS, HTML_NAME, KEY, WEIGHTS, WIDE_WEIGHTS

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=15_000)


@pytest.fixture(scope="package")
def keyed(tmp_path_factory):
    """A server that needs the API key."""
    folder = tmp_path_factory.mktemp("modules")
    files = {folder / f"{HTML_NAME}.safetensors": WEIGHTS, folder / "wide.safetensors": WIDE_WEIGHTS}
    for path, weights in files.items():
        save_file(weights, path, {"activation": "relu"})
    model = write_mixture(tmp_path_factory.mktemp("mixture"), EXPERTS, top_k=2)
    with serving(*files, model, "--only=*w*", "--only=*.experts.[145]", key=KEY) as server:
        yield server


@pytest.fixture(scope="package")
def browser():
    path = find_tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    """It fails the test on a script error, a dialog, a breach of its policy, or a request to another host."""
    faults = []

    def on_console(message):
        if message.type == "error" and not re.search(
            r"status of (401|422|503)|net::ERR_CONNECTION|deep link", message.text
        ):
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            faults.append(request.url)

    with browser.new_context(permissions=["clipboard-read"]) as context:
        page = context.new_page()
        page.on("console", on_console)
        page.on("request", on_request)
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page
    assert faults == []


@pytest.fixture
def explorer(page, demo):
    page.goto(demo.url)
    expect(page.locator("#response")).to_be_visible()
    expect(page.locator("#readings tr")).to_have_count(3)
    return page


@pytest.fixture
def unlocked(page, keyed):
    page.goto(keyed.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#response")).to_be_visible()
    return page
