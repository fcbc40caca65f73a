"""The GPU benchmark on tiny layers, so that it is not first run on a GPU."""

import pytest
import torch
from benchmarks.gpu import formats, kernels, mixtures, served, tune
from benchmarks.gpu.layers import Layer

from gatedffn.commands import measure
from gatedffn_kernels.gpu import launch, tiles
from support.tools import find_tool

DEVICE = torch.device("cpu")

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="on a GPU, run the benchmark itself")


def test_tuning_keeps_a_faster_tile_rejects_a_wrong_one_and_leaves_the_other_lines(tmp_path, monkeypatch, capsys):
    def kernel(layer, gpu):
        stages[:] = [gpu.choose("direct", name, 1, 1, 1)[0].stages for name in ("up", "experts_down")]
        return real_kernel(layer, gpu)

    def neighbours(tile):
        return [tile._replace(stages=9), tile._replace(stages=20, block_k=24), tile._replace(stages=2)]

    stages, real_kernel = [], Layer.kernel
    monkeypatch.setattr(Layer, "kernel", kernel)
    monkeypatch.setattr(measure.Stopwatch, "graphed_seconds", lambda watch, call: 1 / sum(stages))
    monkeypatch.setattr(tune, "neighbours", neighbours)
    monkeypatch.setattr(tune, "OPERANDS", {"direct": tune.OPERANDS["direct"]})
    before = tiles.read_table()
    tune.tune(DEVICE, ["8x16", "8x16x2x1"], [1], 600, tmp_path / "tiles.csv")
    monkeypatch.setattr(tiles, "TABLE", tmp_path / "tiles.csv")
    changed = [new for old, new in zip(before, tiles.read_table(), strict=True) if new != old]
    found = sorted((tile.arch, tile.projection, tile.stages) for tile in changed)
    assert found == [(90, "experts_down", 9), (90, "up", 9)]
    assert ",24," in capsys.readouterr().err


@pytest.mark.parametrize(
    ("step", "size", "columns"),
    [
        (kernels, "8x16", "| eager torch | cuBLAS + one kernel | torch.compile | ours |"),
        (mixtures, "8x16x3x2", "| grouped_mm | ours |"),
        (formats, "8x16", "| bfloat16 | int8 | fp8 | int4 | mxfp4 | nvfp4 |"),
    ],
    ids=["kernels", "mixtures", "formats"],
)
def test_each_table_has_every_contender(step, size, columns, monkeypatch):
    monkeypatch.setattr(measure.Stopwatch, "seconds", lambda watch, call: 1e-5)
    header, _, line = step.report(DEVICE, [size], [2]).splitlines()[-3:]
    assert columns in header
    assert line.startswith(f"| {size} | 2 | 10.0 |")


def test_a_wrong_result_is_not_timed():
    with pytest.raises(ArithmeticError, match="2 rows of 8x16 in bfloat16 are off"):
        Layer("8x16", DEVICE).seconds(lambda x: x, 2, pytest.fail)


def test_every_server_responds_under_load(monkeypatch):
    find_tool("wrk")
    monkeypatch.setattr(served, "CELLS", [(1, 2)])
    lines = [line.split(" | ") for line in served.report(DEVICE, ["8x16"], 1).splitlines()[4:]]
    assert [(line[3], line[6]) for line in lines] == [(name, "0") for name in served.SERVERS]
