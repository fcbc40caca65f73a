"""The explorer's list of modules, and a row sent through one."""

import json
import os
import re
import subprocess

import torch
from playwright.sync_api import expect

from support.maths import expected_experts, expected_ffn, random_rows
from support.server import assert_served_close
from support.tools import find_tool

from .common import (
    EXPERTS,
    HTML_NAME,
    KEY,
    WEIGHTS,
    WIDE_WEIGHTS,
    send,
    shown,
)

ROW = torch.tensor([0.5, -1.0, 2.0])


def run_copied_curl(page, **env):
    page.get_by_role("button", name="Copy curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    find_tool("curl")
    return json.loads(subprocess.check_output("sh", input=command.encode(), env={"PATH": os.environ["PATH"], **env}))


def test_modules_are_listed_and_filtered(explorer, demo):
    expect(explorer.get_by_role("radio")).to_have_count(len(demo.http.get("/modules").json()["modules"]))
    explorer.get_by_label("Filter by name").fill("SwiGLU")
    explorer.get_by_role("radio").check()
    expect(explorer.locator("#curl")).to_have_value(re.compile("module=demo.swiglu"))
    expect(explorer.locator("#list label:visible small")).to_have_text(re.compile("^swiglu · 4 → 16 → 4 · float32 · "))
    expect(explorer.get_by_text("No match")).to_be_hidden()
    explorer.get_by_label("Filter by name").fill("absent")
    expect(explorer.get_by_text("No match")).to_be_visible()


def test_a_row_is_read_as_people_paste_it(unlocked):
    row = ROW.numpy()
    printed = [ROW, ROW[None].bfloat16(), ROW.clone().requires_grad_() * 1, row, row.astype(float), list(row)]
    others = ["[[0.5 −1.\n2e0]]", "0.5\t-1\t2\r\n", "torch.tensor([.5, -1, 2], device='cuda:0')", str(row)]
    others += ["tf.Tensor([0.5 -1. 2.], shape=(1, 3), dtype=float32)", '{"x": [0.5, -1,\n2]}\n']
    for text in [*map(repr, printed), *others]:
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
        repr(torch.ones(2, 2)): "more than one row",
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
