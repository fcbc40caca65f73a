"""The explorer and the API reference, in headless Chromium."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from urllib.parse import quote

import psutil
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

from support.maths import EXACT, exact, expected_experts, expected_ffn, mp, random_rows, random_tensors
from support.mixtures import write_mixture
from support.server import assert_served_close, serving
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
COLUMNS = ["formula", "value", "slope", "value_peak", "slope_peak"]
KEY = "open-sesame"
HTML_NAME = "<img src=x onerror=alert(1)> it's $(exit) & #1+" + "w" * 60
WEIGHTS = random_tensors(3, 40, 2)
WIDE_WEIGHTS = random_tensors(8192, 4, 2)
MIXTURE, EXPERTS = "model.layers.0.mlp.experts", random_tensors(5, 8, experts=6)
ROW = torch.tensor([0.5, -1.0, 2.0])

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    files = {folder / f"{HTML_NAME}.safetensors": WEIGHTS, folder / "wide.safetensors": WIDE_WEIGHTS}
    for path, weights in files.items():
        save_file(weights, path, {"activation": "relu"})
    model = write_mixture(tmp_path_factory.mktemp("mixture"), EXPERTS, top_k=2)
    with serving(*files, model, "--only=*w*", "--only=*.experts.[145]", key=KEY) as server:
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
def unlocked(page, guarded):
    page.goto(guarded.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#response")).to_be_visible()
    return page


def shown(number):
    text = f"{float(number):.4g}" if number == 0 or abs(number) >= 1e-3 else f"{float(number):.3e}"
    return re.sub(r"\.?0*e-0*", "e-", text).replace("-", "−")


def peak(function, near):
    """The cell for a function's turning point, which mpmath finds."""
    at = mp.findroot(lambda x: mp.diff(function, x), near)
    return f"{shown(function(at))} at {shown(at)}"


def gelu_gap(x):
    return EXACT["gelu_tanh"](x, 0) - EXACT["gelu"](x, 0)


def set_range(page, low, high):
    page.get_by_label("From").fill(str(low))
    page.get_by_label("to", exact=True).fill(str(high))


def tick(page, *names):
    for name in EXACT:
        page.get_by_label(name, exact=True).set_checked(name in names)


def run_copied_curl(page, **env):
    page.get_by_role("button", name="Copy curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    find_tool("curl")
    return json.loads(subprocess.check_output("sh", input=command.encode(), env={"PATH": os.environ["PATH"], **env}))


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
        ("ReLU's corner", "relu", {"value": "0", "slope": "0", "value_peak": "0", "slope_peak": "1"}),
        ("SiLU's dip", "silu", {"value_peak": "−0.2785 at −1.278"}),
        ("Sigmoid's slope", "sigmoid", {"slope_peak": "0.25 at 0"}),
        ("The two GELUs", "gelu_tanh", {"value": shown(gelu_gap(2.7))}),
    ],
)
def test_each_sight_shows_what_it_names(explorer, sight, name, cells):
    explorer.get_by_role("button", name=sight).click()
    expect_reading(explorer, name, **cells)


def test_either_of_two_curves_can_be_subtracted_and_their_largest_gap_is_shown(explorer):
    tick(explorer, "gelu", "gelu_tanh")
    set_range(explorer, -4, 4)
    explorer.get_by_label("Subtract").select_option("gelu")
    expect_reading(explorer, "gelu_tanh", value_peak=peak(gelu_gap, 2.7))
    expect(explorer.get_by_role("columnheader", name="Largest gap", exact=True)).to_be_visible()
    explorer.get_by_label("Subtract").select_option("gelu_tanh")
    expect_reading(explorer, "gelu", value_peak=peak(lambda x: -gelu_gap(x), 2.7))
    explorer.get_by_label("gelu", exact=True).uncheck()
    expect(explorer.locator("#activations .error")).to_contain_text("Tick another activation")


def test_curves_that_coincide_are_each_on_top_somewhere(explorer):
    tick(explorer, "gelu", "gelu_tanh")
    expect(explorer.locator("#values polyline")).to_have_count(2)
    on_top = """plot => {
        for (const curve of plot.querySelectorAll(".curve")) curve.style.pointerEvents = "stroke";
        const { left, top } = plot.getBoundingClientRect();
        const hueAt = ({ x, y }) => document.elementFromPoint(left + x, top + y).style.getPropertyValue("--hue");
        return [...plot.querySelector("polyline").points].map(hueAt);
    }"""
    hues = explorer.locator("#values").evaluate(on_top)
    assert sorted(hues.count(hue) > len(hues) / 4 for hue in set(hues)) == [True, True]


@pytest.mark.parametrize(("low", "high"), [(-50, 50), (-1.3, -1.25), (-1e6, 3e5)])
def test_a_peak_is_exact_at_any_zoom(explorer, low, high):
    explorer.get_by_role("button", name="SiLU's dip").click()
    set_range(explorer, low, high)
    expect(explorer.get_by_label("Read at x")).to_have_attribute(
        "aria-valuetext", re.compile(r"^(21\.5|−1\.26425|−70500)$")
    )
    expect_reading(explorer, "silu", value_peak=peak(lambda x: EXACT["silu"](x, 0), -1.3))
    curve, plot = (explorer.locator(part).bounding_box() for part in ("#values polyline", "#values"))
    assert curve["height"] > plot["height"] / 2
    assert all(label.bounding_box()["x"] >= plot["x"] for label in explorer.locator("#values text").all())


