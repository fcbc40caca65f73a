"""Loading, checking, falling back and failing. With no GPU, the CUDA path runs on a fake and Triton's interpreter."""

import gc
import warnings

import numpy as np
import pytest
import torch

from gatedffn.engine import discovery
from gatedffn.engine.cuda import StagedRunner, runner
from gatedffn.engine.device import Device
from gatedffn.errors import SetupError, UnavailableError
from gatedffn.jobs import Signature
from gatedffn_kernels import Weights, gpu
from gatedffn_kernels.arrays import to_array, to_tensor
from support.maths import expected_experts, expected_ffn, random_routes, random_rows, random_tensors
from support.server import assert_served_close

TENSORS = random_tensors(7, 20, 5, biases=True, dtype=torch.bfloat16)
PLAIN = Signature("float32")


def load(device, tensors=TENSORS):
    return device.load("layer", Weights.named(tensors, "swiglu", stacked=tensors["w_up"].ndim == 3))


def assert_serves(module, tensors=TENSORS, rows=3):
    x = random_rows(rows, 7)
    (y,) = module.runner(PLAIN).compute(to_array(x))
    assert_served_close(to_tensor(y), expected_ffn(tensors, "silu", x)[0])


@pytest.fixture
def gpu_device(monkeypatch):
    if torch.cuda.is_available():
        gc.collect()  # destroying an earlier test's graph would invalidate a capture
        return lambda backend="auto": Device("cuda:0", backend, max_rows=40)
    from support.fake_cuda import FakeCuda

    FakeCuda(monkeypatch)
    monkeypatch.setattr(runner, "BUCKETS", (4,))

    def make(backend="auto"):
        device = Device("cpu", backend, max_rows=40)
        device.backend = "triton" if backend == "auto" else backend
        device._open_gpu()
        return device

    return make


@pytest.fixture
def inject_fault(monkeypatch):
    """Makes the Triton FFN call `fault(x)` for its input."""
    call = gpu.FFN.__call__
    return lambda fault: monkeypatch.setattr(gpu.FFN, "__call__", lambda ffn, x, hidden: call(ffn, fault(x), hidden))


def fail(error):
    def raiser(*_, **__):
        raise type(error)(*error.args)  # a fresh one, or its traceback would keep graphs alive into later tests

    return raiser


def test_a_cpu_serves_on_the_fused_kernel():
    module = load(Device("cpu"))
    assert (module.backend, module.fallback) == ("cpu", None)
    assert_serves(module)


@pytest.mark.parametrize("fault", ["driver", "architecture"])
def test_auto_says_why_it_skips_a_gpu(fault, monkeypatch, tmp_path):
    def is_available():
        if fault == "driver":
            warnings.warn("CUDA initialization: The NVIDIA driver is too old. Please update it", stacklevel=1)
        return fault != "driver"

    monkeypatch.setattr(discovery, "DRIVER_FILES", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch, "zeros", fail(RuntimeError("CUDA error: no kernel image is available")))
    names, warning = discovery.find_devices("auto")
    assert names == ["cpu"]
    assert {"driver": "driver is too old", "architecture": "no kernel image"}[fault] in warning
    with pytest.raises(SetupError, match="--device all takes every GPU, but torch"):
        discovery.find_devices("all")


def test_a_mixture_is_verified_and_graphed_and_its_experts_serve_alone(gpu_device):
    tensors = random_tensors(7, 20, dtype=torch.bfloat16, experts=3)
    module = load(gpu_device(), tensors)
    assert (module.backend, module.fallback) == ("triton", None)
    mixture = module.runner(signature := module.usual_signature("float32"))
    assert mixture.graphs
    for rows in (1, 3, 9):
        x, (ids, weights) = random_rows(rows, 7), random_routes(rows, signature.top_k, signature.top_k, seed=rows)
        (y,) = mixture.compute(*map(to_array, (x, (ids % 4 - 1).int(), weights)))
        assert_served_close(to_tensor(y), expected_experts(tensors, "silu", x, ids % 4 - 1, weights))
    (y,) = module.runner(Signature("float32", expert=2)).compute(to_array(x))
    assert_served_close(to_tensor(y), expected_ffn({name: each[2] for name, each in tensors.items()}, "silu", x)[0])


@pytest.mark.parametrize("zeroed", ["w_down", "w_gate w_up"])
def test_weights_that_hide_a_broken_kernel_do_not_skip_verifying_the_next_module(zeroed, gpu_device, inject_fault):
    device = gpu_device()
    inject_fault(lambda x: x * 2 if len(x) == 32 else x)
    assert load(device, TENSORS | {name: TENSORS[name] * 0 for name in zeroed.split()}).fallback is None
    assert load(device).backend == "torch"


def test_a_gpu_serves_checked_triton_kernels_through_graphs(gpu_device):
    device = gpu_device()
    device.warm_up()
    module = load(device)
    assert (module.backend, module.fallback) == ("triton", None)
    assert module.runner(PLAIN).graphs
    assert_serves(module)
    assert_serves(module, rows=40)


