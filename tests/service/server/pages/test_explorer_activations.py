"""The explorer's plots of the activations."""

import re

import pytest
import torch
from playwright.sync_api import expect

from support.maths import EXACT, exact, mp

from .common import expect_reading, set_range, shown, tick


def peak(function, near):
    """The cell for a function's turning point, which mpmath finds."""
    at = mp.findroot(lambda x: mp.diff(function, x), near)
    return f"{shown(function(at))} at {shown(at)}"


def gelu_gap(x):
    return EXACT["gelu_tanh"](x, 0) - EXACT["gelu"](x, 0)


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
    ("preset", "name", "cells"),
    [
        ("ReLU's corner", "relu", {"value": "0", "slope": "0", "value_peak": "0", "slope_peak": "1"}),
        ("SiLU's dip", "silu", {"value_peak": "−0.2785 at −1.278"}),
        ("Sigmoid's slope", "sigmoid", {"slope_peak": "0.25 at 0"}),
        ("The two GELUs", "gelu_tanh", {"value": shown(gelu_gap(2.7))}),
    ],
)
def test_each_preset_shows_what_it_names(explorer, preset, name, cells):
    explorer.get_by_role("button", name=preset).click()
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
