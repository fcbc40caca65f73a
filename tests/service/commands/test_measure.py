import time

import pytest
import torch

from gatedffn.commands import measure
from gatedffn_kernels import Clamps, Weights
from support.maths import (
    EXACT,
    PARAMETERS,
    assert_rows_close,
    expected_experts,
    expected_ffn,
    random_routes,
    random_rows,
    random_tensors,
)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("name", EXACT)
def test_the_torch_ffn_computes_what_ours_does(name, gated):
    tensors, x, options = random_tensors(5, 9, 4, gated=gated, biases=True), random_rows(3, 5), PARAMETERS.get(name, {})
    y = measure.TorchFFN(Weights.named(tensors, name, **options), torch.float64)(x.double())
    assert_rows_close(y, expected_ffn(tensors, name, x, **options)[0])


def test_the_torch_mixture_computes_what_ours_does():
    tensors, x, routes = random_tensors(5, 9, biases=True, experts=4), random_rows(3, 5), random_routes(3, 4, 2)
    weights = Weights.named(tensors, "swiglu", clamps=Clamps(0.5, up_offset=1), stacked=True)
    y = measure.TorchExperts(weights, torch.float64)(x.double(), *routes)
    assert_rows_close(y, expected_experts(tensors, "silu", x, *routes, limit=0.5, up_offset=1))


def test_a_gpu_is_timed_in_seconds_and_a_graph_repeats_only_the_devices_work(monkeypatch):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        from support.fake_cuda import FakeCuda

        FakeCuda(monkeypatch)
    monkeypatch.setattr(measure, "FLUSH_BYTES", 64)
    watch, on_device, on_host = measure.GpuStopwatch(device), torch.zeros((), device=device), []
    assert 0.005 < watch.seconds(lambda: time.sleep(0.01)) < 5
    watch.graphed_seconds(lambda: (on_host.append(1), on_device.add_(1)))
    assert len(on_host) == 2
    assert on_device > measure.FEWEST_RUNS
    monkeypatch.setattr(measure, "GPU_PRODUCT", 64)
    assert 1e4 < watch.peak_flops(torch.float32) < 1e13
