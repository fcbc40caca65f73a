import copy
import gc
import multiprocessing
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from math import nan

import numpy as np
import psutil
import pytest
import torch
from numba.core import event

from gatedffn_kernels import ACTIVATIONS, FusedFFN, InputError, Weights, cpu, reference
from gatedffn_kernels.arrays import to_array, to_tensor
from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = {
    "rows": lambda w: w,
    "columns": lambda w: w.T.contiguous().T,
    "gaps": lambda w: w.repeat_interleave(2, dim=1)[:, ::2],
}


def silu_weights(*sizes, dtype=torch.bfloat16, **options):
    return Weights.named(random_tensors(*sizes, biases=True, dtype=dtype, **options), "silu")


def bits(array):
    return array.tobytes()


@pytest.mark.parametrize("x_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("w_dtype", [*DTYPES, torch.int8], ids=str)
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads_nor_hidden(w_dtype, x_dtype):
    weights = (
        silu_weights(531, 1101, 130).quantized()
        if w_dtype == torch.int8
        else silu_weights(531, 1101, 130, dtype=w_dtype)
    )
    ffn, x = cpu.FFN(weights), to_array(random_rows(401, 531, dtype=x_dtype))
    y, hidden = ffn.run(x, hidden=True, threads=1)
    for got, expected in zip((y, hidden), reference.ffn(weights, to_tensor(x)), strict=True):
        assert_rows_close(to_tensor(got), expected)
    for rows, threads in [*((rows, 2) for rows in range(1, 15)), (25, 3), (193, 2), (401, 5)]:
        assert bits(ffn.run(x[-rows:], hidden=False, threads=threads)[0]) == bits(y[-rows:])


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "in place"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(64, 128, 64), (547, 1093, 77)], ids=str)
def test_weights_in_any_layout_give_the_same_right_result(sizes, dtype, layout, packed):
    tensors, x = random_tensors(*sizes, dtype=dtype), random_rows(9, sizes[0])
    weights = Weights.named({name: LAYOUTS[layout](each) for name, each in tensors.items()}, "silu")
    (y,) = cpu.FFN(weights, packed)(x, False)
    assert_rows_close(y, expected_ffn(tensors, "silu", x)[0])
    assert torch.equal(y, FusedFFN(**tensors, activation="silu")(x))


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_int8_weights_are_packed_from_either_layout(layout):
    tensors, x = random_tensors(99, 150, 70), random_rows(4, 99)
    weights = Weights.named({name: LAYOUTS[layout](each) for name, each in tensors.items()}, "silu").quantized()
    assert_rows_close(cpu.FFN(weights)(x, False)[0], reference.ffn(weights, x)[0])