def test_a_slider_brings_in_its_activation_and_bends_it(explorer):
    explorer.get_by_label("α").fill("0.5")
    expect_reading(explorer, "leaky_relu", value="−0.5", slope="0.5")
    explorer.get_by_label("β").fill("3")
    expect_reading(explorer, "swish", value=shown(EXACT["swish"](-1, 3)))


def test_the_range_is_the_users_and_a_backward_one_is_explained(explorer):
    explorer.get_by_label("From").fill("7")
    expect(explorer.locator("#activations .error")).to_contain_text("the lower one first")
    expect(explorer.locator("#values polyline")).to_have_count(0)
    explorer.get_by_label("to", exact=True).fill("9")
    expect_reading(explorer, "relu", value="8", value_peak="7 at 7")
    expect(explorer.locator("#activations .error")).to_be_empty()


def test_the_pointer_moves_the_reading(explorer):
    label = explorer.locator("#values text[text-anchor=middle]", has_text=re.compile("^2$")).bounding_box()
    explorer.mouse.move(label["x"] + label["width"] / 2, label["y"] - 50)
    expect_reading(explorer, "relu", value=re.compile(r"^(2|2\.0\d|1\.9\d)$"))


def test_modules_are_listed_and_filtered(explorer, demo):
    expect(explorer.get_by_role("radio")).to_have_count(len(demo.http.get("/modules").json()["modules"]))
    explorer.get_by_label("Filter by name").fill("SwiGLU")
    explorer.get_by_role("radio").check()
    expect(explorer.locator("#curl")).to_have_value(re.compile("module=demo.swiglu"))
    expect(explorer.locator("#list label:visible small")).to_have_text(re.compile("^swiglu · 4 → 16 → 4 · float32 · "))
    expect(explorer.get_by_text("No match")).to_be_hidden()
    explorer.get_by_label("Filter by name").fill("absent")
    expect(explorer.get_by_text("No match")).to_be_visible()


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


def test_a_row_is_read_as_people_paste_it(unlocked):
    row = ROW.numpy()
    printed = [ROW, ROW[None].bfloat16(), ROW.clone().requires_grad_() * 1, row, row.astype(float), list(row)]
    others = ["[[0.5 −1.\n2e0]]", "0.5\t-1\t2\r\n", "torch.tensor([.5, -1, 2], device='cuda:0')", str(row)]
    for text in [*map(repr, printed), *others, "tf.Tensor([0.5 -1. 2.], shape=(1, 3), dtype=float32)"]:
        send(unlocked, "")
        expect(unlocked.locator("#response")).to_be_hidden()
        send(unlocked, text)
        expect(unlocked.locator("#response"), text).to_be_visible()
        expect(unlocked.locator("#curl"), text).to_have_value(re.compile(r"\[0\.5,-1,2]"))


def test_a_row_gives_its_response_and_the_share_that_is_dead(unlocked):
    y, hidden = expected_ffn(WEIGHTS, "relu", ROW)
    dead = int((hidden == 0).sum())
    send(unlocked, "0.5, -1, 2")
    expect(unlocked.locator("#y")).to_have_text(f"[{shown(y[0])}, {shown(y[1])}]")
    expect(unlocked.locator("#bars-title")).to_contain_text(f"{dead / 0.4:g}% dead")
    bars = {"dead": dead, "positive": int((hidden > 0).sum()), "negative": int((hidden < 0).sum())}
    assert {kind: unlocked.locator(f"#bars .{kind}").get_attribute("d").count("M") for kind in bars} == bars


def test_a_wrong_row_is_explained_and_leaves_no_old_response(explorer):
    messages = {
        "": "needs 4 numbers, but the row has 0",
        "1, 2": "needs 4 numbers, but the row has 2",
        "1, 2, <b>3</b>, 4": "“<b>3</b>” is not",
        "1, 2, exp(3), 4": "“exp” is not",
        repr(torch.ones(2000)): "numbers that were left out",
        "1, 2, 3, 1e300": "float32",
    }
    for text, message in messages.items():
        send(explorer, text)
        expect(explorer.locator("#modules .error")).to_contain_text(message)
        expect(explorer.locator("#response")).to_be_hidden()


def test_a_mixture_is_sent_routes_among_the_experts_that_it_holds(unlocked):
    expect(unlocked.get_by_label("Expert ids")).to_be_hidden()
    unlocked.get_by_role("radio", name="3 of 6 experts · swiglu · 5 → 8 → 5 · float32").check()
    expect(unlocked.get_by_label("Expert ids")).to_have_value(re.compile("^[145], [145]$"))
    expect(unlocked.locator("#bars-title")).to_contain_text("weighted sum")

    x, ids, weights = torch.tensor([1, -2, 3, 0.5, 1]), torch.tensor([5, -1, 1]), torch.tensor([0.75, 1, 0.25])
    unlocked.get_by_label("Expert ids").fill(repr(ids))
    send(unlocked, repr(x))
    expect(unlocked.locator("#modules .error")).to_contain_text("one weight for each id")
    unlocked.get_by_label("Expert weights").fill(repr(weights))
    unlocked.keyboard.press("Enter")
    y = expected_experts(EXPERTS, "silu", x, ids, weights)
    expect(unlocked.locator("#y")).to_have_text(f"[{', '.join(map(shown, y))}]")


