import re
from dataclasses import replace

import pytest

from gatedffn.commands import measure
from gatedffn.commands.check import check
from gatedffn.engine.device import Engine
from gatedffn.loader import find_modules

SOURCES = ["a=random:swiglu:16x40:bfloat16", "b=random:swiglu:16x40:bfloat16", "random:gelu:8x8"]
LINE = re.compile(r"^ *(\w+) +(\d+) +(\S+) +(\S+) +[\d,.]+ +[\d,.]+ +[\d.]+× +\d+%(.*)$", re.MULTILINE)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(measure, "SECONDS", 0)
    monkeypatch.setattr(measure, "CPU_PRODUCT", 64)


def run(capsys, engine, change=lambda module: module):
    load = engine.load
    engine.load = lambda block: change(load(block))
    try:
        return check(find_modules(SOURCES, (), None), engine), capsys.readouterr().out
    finally:
        del engine.load  # left in a cycle, its graphs might be destroyed during a later test's capture


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_each_shape_gets_one_table_of_errors_and_speeds(quantize, capsys):
    passed, text = run(capsys, Engine(quantize=quantize, max_rows=16))
    assert passed
    assert text.endswith("Passed.\n")
    assert "a.random.swiglu.16x40.bfloat16 (and 1 of its shape): swiglu, 16 → 40 → 16" in text
    lines = LINE.findall(text)
    assert [line[:2] for line in lines] == 2 * [(d, r) for d in ("float32", "bfloat16", "float16") for r in ("1", "16")]
    assert all(0 < float(error) <= float(allowed) for _, _, error, allowed, _ in lines)


def test_a_wrong_answer_is_marked_and_fails(capsys):
    def spoil(module):
        return replace(module, run=lambda parts, hidden: [module.run(parts, hidden)[0][::-1].copy()])

    passed, text = run(capsys, Engine(max_rows=16), spoil)
    assert not passed
    assert {(rows, note.strip()) for _, rows, _, _, note in LINE.findall(text)} == {("1", ""), ("16", "WRONG")}


def test_a_fallback_is_shown_and_fails(capsys):
    passed, text = run(capsys, Engine(max_rows=1), lambda module: replace(module, fallback="no compiler"))
    assert not passed
    assert "Fallen back: no compiler" in text