def test_weights_read_in_place_may_have_different_layouts_and_a_stride_of_zero():
    tensors, x = random_tensors(70, 140), random_rows(3, 70)
    tensors |= {"w_up": LAYOUTS["columns"](tensors["w_up"]), "w_down": tensors["w_down"][:1].expand(140, 70)}
    ffn = cpu.FFN(Weights.named(tensors, "silu"), packed=False)
    assert_rows_close(ffn(x, False)[0], expected_ffn(tensors, "silu", x)[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nothing_of_an_earlier_call_is_left_in_the_padding(dtype):
    weights, x = silu_weights(21, 37), random_rows(3, 21, dtype=dtype)
    ffn = cpu.FFN(weights)
    cpu.FFN(silu_weights(22, 38))(torch.full((3, 22), nan, dtype=dtype), False)
    for nbytes in range(64, 4096, 16):  # and whichever freed memory the next call may be given
        np.full(nbytes, 0xFF, np.uint8)
    assert_rows_close(ffn(x, False)[0], reference.ffn(weights, x)[0])


def test_callers_on_several_threads_get_their_own_results():
    weights = silu_weights(256, 1024)
    ffn, inputs = cpu.FFN(weights), [random_rows(1 + 3 * seed, 256, seed=seed) for seed in range(4)]

    def results(x):
        return {bits(ffn.run(to_array(x), False, threads=2)[0]) for _ in range(50)}

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, (result,) in zip(inputs, pool.map(results, inputs), strict=True):
            y = torch.frombuffer(bytearray(result), dtype=torch.float32).view(x.shape)
            assert_rows_close(y, reference.ffn(weights, x)[0])


def test_released_threads_end_and_come_back_when_needed():
    ffn, x, process = cpu.FFN(silu_weights(256, 1024)), to_array(random_rows(8, 256)), psutil.Process()

    def threads_started():
        before = {each.id for each in process.threads()}
        ffn.run(x, False, threads=3)
        return {each.id for each in process.threads()} - before

    with ThreadPoolExecutor(1) as caller:
        assert len(caller.submit(threads_started).result()) == 2
        assert not caller.submit(threads_started).result()
        caller.submit(cpu.release_threads).result()
        assert len(caller.submit(threads_started).result()) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_on_threads_of_its_own():
    weights, x = silu_weights(256, 1024), random_rows(8, 256)
    ffn, expected = cpu.FFN(weights), reference.ffn(weights, x)[0]

    def check():
        assert_rows_close(to_tensor(ffn.run(to_array(x), False, threads=2)[0]), expected)

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
    check()


def test_read_only_rows_are_taken_as_they_are():
    weights, x = silu_weights(8, 8), random_rows(2, 8)
    frozen = np.frombuffer(b"four" + bits(to_array(x)), np.float32, offset=4).reshape(2, 8)
    assert_rows_close(to_tensor(cpu.FFN(weights).run(frozen, False)[0]), reference.ffn(weights, x)[0])


@pytest.mark.parametrize("x", [np.ones((2, 7), np.float32), np.ones((2, 8)), np.ones(8, np.float32)])
def test_rows_that_do_not_fit_raise_before_they_are_read(x):
    with pytest.raises(InputError, match=r"must be float32, float16 or bfloat16 \[rows, 8\]"):
        cpu.FFN(silu_weights(8, 8)).run(x, False)


def test_nothing_is_compiled_for_a_new_shape_dtype_or_activation():
    cpu.warm_up()
    cpu.FFN(silu_weights(4, 8))
    with event.install_recorder("numba:compiler_lock") as compilations:
        for index, activation in enumerate(each for each in ACTIVATIONS if each.name != "prelu"):
            for dtype in DTYPES:
                x = random_rows(1 + 23 * index, 5 + index, dtype=dtype)
                FusedFFN(**random_tensors(5 + index, 70, dtype=dtype), activation=activation.name).with_hidden(x)
                cpu.elementwise(activation.derivative, x, torch.ones((), dtype=torch.float64), [x] * (index % 3))
    assert not compilations.buffer


def test_the_given_tensors_are_not_kept():
    weights = silu_weights(8, 8)
    watched = [
        weakref.ref(each) for role in (weights.gate, weights.up, weights.down) for each in (role.weight, role.bias)
    ]
    x = random_rows(2, 8)
    ffn, expected = cpu.FFN(weights), reference.ffn(weights, x)[0]
    weights.up.weight.fill_(nan)
    del weights
    assert not any(each() is not None for each in watched)
    assert_rows_close(ffn(x, False)[0], expected)


def test_scratch_memory_does_not_grow_with_the_rows():
    ffn, x = cpu.FFN(silu_weights(4, 1024, 1)), to_array(random_rows(20_000, 4))
    tracemalloc.start()
    ffn.run(x, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20  # hidden for every row would take 80 MB


def test_rows_past_two_to_the_31_elements_are_reached(tmp_path):
    weights, x = silu_weights(8, 8), random_rows(2, 8)
    sparse = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2, 2**31 + 8))[:, :8]
    sparse[:] = x
    assert_rows_close(to_tensor(cpu.FFN(weights).run(sparse, False)[0]), reference.ffn(weights, x)[0])


def test_a_deep_copy_outlives_the_original_and_pickling_raises():
    weights, x = silu_weights(8, 8), random_rows(2, 8)
    ffn = copy.deepcopy(FusedFFN(weights))
    gc.collect()
    assert_rows_close(ffn(x), reference.ffn(weights, x)[0])
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(ffn.kernel)