@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float32), ("auto", torch.float64)], ids=str)
def test_torch_on_a_gpu_is_staged_but_not_graphed(backend, dtype, gpu_device):
    tensors = random_tensors(7, 9, dtype=dtype)
    module = load(gpu_device(backend), tensors)
    assert (module.backend, module.fallback, type(module.runner(PLAIN)), module.runner(PLAIN).graphs) == (
        "torch",
        None,
        StagedRunner,
        {},
    )
    assert_serves(module, tensors)


def test_a_kernel_that_is_wrong_at_one_size_falls_back_to_torch_and_says_so(gpu_device, inject_fault, caplog):
    inject_fault(lambda x: x * 1.01 if len(x) == 32 else x)
    module = load(gpu_device())
    assert module.backend == "torch"
    assert module.fallback == "the Triton kernels failed: 32 rows of float32 are off by more than " + (
        "0.0001" if torch.cuda.is_available() else "1e-05"
    )
    assert "layer falls back" in caplog.text
    assert_serves(module, rows=32)


def test_a_wrong_graph_leaves_the_module_on_triton_and_says_so(gpu_device, inject_fault):
    inject_fault(lambda x: x * 2 if len(x) == 4 else x)
    module = load(gpu_device())
    assert module.backend == "triton"
    assert module.fallback.startswith("a CUDA graph failed")
    assert_serves(module)


@pytest.mark.parametrize("rows", [4, 32], ids=["graph", "kernel"])
def test_under_backend_triton_a_failed_check_is_fatal(rows, gpu_device, inject_fault):
    inject_fault(lambda x: x * 2 if len(x) == rows else x)
    with pytest.raises(SetupError, match=f"layer: .* {rows} rows of .* --backend auto would fall back"):
        load(gpu_device("triton"))


def test_if_triton_cannot_compile_torch_serves_everything(gpu_device, monkeypatch):
    monkeypatch.setattr(gpu, "warm_up", fail(RuntimeError("Failed to find C compiler.\nPlease specify one")))
    device = gpu_device()
    device.warm_up()
    module = load(device)
    assert device.backend == module.backend == "torch"
    assert module.fallback == "the Triton kernels failed: RuntimeError: Failed to find C compiler."
    assert_serves(module)


def test_if_nothing_can_be_captured_the_server_starts_without_graphs(gpu_device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", fail(RuntimeError("CUDA error: operation not supported")))
    module = load(gpu_device())
    assert (module.backend, module.runner(PLAIN).graphs) == ("triton", {})
    assert module.fallback == "a CUDA graph failed: RuntimeError: CUDA error: operation not supported"
    assert_serves(module)


def test_a_wrong_activation_kernel_is_found_in_warm_up(gpu_device, monkeypatch):
    monkeypatch.setattr(gpu, "elementwise", lambda formula, x, p, factors: x)
    with pytest.raises(SetupError, match="the kernel relu is wrong in float32"):
        gpu_device("triton").warm_up()


@pytest.mark.parametrize("scale", [1e4, 1e-4, 0, np.nan])
def test_weights_that_leave_float16s_range_are_no_fault_of_the_kernels(scale, gpu_device):
    tensors = {name: tensor * scale for name, tensor in random_tensors(7, 9).items()}
    assert load(gpu_device("triton"), tensors).fallback is None


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    ],
    ids=["allocator", "driver", "Triton", "cuBLAS", "host"],
)
def test_running_out_of_memory_fails_one_batch_or_one_load(error, gpu_device, inject_fault):
    device = gpu_device()
    module = load(device)
    inject_fault(fail(error))
    assert "ran out of memory for this batch" in device.diagnose(error).detail
    with pytest.raises(UnavailableError, match="ran out of memory while loading layer"):
        load(device)
    assert device.failure is None
    assert_serves(module)


def test_a_transient_error_is_not_a_failed_device_even_on_a_full_one(gpu_device, monkeypatch):
    device = gpu_device()
    monkeypatch.setattr(torch.Tensor, "item", fail(RuntimeError("CUDA error: out of memory")))
    assert device.diagnose(error := RuntimeError("CUDA error: invalid argument")) is error
    assert device.failure is None


def test_a_sticky_error_fails_the_device_and_is_no_reason_to_fall_back(gpu_device, inject_fault, monkeypatch):
    device, sticky = gpu_device(), fail(RuntimeError("CUDA error: an illegal memory access\nCompile with …"))
    monkeypatch.setattr(torch.Tensor, "item", sticky)
    assert "has failed" in device.diagnose(RuntimeError()).detail
    assert device.failure == f"{device.torch} has failed: RuntimeError: CUDA error: an illegal memory access"
    inject_fault(sticky)
    with pytest.raises(SetupError, match="try --backend torch"):
        load(device)
