"""Every tile and path of the Triton FFN against float64: in the interpreter, or on the GPU if there is one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from gatedffn_kernels import ACTIVATIONS, FusedFFN, Weights, activate, reference
from gatedffn_kernels.gpu import FFN, dense_kernels, launch, pointwise
from gatedffn_kernels.gpu.dense import Plan
from gatedffn_kernels.gpu.packing import PackedWeights, padded
from gatedffn_kernels.spec import QUANTIZED_FORMATS, Clamps
from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors
from support.tiles import DEVICE, OPERANDS, gpu_with, name_of, random_weights, tiles_of

TILES = tiles_of("up", "down")
DIRECT = [tile for tile in TILES if tile.product == "direct"]
ALL_CUBLAS = gpu_with(DIRECT[0]._replace(cublas=1))

interpreted = pytest.mark.skipif(not launch.INTERPRETED, reason="reaches into the interpreter")


def on_device(tensors):
    return Weights.named(tensors, "silu").to(DEVICE)


@pytest.mark.parametrize("tile", TILES, ids=name_of)
def test_every_tile_is_right_at_ragged_edges_and_when_split(tile):
    dtype, format = OPERANDS[tile.product]
    weights = random_weights(150, 70, 130, format=format, biases=True)
    x = random_rows(tile.block_m + 3, 150, dtype=dtype).to(DEVICE)
    expected_y, expected_hidden = (each.cpu() for each in reference.ffn(weights, x))
    # Of 3 splits, the last has nothing to add.
    whole, split = (Plan(PackedWeights.of(weights), dtype, 3, tile, tile, splits) for splits in (1, 3))
    with launch.on(DEVICE):
        h = whole.project_up(padded(x))
        assert_rows_close(h[:, :70], expected_hidden)
        for plan in (whole, split):
            assert_rows_close(plan.project_down(h)[:, :130], expected_y)


@pytest.mark.parametrize("gpu", [None, ALL_CUBLAS], ids=["epilogue", "after cuBLAS"])
@pytest.mark.parametrize("clamps", [Clamps(0.5, "gate", 1), Clamps(0.25, "activation")], ids=str)
def test_clamps_are_applied(clamps, gpu):
    weights, x = random_weights(20, 30, format="float16", clamps=clamps), random_rows(3, 20).half().to(DEVICE)
    for got, expected in zip(FFN(weights, gpu)(x, True), reference.ffn(weights, x), strict=True):
        assert_rows_close(got, expected.cpu())


def test_tiles_in_more_than_one_group_are_each_computed():
    tile = DIRECT[0]
    tensors, x = random_tensors(8, 70, 70, dtype=torch.bfloat16), random_rows(10 * tile.block_m + 1, 8).bfloat16()
    (y,) = FFN(on_device(tensors), gpu_with(tile))(x.to(DEVICE), False)
    assert_rows_close(y, expected_ffn(tensors, "silu", x)[0])


@pytest.mark.parametrize("biases", [False, True])
def test_cublas_takes_the_projections_that_the_table_gives_it_unless_they_have_a_bias(biases):
    tensors, x = random_tensors(20, 30, biases=biases, dtype=torch.float16), random_rows(40, 20).half()
    ffn = FFN(on_device(tensors), ALL_CUBLAS)
    plan = Plan(ffn.weights, x.dtype, 1, *ffn.choose(64, x.dtype))
    assert (plan.up is None) == (plan.down is None) == (not biases)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        (y,) = ffn(x.to(DEVICE), False)
    assert y.dtype == torch.float16
    assert_rows_close(y, expected_ffn(tensors, "silu", x)[0])


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
def test_a_product_from_cublas_is_activated_column_by_column(gated):
    tensors, alpha = random_tensors(20, 1100, gated=gated, dtype=torch.bfloat16), random_rows(1100, seed=2)
    x = random_rows(3, 20).bfloat16()
    outputs = FFN(Weights.named(tensors, "prelu", alpha).to(DEVICE), ALL_CUBLAS)(x.to(DEVICE), True)
    for got, expected in zip(outputs, expected_ffn(tensors, "prelu", x, alpha), strict=True):
        assert_rows_close(got, expected)


def test_a_product_that_overflows_in_cublas_is_not_hidden_by_the_activation():
    weights = Weights.named({"w_up": torch.full((1, 1), -300.0).half(), "w_down": torch.ones(1, 1).half()}, "tanh")
    (y,) = FFN(weights.to(DEVICE), ALL_CUBLAS)(torch.full((1, 1), 300.0, device=DEVICE).half(), False)
    assert not y.isfinite().any()


def test_cublas_starts_up_in_the_first_call_and_so_never_in_a_capture(monkeypatch):
    gpu = gpu_with(DIRECT[0], DIRECT[-1]._replace(cublas=1))
    ffn, products = FFN(on_device(random_tensors(8, 80, dtype=torch.float16)), gpu), []
    monkeypatch.setattr(torch, "mm", lambda *_, out: products.append(out) or out)
    ffn(torch.ones(1, 8, dtype=torch.float16, device=DEVICE), False)
    assert products


def test_tma_reads_a_lone_row_whatever_stride_torch_gave_it():
    tile = next((tile for tile in TILES if tile.tma == 2 and tile.product == "8bit"), None) or pytest.skip("needs TMA")
    weights = on_device(random_tensors(64, 64, dtype=torch.bfloat16)).quantized()
    x = random_rows(64, 1).bfloat16().to(DEVICE).T
    assert (x.is_contiguous(), x.stride()) == (True, (1, 1))
    assert_rows_close(FFN(weights, gpu_with(tile))(x, False)[0], reference.ffn(weights, x)[0].cpu())


def test_a_bias_on_one_of_gate_and_up_stays_with_it():
    tensors, x = random_tensors(5, 9, biases=True), random_rows(2, 5)
    del tensors["b_up"]
    assert_rows_close(FFN(on_device(tensors))(x.to(DEVICE), False)[0], expected_ffn(tensors, "silu", x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_all_24_bits_of_float32_pass_through_an_identity(dtype):
    eye = torch.eye(64, dtype=dtype, device=DEVICE)
    x = (random_rows(16, 64).abs() * torch.logspace(-20, 20, 64)).to(DEVICE)
    y = FusedFFN(w_up=eye, w_down=eye, activation="relu", backend="triton")(x)
    torch.testing.assert_close(y, x, rtol=2**-23, atol=0)


def test_float16_rows_on_wider_weights_may_have_hidden_values_past_float16s_range():
    w_up, w_down = (torch.full((1, 1), each, dtype=torch.bfloat16, device=DEVICE) for each in (2.0**20, 2.0**-18))
    ffn = FusedFFN(w_up=w_up, w_down=w_down, activation="relu", backend="triton")
    assert ffn(torch.ones(1, dtype=torch.float16, device=DEVICE)).item() == 4


def test_rows_at_an_odd_address_are_read_rightly():
    tensors = random_tensors(64, 64, dtype=torch.bfloat16)
    x = random_rows(1 + 200 * 64, dtype=torch.bfloat16).to(DEVICE)[1:].view(200, 64)
    assert_rows_close(FFN(on_device(tensors))(x, False)[0], expected_ffn(tensors, "silu", x)[0])


def test_threads_may_call_at_once():
    tensors = random_tensors(20, 150, dtype=torch.bfloat16)
    ffn, xs = FFN(on_device(tensors)), [random_rows(1 + 9 * n, 20, seed=n) for n in range(6)]
    with ThreadPoolExecutor(3) as threads:
        for x, (y,) in zip(xs, threads.map(lambda x: ffn(x.to(DEVICE), False), xs), strict=True):
            assert_rows_close(y, expected_ffn(tensors, "silu", x)[0])


@pytest.fixture
def last_program_only(monkeypatch):
    """Tensors of 2³¹ elements cost nothing while their pages are untouched, so only a grid's last program runs."""
    if not launch.INTERPRETED:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(DEVICE)[0] < 14 << 30:
            pytest.skip("needs 14 GiB on the GPU")
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    run = InterpretedFunction.run

    def run_last(kernel, *arguments, grid, **options):
        def jump(*_):
            interpreter_builder.grid_dim = (*grid, 1, 1)[:3]
            interpreter_builder.grid_idx = (grid[0] - 1, 0, 0)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", jump)
        return run(kernel, *arguments, grid=(1,), **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_last)