def test_a_name_that_is_html_stays_text(unlocked):
    expect(unlocked.locator("#list strong").first).to_have_text(HTML_NAME)
    expect(unlocked.locator("#x-title strong")).to_have_text(HTML_NAME)
    expect(unlocked.locator("main img")).to_have_count(0)


def test_the_copied_curl_runs_in_a_shell_and_holds_no_key(unlocked):
    send(unlocked, "0.5 -1 2")
    expect(unlocked.locator("#curl")).to_have_value(re.compile(r"0\.5,-1,2"))
    response = run_copied_curl(unlocked, GATEDFFN_API_KEY=KEY)
    assert response["module"] == HTML_NAME
    assert_served_close(torch.tensor(response["y"]), expected_ffn(WEIGHTS, "relu", ROW)[0])


def test_the_copied_curl_runs_for_a_row_too_long_for_an_argument(unlocked):
    x = random_rows(8192)
    unlocked.get_by_role("radio", name="wide").check()
    send(unlocked, str(x.tolist()))
    expect(unlocked.locator("#curl")).to_have_value(re.compile(str(x[0].item())))
    assert len(unlocked.locator("#curl").input_value()) > 128 << 10
    y = run_copied_curl(unlocked, GATEDFFN_API_KEY=KEY)["y"]
    assert_served_close(torch.tensor(y), expected_ffn(WIDE_WEIGHTS, "relu", x)[0])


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


def test_a_server_that_comes_back_with_a_key_and_other_modules_is_followed(page, demo, guarded):
    """The page's address stays, as a proxy would keep it, while what is behind it changes."""
    page.goto(demo.url)
    expect(page.locator("#response")).to_be_visible()
    page.route("**/*", lambda route: route.abort("connectionrefused"))
    expect(page.locator("#status.failed")).to_be_visible()
    page.route(
        "**/*", lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace(demo.url, guarded.url)))
    )
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#x-title strong")).to_have_text(HTML_NAME)
    expect(page.locator("#curl")).to_have_value(re.compile("GATEDFFN_API_KEY"))
    page.unroute_all(behavior="wait")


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


def execute(page, route, example=None):
    """Presses Execute on an operation of the reference as it is filled in, and gives the server's response."""
    operation = page.locator(f".opblock[id$='-{route}']")
    operation.locator(".opblock-summary-control").click()
    if example:
        operation.locator(".opblock-section-request-body .examples-select select").select_option(label=example)
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as sent:
        operation.get_by_role("button", name="Execute").click()
    assert sent.value.status == 200, sent.value.text()
    operation.locator(".opblock-summary-control").click()
    return sent.value.json()


def test_the_reference_renders_offline_and_adds_no_option_to_an_example(page, demo):
    page.goto(f"{demo.url}/docs")
    operations = sum(map(len, demo.http.get("/openapi.json").json()["paths"].values()))
    expect(page.locator(".opblock")).to_have_count(operations)
    assert execute(page, "run_activation", "with its derivative")["dx"][1] == 0.5
    assert execute(page, "run_variant")["module"].startswith("demo.")


def test_the_references_examples_fit_what_is_served_once_it_has_the_key(page, guarded):
    page.goto(f"{guarded.url}/docs")
    page.get_by_text("Run a resident module, or posted weights").click()
    expect(page.locator(".body-param__text")).to_have_value(re.compile("w_gate"))
    page.get_by_role("button", name="Authorize").click()
    page.locator(".auth-container input").fill(KEY)
    with page.expect_response("**/openapi.json"):
        page.get_by_label("Apply credentials").click()
    assert execute(page, "run_module", "mixture")["module"] == MIXTURE
    assert execute(page, "infer")["model_name"] == HTML_NAME


def test_every_example_body_runs_on_the_modules_that_are_served(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    for path, operation in ((path, methods["post"]) for path, methods in paths.items() if "post" in methods):
        parameters = operation["parameters"]
        assert not any("default" in each["schema"] for each in parameters)  # which the page would send
        url = path.format(**{each["name"]: quote(values(each)[0]) for each in parameters if each["in"] == "path"})
        for body in values(operation["requestBody"]["content"]["application/json"]):
            assert guarded.http.post(url, json=body).status_code == 200, (url, body)


def values(described):
    return [each["value"] for each in described["examples"].values()]


def test_the_examples_name_no_module_to_a_caller_who_may_not_list_them(guarded, demo):
    for server, header, name in [(guarded, "authorization", MIXTURE), (demo, "host", "demo.geglu")]:
        assert name in server.http.get("/openapi.json").text
        assert name not in server.http.get("/openapi.json", headers={header: "site.test"}).text
