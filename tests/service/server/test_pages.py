"""The explorer and the API reference, in headless Chromium."""

import json
import os
import re
import subprocess

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

from support.maths import EXACT, assert_rows_close, exact, expected_ffn, random_tensors
from support.server import serving
from support.tools import find_tool

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
COLUMNS = ["formula", "value", "slope", "lowest", "steepest"]
KEY = "open-sesame"
HTML_NAME = "<img src=x onerror=alert(1)> it's $(exit) & #1+" + "w" * 60
WEIGHTS = random_tensors(3, 40, 2)
ROW = torch.tensor([0.5, -1.0, 2.0])

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def demo():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    path = tmp_path_factory.mktemp("modules") / f"{HTML_NAME}.safetensors"
    save_file(WEIGHTS, path, {"activation": "relu"})
    with serving(path, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    path = find_tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    """It fails the test on a script error, a dialog, a breach of its policy, or a request to another host."""
    faults = []

    def on_console(message):
        if message.type == "error" and not re.search(r"status of (401|422|503)", message.text):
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
    expect(page.locator("#answer")).to_be_visible()
    expect(page.locator("#readings tr")).to_have_count(3)
    return page


@pytest.fixture
def unlocked(page, guarded):
    page.goto(guarded.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#answer")).to_be_visible()
    return page


def shown(number):
    return f"{float(number):.4g}".replace("-", "−")


def expect_reading(page, name, **cells):
    row = page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))
    for column, text in cells.items():
        expect(row.get_by_role("cell").nth(COLUMNS.index(column))).to_have_text(text)


def send(page, text):
    page.get_by_label("A row of").fill(text)
    page.get_by_role("button", name="Send", exact=True).click()


def test_every_activation_is_plotted_with_its_true_value_and_slope(explorer):
    for name in EXACT:
        explorer.get_by_label(name, exact=True).check()
    at = torch.tensor(-1.0)
    for name in EXACT:
        p = 2 if name == "swish" else 0.1
        expect_reading(explorer, name, value=shown(exact(name, at, p)), slope=shown(exact(name, at, p, True)))
    for plot in ("#values", "#slopes"):
        expect(explorer.locator(f"{plot} polyline")).to_have_count(len(EXACT))


def test_a_curve_is_drawn_where_the_axes_say(explorer):
    explorer.get_by_role("button", name="Sigmoid's slope").click()
    expect(explorer.locator("#slopes polyline")).to_have_count(1)
    points = [point.split(",") for point in explorer.locator("#slopes polyline").get_attribute("points").split()]
    x, y = min(((float(x), float(y)) for x, y in points[::20]), key=lambda point: point[1])
    x_label = explorer.locator("#slopes text[text-anchor=middle]", has_text=re.compile("^0$"))
    y_label = explorer.locator("#slopes text[text-anchor=end]", has_text="0.25")
    assert (x, y) == pytest.approx((float(x_label.get_attribute("x")), float(y_label.get_attribute("y"))), abs=5)


@pytest.mark.parametrize(
    ("sight", "name", "cells"),
    [
        ("ReLU's corner", "relu", {"value": "0", "slope": "0", "lowest": "0", "steepest": "1"}),
        ("SiLU's dip", "silu", {"lowest": "−0.2785 at −1.28"}),
        ("Sigmoid's slope", "sigmoid", {"steepest": "0.25 at 0"}),
        ("The two GELUs", "gelu_tanh", {"value": shown(EXACT["gelu_tanh"](2.7, 0) - EXACT["gelu"](2.7, 0))}),
    ],
)
def test_each_sight_shows_what_it_names(explorer, sight, name, cells):
    explorer.get_by_role("button", name=sight).click()
    expect_reading(explorer, name, **cells)


def test_a_slider_brings_in_its_activation_and_bends_it(explorer):
    explorer.get_by_label("α").fill("0.5")
    expect_reading(explorer, "leaky_relu", value="−0.5", slope="0.5")
    explorer.get_by_label("β").fill("3")
    expect_reading(explorer, "swish", value=shown(EXACT["swish"](-1, 3)))


def test_the_range_is_the_users_and_a_backward_one_is_explained(explorer):
    explorer.get_by_label("From").fill("7")
    expect(explorer.locator("#curves-error")).to_contain_text("the lower one first")
    expect(explorer.locator("#values polyline")).to_have_count(0)
    explorer.get_by_label("to", exact=True).fill("9")
    expect_reading(explorer, "relu", value="8", lowest="7 at 7")
    expect(explorer.locator("#curves-error")).to_be_empty()


