"""The explorer as a whole: the server's state, the key, reloads and accessibility."""

import re
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from support.maths import EXACT

from .common import HTML_NAME, KEY, expect_reading, send, set_range, shown, tick


@contextmanager
def paused(server):
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_a_reload_keeps_the_curves_the_range_and_the_row(explorer):
    tick(explorer, "relu", "leaky_relu")
    set_range(explorer, -9, 7)
    explorer.get_by_label("α").fill("0.5")
    explorer.get_by_label("Subtract").select_option("relu")
    explorer.get_by_label("Read at x").fill("100")
    explorer.get_by_label("Filter by name").fill("swiglu")
    explorer.get_by_role("radio").check()
    send(explorer, "1 2 3 4")
    for _ in ("before", "after"):
        expect_reading(explorer, "leaky_relu", value="−3.5", value_peak="−4.5 at −9")
        expect(explorer.locator("#readings tr")).to_have_count(1)
        expect(explorer.locator("#curl")).to_have_value(re.compile(r"module=demo.swiglu.*\[1,2,3,4]", re.DOTALL))
        expect(explorer.get_by_role("radio")).to_be_checked()
        explorer.reload()


def test_a_paused_server_shows_as_waiting_then_as_failed_and_never_as_an_old_response(page, demo):
    page.clock.install()
    page.goto(demo.url)
    expect(page.locator("#response")).to_be_visible()
    with paused(demo):
        page.get_by_role("radio", name="demo.swiglu").check()
        expect(page.locator("#modules").get_by_text("Waiting for the server")).to_be_visible()
        expect(page.locator("#response")).to_be_hidden()
        page.clock.run_for(16_000)
        expect(page.locator("#modules .error")).to_have_text("the server does not respond")
        expect(page.locator("#status.failed")).to_have_text("Failed: the server does not respond")
        expect(page.locator("#response")).to_be_hidden()
    expect(page.locator("#status.ready")).to_be_visible()
    expect(page.locator("#response")).to_be_visible()
    expect(page.locator("#curl")).to_have_value(re.compile("module=demo.swiglu"))


def test_a_server_that_comes_back_with_a_key_and_other_modules_is_followed(page, demo, keyed):
    """The page's address stays, as a proxy would keep it, while what is behind it changes."""
    page.goto(demo.url)
    expect(page.locator("#response")).to_be_visible()
    page.route("**/*", lambda route: route.abort("connectionrefused"))
    expect(page.locator("#status.failed")).to_be_visible()
    page.route(
        "**/*", lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace(demo.url, keyed.url)))
    )
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#x-title strong")).to_have_text(HTML_NAME)
    expect(page.locator("#curl")).to_have_value(re.compile("GATEDFFN_API_KEY"))
    page.unroute_all(behavior="wait")


def test_the_key_is_asked_for_until_it_is_right_and_is_not_kept(page, keyed):
    page.goto(keyed.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("#activations")).to_be_hidden()
    page.keyboard.type("wrong\n")
    expect(page.locator("#unlock-error")).to_contain_text("not this server's key")
    page.keyboard.type(f"{KEY} \n")
    expect(page.locator("#readings tr")).to_have_count(3)
    expect(page.locator("#unlock")).to_be_hidden()
    assert KEY not in page.url + page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")


def test_the_page_waits_for_a_server_that_is_loading(page, demo):
    loading = {"code": "unavailable", "detail": "the server is loading"}
    page.route("**/health", lambda route: route.fulfill(status=503, json=loading))
    page.goto(demo.url)
    expect(page.get_by_role("status")).to_have_text("Waiting: the server is loading")
    page.unroute("**/health")
    expect(page.locator("#response")).to_be_visible()


def test_a_phone_needs_no_sideways_scrolling(unlocked):
    unlocked.set_viewport_size({"width": 360, "height": 740})
    unlocked.get_by_role("button", name="The two GELUs").click()
    expect(unlocked.locator("#readings tr")).to_have_count(1)
    assert unlocked.evaluate("document.documentElement.scrollWidth") == 360
    plot, curve = (unlocked.locator(part).bounding_box() for part in ("#values", "#values polyline"))
    assert 200 < curve["width"] < plot["width"]


def test_the_keyboard_reaches_and_works_every_kind_of_control(explorer):
    def press_at(control, key):
        for _ in range(40):
            explorer.keyboard.press("Tab")
            if control.evaluate("element => element === document.activeElement"):
                explorer.keyboard.press(key)
                return
        pytest.fail(f"Tab does not reach {control}")

    press_at(explorer.get_by_role("button", name="ReLU's corner"), "Enter")
    press_at(explorer.get_by_label("tanh", exact=True), "Space")
    press_at(explorer.get_by_label("α"), "ArrowRight")
    press_at(explorer.get_by_label("Read at x"), "Home")
    expect_reading(explorer, "leaky_relu", value="−0.22")
    expect_reading(explorer, "tanh", value=shown(EXACT["tanh"](-2, 0)))
    press_at(explorer.get_by_role("radio").first, "ArrowDown")
    expect(explorer.locator("#curl")).to_have_value(re.compile("module=demo.geglu_tanh"))
    press_at(explorer.locator("#copy"), "Enter")
    assert explorer.evaluate("navigator.clipboard.readText()").startswith("curl ")


def test_the_page_follows_a_dark_theme(explorer):
    def brightness():
        return sum(map(int, re.findall(r"\d+", explorer.evaluate("getComputedStyle(document.body).backgroundColor"))))

    light = brightness()
    explorer.emulate_media(color_scheme="dark")
    assert brightness() < 100 < 600 < light


def test_the_policy_allows_no_inline_script_and_no_other_host(demo):
    policy = demo.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert {source for rule in policy.split(";") for source in rule.split()[1:]} == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize(("path", "landmark"), [("", "#response"), ("docs", ".opblock >> nth=0")])
def test_the_pages_work_behind_a_proxys_prefix(page, demo, path, landmark):
    def proxy(route):
        inside = route.request.url.removeprefix(f"{demo.url}/prefix/")
        assert inside != route.request.url
        route.fulfill(response=route.fetch(url=f"{demo.url}/{inside}"))

    page.route("**/*", proxy)
    page.goto(f"{demo.url}/prefix/{path}")
    expect(page.locator(landmark)).to_be_visible()
    page.goto("about:blank")  # ends the explorer's polling
    page.unroute_all(behavior="wait")
