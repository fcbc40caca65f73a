import re
from types import SimpleNamespace

import pytest
import torch

from gatedffn.commands import measure
from gatedffn.commands.check import check
from gatedffn.engine.device import Device
from gatedffn.loader import find_modules

SOURCES = ["a=random:swiglu:16x40:bfloat16", "b=random:swiglu:16x40:bfloat16", "random:gelu:8x8"]
MIXTURE = "random:swiglu:32x40x12:mxfp4"
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
LINE = re.compile(r"^ *(\w+) +(\d+) +(\S+) +(\S+) +[\d,.]+ +[\d,.]+ +[\d.]+× +\d+%(.*)$", re.MULTILINE)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(measure, "SECONDS", 0)
    monkeypatch.setattr(measure, "CPU_PRODUCT", 64)


def run(capsys, device, sources=SOURCES, change=lambda module: None):
    def load(name, weights):
        change(module := Device.load(device, name, weights))
        return module

    device.load = load
    try:
        return check(find_modules(sources), device), capsys.readouterr().out
    finally:
        del device.load  # left in a cycle, its graphs might be destroyed during a later test's capture


@pytest.mark.parametrize(("quantize", "format"), [(None, "bfloat16"), ("int4", "int4")])
def test_each_spec_gets_one_table_of_errors_and_speeds(quantize, format, capsys):
    passed, text = run(capsys, Device(DEVICE, quantize=quantize, max_rows=16), [*SOURCES, MIXTURE])
    assert passed
    assert text.endswith("Passed.\n")
    assert f"a.random.swiglu.16x40.bfloat16 (and 1 of its shape): swiglu, 16 → 40 → 16, {format}," in text
    assert "swiglu, 12 experts, 32 → 40 → 32, mxfp4, top 8," in text
    lines = LINE.findall(text)
    assert [line[:2] for line in lines] == 3 * [(d, r) for d in ("float32", "bfloat16", "float16") for r in ("1", "16")]
    assert all(0 < float(error) <= float(allowed) for _, _, error, allowed, _ in lines)


@pytest.mark.parametrize("source", [SOURCES[0], MIXTURE])
def test_a_wrong_result_is_marked_and_fails(source, capsys):
    def reverse_rows(module):
        def runner(signature, find=module.runner):
            right = find(signature)
            return SimpleNamespace(max_rows=right.max_rows, compute=lambda *x: [right.compute(*x)[0][::-1].copy()])

        module.runner = runner

    passed, text = run(capsys, Device("cpu", max_rows=16), [source], reverse_rows)
    assert not passed
    assert {(rows, note.strip()) for _, rows, _, _, note in LINE.findall(text)} == {("1", ""), ("16", "WRONG")}


def test_a_fallback_is_shown_and_fails(capsys):
    passed, text = run(
        capsys, Device("cpu", max_rows=1), change=lambda module: setattr(module, "fallback", "no compiler")
    )
    assert not passed
    assert "Fallen back: no compiler" in text
