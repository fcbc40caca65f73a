"""The GPU benchmark on tiny layers, so that it is not first run on a GPU."""

import pytest
import torch
from benchmarks.gpu import kernels, served, tune

from gatedffn.commands import measure
from gatedffn_kernels.gpu import launch, tiles
from support.tools import find_tool

DEVICE = torch.device("cpu")

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="on a GPU, run the benchmark itself")


def test_tuning_keeps_a_faster_tile_refuses_a_wrong_one_and_leaves_the_other_lines(tmp_path, monkeypatch, capsys):
    def seconds(watch, call):
        return 1 / call.func.plan(1, call.args[0].dtype).up.stages

    monkeypatch.setattr(measure.Stopwatch, "graphed_seconds", seconds)
    monkeypatch.setattr(tune, "neighbours", lambda tile: [{"stages": 9}, {"stages": 20, "depth": 24}, {"stages": 2}])
    before = tiles.read_table()
    tune.tune(DEVICE, ["8x16"], [1], 600, tmp_path / "tiles.csv")
    monkeypatch.setattr(tiles, "TABLE", tmp_path / "tiles.csv")
    changed = [new for old, new in zip(before, tiles.read_table(), strict=True) if new != old]
    assert [(tile.arch, tile.step, tile.rows, tile.stages) for tile in changed] == [(90, "up", 16, 9)] * 4
    assert ",24," in capsys.readouterr().err


def test_the_kernel_table_has_every_peer_and_every_target(monkeypatch):
    monkeypatch.setattr(measure, "SECONDS", 0)
    text = kernels.report(DEVICE, ["8x16", "16x8"], [2])
    assert "| eager torch | cuBLAS + one kernel | torch.compile |" in text
    assert text.count("| MISSED |") + text.count("| met |") == 6


def test_every_server_answers_under_load(monkeypatch):
    find_tool("wrk")
    monkeypatch.setattr(served, "CELLS", [(1, 2)])
    lines = [line.split(" | ") for line in served.report(DEVICE, ["8x16"], 1).splitlines()[4:]]
    assert [(line[3], line[6]) for line in lines] == [(name, "0") for name in served.SERVERS]
