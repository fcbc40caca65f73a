"""Loading, checking, falling back and failing. With no GPU, the CUDA path runs on a fake and Triton's interpreter."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from gatedffn import machine
from gatedffn.engine import verification as vetting
from gatedffn.engine.cuda import StagedRunner, batches, graphs
from gatedffn.engine.device import Engine
from gatedffn.errors import SetupError, UnavailableError
from gatedffn.loader.lazy import LazyWeights
from gatedffn_kernels import Weights, gpu
from gatedffn_kernels.arrays import to_array, to_tensor
from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors

TENSORS = random_tensors(7, 20, 5, biases=True, dtype=torch.bfloat16)


def block(tensors=TENSORS):
    weights = Weights.named(tensors, "swiglu")
    return LazyWeights("layer", weights.to(torch.device("meta")), lambda: weights)


def assert_serves(module, tensors=TENSORS, rows=3):
    x = random_rows(rows, 7)
    assert_rows_close(to_tensor(module.run([to_array(x)], False)[0]), expected_ffn(tensors, "silu", x)[0])


@pytest.fixture
def gpu_engine(monkeypatch):
    if torch.cuda.is_available():
        gc.collect()  # destroying an earlier test's graph would spoil a capture
        return lambda backend="auto": Engine("cuda", backend, max_rows=40)
    from support.fake_cuda import FakeCuda

    FakeCuda(monkeypatch)
    for each in (batches, graphs):
        monkeypatch.setattr(each, "BUCKETS", (4,))

    def make(backend="auto"):
        engine = Engine("cpu", backend, max_rows=40)
        engine.backend = "triton" if backend == "auto" else backend
        engine._open_gpu()
        return engine

    return make


@pytest.fixture
def spoil(monkeypatch):
    """Makes the Triton FFN call `fault(x)` for its input."""
    call = gpu.FFN.__call__
    return lambda fault: monkeypatch.setattr(gpu.FFN, "__call__", lambda ffn, x, hidden: call(ffn, fault(x), hidden))


def fail(error):
    def raiser(*_, **__):
        raise type(error)(*error.args)  # a fresh one, or its traceback would keep graphs alive into later tests

    return raiser


def test_a_cpu_serves_on_the_fused_kernel_with_one_lane():
    engine = Engine("cpu")
    module = engine.load(block())
    assert (engine.lanes, module.backend, module.fallback) == (1, "cpu", None)
    assert_serves(module)


@pytest.mark.parametrize(("name", "message"), [("gpu", "must be auto, cpu"), ("cuda:99", "there is no cuda:99")])
def test_an_unknown_device_is_named(name, message):
    with pytest.raises(SetupError, match=message):
        Engine(name)


@pytest.mark.parametrize(("seconds", "is_inline"), [(0, False), (60, True)])
def test_only_graphs_that_are_quick_run_on_the_event_loop(seconds, is_inline, gpu_engine, monkeypatch):
    monkeypatch.setattr(vetting, "INLINE_SECONDS", seconds)
    engine, tensors = gpu_engine(), Weights.named(TENSORS, "swiglu")
    module = engine.load(block())
    assert engine.inline_rows(module, hidden=False) == is_inline * batches.BUCKETS[-1]
    seen = [engine.inline_rows(module, hidden=True)]
    engine.load(replace(block(), load=lambda: seen.append(engine.inline_rows(module, hidden=False)) or tensors))
    assert seen == [0, 0]


def test_a_lane_that_leaves_a_core_changes_no_other_threads_count():
    engine = Engine("cpu", threads=(count := machine.cpu_count()))
    engine.cores.overlap = True
    with ThreadPoolExecutor(1) as lane, ThreadPoolExecutor(1) as other:
        for step in (partial(engine.cores.claim, is_short=True), engine.rest):
            lane.submit(step).result()
        assert [each.submit(torch.get_num_threads).result() for each in (lane, other)] == [max(1, count - 1), count]


def test_narrow_or_posted_weights_take_no_long_turn_on_the_event_loop():
    engine, narrow = Engine("cpu"), random_tensors(1, 300_000)
    assert engine.load(block(narrow)).turn_rows < 16
    assert engine.posted(Weights.named(TENSORS, "swiglu"), in_float64=False).turn_rows == 0


def test_a_gpu_serves_checked_triton_kernels_through_graphs(gpu_engine):
    engine = gpu_engine()
    engine.warm_up()
    module = engine.load(block())
    assert (engine.lanes, module.backend, module.fallback) == (2, "triton", None)
    assert module.run.graphs
    assert_serves(module)
    assert_serves(module, rows=300)


@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float32), ("auto", torch.float64)], ids=str)
def test_torch_on_a_gpu_is_staged_but_not_graphed(backend, dtype, gpu_engine):
    tensors = random_tensors(7, 9, dtype=dtype)
    module = gpu_engine(backend).load(block(tensors))
    assert (module.backend, module.fallback, type(module.run), module.run.graphs) == ("torch", None, StagedRunner, {})
    assert_serves(module, tensors)


def test_a_kernel_that_is_wrong_at_one_size_gives_way_to_torch_and_says_so(gpu_engine, spoil, caplog):
    spoil(lambda x: x * 1.01 if len(x) == 32 else x)
    module = gpu_engine().load(block())
    assert module.backend == "torch"
    assert module.fallback == "the Triton kernels failed: 32 rows of float32 are off by more than " + (
        "0.0001" if torch.cuda.is_available() else "1e-05"
    )
    assert "layer falls back" in caplog.text
    assert_serves(module, rows=32)


def test_a_wrong_graph_leaves_the_module_on_triton_and_says_so(gpu_engine, spoil):
    spoil(lambda x: x * 2 if len(x) == 4 else x)
    module = gpu_engine().load(block())
    assert module.backend == "triton"
    assert module.fallback.startswith("a CUDA graph failed")
    assert_serves(module)


@pytest.mark.parametrize("rows", [4, 32], ids=["graph", "kernel"])
def test_under_backend_triton_a_failed_check_is_fatal(rows, gpu_engine, spoil):
    spoil(lambda x: x * 2 if len(x) == rows else x)
    with pytest.raises(SetupError, match=f"layer: .* {rows} rows of .* --backend auto would fall back"):
        gpu_engine("triton").load(block())


def test_if_triton_cannot_compile_torch_serves_everything(gpu_engine, monkeypatch):
    monkeypatch.setattr(gpu, "warm_up", fail(RuntimeError("Failed to find C compiler.\nPlease specify one")))
    engine = gpu_engine()
    engine.warm_up()
    module = engine.load(block())
    assert engine.backend == module.backend == "torch"
    assert module.fallback == "the Triton kernels failed: RuntimeError: Failed to find C compiler."
    assert_serves(module)


def test_if_nothing_can_be_captured_the_server_starts_without_graphs(gpu_engine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", fail(RuntimeError("CUDA error: operation not supported")))
    module = gpu_engine().load(block())
    assert (module.backend, module.run.graphs) == ("triton", {})
    assert module.fallback == "a CUDA graph failed: RuntimeError: CUDA error: operation not supported"
    assert_serves(module)


def test_a_wrong_activation_kernel_is_found_in_warm_up(gpu_engine, monkeypatch):
    monkeypatch.setattr(gpu, "elementwise", lambda formula, x, p, factors: x)
    with pytest.raises(SetupError, match="the kernel relu is wrong in float32"):
        gpu_engine("triton").warm_up()


@pytest.mark.parametrize("scale", [1e4, 1e-4, 0, np.nan])
def test_weights_that_leave_float16s_range_are_no_fault_of_the_kernels(scale, gpu_engine):
    tensors = {name: tensor * scale for name, tensor in random_tensors(7, 9).items()}
    assert gpu_engine("triton").load(block(tensors)).fallback is None


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=["allocator", "driver", "Triton", "cuBLAS"],
)
def test_running_out_of_memory_fails_one_batch_or_one_load(error, gpu_engine, spoil):
    engine = gpu_engine()
    module = engine.load(block())
    spoil(fail(error))
    with pytest.raises(UnavailableError, match="ran out of memory for this batch"):
        engine.guard(assert_serves, module, rows=300)
    with pytest.raises(SetupError, match="ran out of memory while loading layer"):
        engine.load(block())
    assert engine.failure is None
    engine.guard(assert_serves, module)


def test_an_error_that_passes_is_not_a_failed_device_even_on_a_full_one(gpu_engine, monkeypatch):
    engine = gpu_engine()
    monkeypatch.setattr(torch.Tensor, "item", fail(RuntimeError("CUDA error: out of memory")))
    with pytest.raises(RuntimeError, match="invalid argument"):
        engine.guard(fail(RuntimeError("CUDA error: invalid argument")))
    assert engine.failure is None


def test_an_error_that_sticks_fails_the_device_and_is_no_reason_to_fall_back(gpu_engine, spoil, monkeypatch):
    engine, sticky = gpu_engine(), fail(RuntimeError("CUDA error: an illegal memory access\nCompile with …"))
    monkeypatch.setattr(torch.Tensor, "item", sticky)
    with pytest.raises(UnavailableError, match="has failed"):
        engine.guard(sticky)
    assert engine.failure == f"{engine.device} has failed: RuntimeError: CUDA error: an illegal memory access"
    spoil(sticky)
    with pytest.raises(SetupError, match="try --backend torch"):
        engine.load(block())