def test_the_pointer_moves_the_reading(explorer):
    label = explorer.locator("#values text[text-anchor=middle]", has_text=re.compile("^2$")).bounding_box()
    explorer.mouse.move(label["x"] + label["width"] / 2, label["y"] - 50)
    expect_reading(explorer, "relu", value=re.compile(r"^(2|2\.0\d|1\.9\d)$"))


def test_modules_are_listed_and_filtered(explorer, demo):
    expect(explorer.get_by_role("radio")).to_have_count(len(demo.http.get("/modules").json()["modules"]))
    explorer.get_by_label("Filter by name").fill("SwiGLU")
    explorer.get_by_role("radio").check()
    expect(explorer.locator("#curl")).to_have_value(re.compile("module=demo.swiglu"))


@pytest.mark.parametrize("text", ["0.5, -1, 2", "[[0.5 −1.\n2e0]]", "0.5\t-1\t2\r\n"])
def test_a_row_gives_its_answer_and_the_share_that_is_dead(unlocked, text):
    y, hidden = expected_ffn(WEIGHTS, "relu", ROW)
    dead = int((hidden == 0).sum())
    send(unlocked, text)
    expect(unlocked.locator("#y")).to_have_text(f"[{shown(y[0])}, {shown(y[1])}]")
    expect(unlocked.locator("#hidden-title")).to_contain_text(f"{dead / 0.4:g}% dead")
    bars = {"dead": dead, "positive": int((hidden > 0).sum()), "negative": int((hidden < 0).sum())}
    assert {kind: unlocked.locator(f"#hidden .{kind}").get_attribute("d").count("M") for kind in bars} == bars


@pytest.mark.parametrize(("text", "message"), [("1, 2", "takes 4"), ("1, 2, <b>3</b>, 4", "“<b>3</b>” is not")])
def test_a_wrong_row_is_explained_and_leaves_no_old_answer(explorer, text, message):
    send(explorer, text)
    expect(explorer.locator("#probe-error")).to_contain_text(message)
    expect(explorer.locator("#answer")).to_be_hidden()


def test_a_name_that_is_html_stays_text(unlocked):
    expect(unlocked.locator("#list strong")).to_have_text(HTML_NAME)
    expect(unlocked.locator("#x-title strong")).to_have_text(HTML_NAME)
    expect(unlocked.locator("main img")).to_have_count(0)


def test_the_copied_curl_runs_in_a_shell_and_holds_no_key(unlocked):
    send(unlocked, "0.5 -1 2")
    expect(unlocked.locator("#curl")).to_have_value(re.compile(r"0\.5,-1,2"))
    unlocked.get_by_role("button", name="Copy curl").click()
    command = unlocked.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    find_tool("curl")
    env = {"PATH": os.environ["PATH"], "GATEDFFN_API_KEY": KEY}
    answer = json.loads(subprocess.check_output(["sh", "-c", command], env=env))
    assert answer["module"] == HTML_NAME
    assert_rows_close(torch.tensor(answer["y"]), expected_ffn(WEIGHTS, "relu", ROW)[0])


def test_the_key_is_asked_for_until_it_is_right_and_is_not_kept(page, guarded):
    page.goto(guarded.url)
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
    expect(page.locator("#answer")).to_be_visible()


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


@pytest.mark.parametrize(("path", "landmark"), [("", "#answer"), ("docs", ".opblock >> nth=0")])
def test_the_pages_work_behind_a_proxys_prefix(page, demo, path, landmark):
    def proxy(route):
        inside = route.request.url.removeprefix(f"{demo.url}/prefix/")
        assert inside != route.request.url
        route.fulfill(response=route.fetch(url=f"{demo.url}/{inside}"))

    page.route("**/*", proxy)
    page.goto(f"{demo.url}/prefix/{path}")
    expect(page.locator(landmark)).to_be_visible()
    page.unroute_all(behavior="wait")


def test_the_reference_renders_offline_and_runs_an_example(page, demo):
    page.goto(f"{demo.url}/docs")
    operations = sum(map(len, demo.http.get("/openapi.json").json()["paths"].values()))
    expect(page.locator(".opblock")).to_have_count(operations)
    page.get_by_text("Run a resident module, or posted weights").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    expect(page.locator(".live-responses-table")).to_contain_text("demo.swiglu")
