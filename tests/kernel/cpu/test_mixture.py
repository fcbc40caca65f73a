import gc
import tracemalloc
from math import nan

import numpy as np
import pytest
import torch

from gatedffn_kernels import InputError, Weights, cpu, reference
from gatedffn_kernels.arrays import to_array
from gatedffn_kernels.spec import NO_CLAMPS, Clamps
from support.maths import assert_rows_close, random_rows, random_tensors

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def mixture(experts, *sizes, activation="silu", clamps=NO_CLAMPS, **options):
    each = [random_tensors(*sizes, biases=True, dtype=torch.bfloat16, seed=seed, **options) for seed in range(experts)]
    tensors = {name: torch.stack([one[name] for one in each]) for name in each[0]}
    return Weights.named(tensors, activation, clamps=clamps, stacked=True)


def routes(rows, k, experts):
    """With skipped slots and repeats."""
    slots = torch.randint(-1, experts, (rows, k), generator=torch.Generator().manual_seed(3), dtype=torch.int32)
    return slots, random_rows(rows, k, seed=4).abs()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["bfloat16", "fp8", "int4"])
@pytest.mark.parametrize("experts", [2, 40], ids=["experts longer than a chunk", "many experts in a chunk"])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(experts, format, dtype):
    weights = mixture(experts, 147, 170, 275)
    weights = weights if format == "bfloat16" else weights.quantized(format)
    kernel, x, (slots, factors) = cpu.Experts(weights), random_rows(230, 147, dtype=dtype), routes(230, 3, experts)
    y = kernel(x, slots, factors)
    assert_rows_close(y, reference.experts(weights, x, slots, factors))
    for rows, threads in [(1, 1), (2, 2), (5, 2), (13, 3), (70, 2), (230, 5)]:
        again = kernel.run(*(to_array(each[-rows:]) for each in (x, slots, factors)), threads)
        assert again.tobytes() == to_array(y[-rows:]).tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("routing_on_input", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu2", "gated": False},
        {"activation": "swish", "clamps": Clamps(1.5, up_offset=1)},
        {"clamps": Clamps(0.5, "activation")},
    ],
    ids=["ungated", "clamped gate", "clamped activation"],
)
def test_each_kind_of_expert_is_right(options, routing_on_input, dtype):
    weights = mixture(5, 64, 96, **options).as_part(5, routing_on_input=routing_on_input)
    x, (slots, factors) = random_rows(11, 64, dtype=dtype), routes(11, 2, 5)
    assert_rows_close(cpu.Experts(weights)(x, slots, factors), reference.experts(weights, x, slots, factors))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_skipped_slot_adds_nothing_whatever_its_weight_or_row(dtype):
    kernel, x = cpu.Experts(mixture(3, 8, 8)), torch.full((4, 8), nan, dtype=dtype)
    y = kernel(x, torch.full((4, 2), -1, dtype=torch.int32), torch.full((4, 2), nan))
    assert torch.equal(y, torch.zeros_like(x))


def test_a_row_of_nan_changes_no_other():
    weights, x, (slots, factors) = mixture(2, 33, 21).quantized("int4"), random_rows(9, 33).bfloat16(), routes(9, 4, 2)
    x[4, 7], slots[4, 0] = nan, 1
    y, others = cpu.Experts(weights)(x, slots, factors), torch.arange(9) != 4
    assert y[4].isnan().all()
    assert_rows_close(y[others], reference.experts(weights, x, slots, factors)[others])


def test_one_expert_is_a_dense_kernel_that_copies_no_weights_and_outlives_the_mixture():
    weights, x = mixture(4, 256, 256).quantized("int4"), random_rows(7, 256)
    kernel = cpu.Experts(weights)
    tracemalloc.start()
    expert = kernel.expert(2)
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del kernel
    gc.collect()
    assert allocated < weights.nbytes / 100
    for got, expected in zip(expert(x, True), reference.ffn(weights.expert(2), x), strict=True):
        assert_rows_close(got, expected)


@pytest.mark.parametrize(
    ("slots", "factors", "message"),
    [
        (np.int32([[0, 3]]), np.float32([[1, 1]]), "from 0 to 3, but must be −1 to 2"),
        (np.int32([[-2, 0]]), np.float32([[1, 1]]), "from -2 to 0"),
        (np.int32([[0], [0]]), np.float32([[1], [1]]), r"both must be \[1, k\]"),
        (np.int32([[0, 1]]), np.float32([[1]]), r"both must be \[1, k\]"),
        (np.int64([[0]]), np.float32([[1]]), "not int32 and float32"),
        (np.int32([[0]]), np.float64([[1]]), "not int32 and float32"),
    ],
)
def test_routes_that_do_not_fit_raise_before_any_weights_are_read(slots, factors, message):
    with pytest.raises(InputError, match=message):
        cpu.Experts(mixture(3, 8, 8)).run(np.ones((1, 8), np.float32), slots, factors)


@pytest.mark.parametrize("slot", [-1, 3])
def test_an_expert_that_is_not_held_raises(slot):
    with pytest.raises(InputError, match="must be 0 to 2"):
        cpu.Experts(mixture(3, 8, 8)).expert(slot)