@pytest.mark.usefixtures("last_program_only")
def test_rows_past_2_to_the_31_elements_are_reached():
    tensors, last = random_tensors(64, 64, gated=False, dtype=torch.bfloat16), random_rows(3, 64).bfloat16()
    x = torch.empty(2**25 + 3, 64, dtype=torch.bfloat16, device=DEVICE)
    x[-3:] = last
    (y,) = FFN(on_device(tensors), gpu_with(DIRECT[0]))(x, False)
    assert_rows_close(y[-3:], expected_ffn(tensors, "silu", last)[0])


@pytest.mark.usefixtures("last_program_only")
def test_activations_past_2_to_the_31_elements_are_reached():
    x = torch.empty(2**31 + 3, dtype=torch.bfloat16, device=DEVICE)
    x[-3:] = torch.tensor([-1, 2, 3])
    assert activate("reglu", x, x, backend="triton")[-3:].tolist() == [0, 4, 9]


@interpreted
def test_kernels_launch_with_their_tensors_device_current(monkeypatch):
    current, seen = [], []
    monkeypatch.setattr(launch, "on", lambda device: nullcontext(current.append(device)))
    for kernel in (dense_kernels.project, pointwise.pointwise):
        monkeypatch.setattr(kernel, "run", lambda *_, **__: seen.append(current[-1]))
    FFN(on_device(random_tensors(4, 4)))(torch.ones(1, 4), False)
    pointwise.elementwise(ACTIVATIONS[0].value, torch.ones(1, device="meta"), torch.zeros(()), ())
    assert seen[-3:] == [torch.device("cpu"), torch.device("cpu"), torch.device("meta")]


