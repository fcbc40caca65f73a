"""The modules of the `keyed` server, and helpers that work and read the explorer's controls."""

import re

from playwright.sync_api import expect

from support.maths import EXACT, random_tensors

COLUMNS = ["formula", "value", "slope", "value_peak", "slope_peak"]
KEY = "open-sesame"
HTML_NAME = "<img src=x onerror=alert(1)> it's $(exit) & #1+" + "w" * 60
WEIGHTS = random_tensors(3, 40, 2)
WIDE_WEIGHTS = random_tensors(8192, 4, 2)
MIXTURE, EXPERTS = "model.layers.0.mlp.experts", random_tensors(5, 8, experts=6)


def shown(number):
    text = f"{float(number):.4g}" if number == 0 or abs(number) >= 1e-3 else f"{float(number):.3e}"
    return re.sub(r"\.?0*e-0*", "e-", text).replace("-", "−")


def expect_reading(page, name, **cells):
    row = page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))
    for column, text in cells.items():
        expect(row.get_by_role("cell").nth(COLUMNS.index(column))).to_have_text(text)


def set_range(page, low, high):
    page.get_by_label("From").fill(str(low))
    page.get_by_label("to", exact=True).fill(str(high))


def tick(page, *names):
    for name in EXACT:
        page.get_by_label(name, exact=True).set_checked(name in names)


def send(page, text):
    page.get_by_label("A row of").fill(text)
    page.get_by_role("button", name="Send", exact=True).click()
