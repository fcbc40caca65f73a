"""What only the real compiler can tell: the interpreter accepts illegal tiles, and never runs out of anything."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gatedffn_kernels import ACTIVATIONS
from gatedffn_kernels.gpu.tiles import read_table

# The most that one block may use, from the CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
ARCHS = sorted({tile.arch for tile in read_table()})
MATRIX_INSTRUCTION = {90: "wgmma.mma_async", 100: "tcgen05.mma"}
TENSOR_MEMORY_COLUMNS = 512
REPORTS = [(90, "compilations"), (90, "variants"), *((arch, "tiles") for arch in ARCHS)]


def compile_offline(arch, report):
    command = [sys.executable, Path(__file__).with_name("offline.py"), str(arch), report]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def reports():
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return {key: threads.submit(compile_offline, *key) for key in REPORTS}


def uses(kernel, instruction):
    return any(each.startswith(instruction) for each in kernel["instructions"])


def assert_fit(kernels, arch):
    assert kernels
    for kernel in kernels:
        which = f"{kernel['case']} with {kernel['tile']}"
        assert kernel["shared"] <= SHARED_KIB[arch] * 1024, which
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, which
        assert kernel["spilled"] == 0, which
        assert uses(kernel, MATRIX_INSTRUCTION.get(arch, "mma.sync")), which
        assert uses(kernel, "cp.async.bulk.tensor" if kernel["tile"]["tma"] else "cp.async.cg"), which
        assert not any("tf32" in each for each in kernel["instructions"]), which
        flushes_subnormals = any(re.match(r"(mul|fma|sub|cvt)\S*\.ftz", each) for each in kernel["instructions"])
        assert not flushes_subnormals, which


@pytest.mark.parametrize("arch", ARCHS)
def test_every_tile_fits_without_spills_on_tensor_cores_with_asynchronous_loads(arch, reports):
    assert_fit(reports[arch, "tiles"].result(), arch)


def test_every_activation_format_and_dtype_fits_without_spills(reports):
    assert_fit(reports[90, "variants"].result(), 90)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "report"), [(100, "variants"), (120, "tiles")])  # 120 has an unknown GPU's tiles
def test_blackwell_fits_too(arch, report):
    assert_fit(compile_offline(arch, report), arch)


def test_no_product_that_reads_registers_runs_on_into_the_next_step(reports):
    """ptxas gives those registers to the next step, and on an H100 the sums were then wrong in some runs."""
    kernels = reports[90, "tiles"].result() + reports[90, "variants"].result()
    assert {(each["reads_registers"], each["runs_on"]) for each in kernels} == {(0, 0), (0, 1), (1, 0)}


def test_a_new_row_count_or_alignment_compiles_nothing(reports):
    found = reports[90, "compilations"].result()
    assert found["first call"] > 0
    assert found["other row counts"] == 0


def test_a_mixture_compiles_nothing_for_a_new_number_of_rows_or_picks(reports):
    found = reports[90, "compilations"].result()
    assert found["first routing"] > 0
    assert found["other routings"] == 0


def test_the_kernel_after_cublas_is_compiled_ahead_and_moves_16_bytes_at_a_time(reports):
    found = reports[90, "compilations"].result()
    assert found["other row counts on cuBLAS"] == 0
    assert found["after cuBLAS"]["spilled"] == 0
    accesses = [each for each in found["after cuBLAS"]["instructions"] if each.startswith(("ld.global", "st.global"))]
    assert accesses == ["ld.global.v4.b32", "st.global.v4.b32"]


def test_warm_up_leaves_no_elementwise_kernel_to_compile(reports):
    found = reports[90, "compilations"].result()
    assert found["warm-up"] == 3 * len({formula for each in ACTIVATIONS for formula in (each.value, each.derivative)})
    assert found["elementwise calls"] == 0
    assert uses(found["last elementwise kernel"], "ld.global.v4")