def test_the_interpreter_multiplies_and_rounds_bfloat16_outside_pytest():
    program = """
import torch
from gatedffn_kernels import FusedFFN
w_up, w_down = torch.tensor([[3.0], [2**-7]]).bfloat16(), torch.ones(1, 1).bfloat16()
print(FusedFFN(w_up=w_up, w_down=w_down, activation="relu", backend="triton")(torch.tensor([1, 1.5]).bfloat16()).item())
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"})
    assert float(output) == 3 + 2**-6  # 3 + 0.75·2⁻⁶, rounded up


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 100, 2000])
def test_a_caller_can_capture_a_call_in_a_graph(rows):
    tensors, x = random_tensors(570, 2100, dtype=torch.bfloat16), random_rows(rows, 570).bfloat16()
    ffn, static = FusedFFN(on_device(tensors)), torch.zeros_like(x, device=DEVICE)
    ffn(static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ffn(static)
    static.copy_(x)
    graph.replay()
    assert_rows_close(y, expected_ffn(tensors, "silu", x)[0])


@pytest.mark.gpu
def test_a_caller_can_capture_an_activation_in_a_graph():
    x = torch.zeros(3, device=DEVICE)
    activate("leaky_relu", x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = activate("leaky_relu", x, alpha=0.5)
    x.copy_(torch.tensor([-4, 0, 4]))
    graph.replay()
    assert y.tolist() == [-2, 0, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "float16", "float32", *QUANTIZED_FORMATS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_deep_layer_is_accurate_and_gives_the_same_bits_every_time(dtype, format):
    """A race shows only on a busy GPU, and not in every run."""
    weights = random_weights(2048, 8192, format=format)
    ffn = FusedFFN(weights)
    for rows in (16, 32, 50, 128, 300, 2000):
        x = random_rows(rows, 2048, dtype=dtype).to(DEVICE)
        y = ffn(x)
        assert_rows_close(y, reference.ffn(weights, x)[0].cpu())
        assert all(torch.equal(each, y) for each in [ffn(x) for _ in range(50)])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_the_second_gpu_are_computed_there():
    tensors, x = random_tensors(70, 90), random_rows(3, 70)
    y = FusedFFN(on_device(tensors).to(torch.device("cuda:1")))(x.to("cuda:1"))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert_rows_close(y, expected_ffn(tensors, "silu", x)[0])
