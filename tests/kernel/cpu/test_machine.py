"""The kernels as other CPUs get them. numba picks its target once, so each runs the tests again in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gatedffn_kernels.cpu import machine

pytestmark = pytest.mark.slow

KERNEL_TESTS = Path(__file__).parents[1]
FLOATS = ["test_ffn.py", "test_elementwise.py", "cpu/test_fused_ffn.py", "cpu/test_pointwise.py", "cpu/test_rowwise.py"]
QUANTIZED = ["cpu/test_codes.py"]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}

LANES_THEN_PYTEST = """
import sys, pytest
from gatedffn_kernels.cpu import machine
print(machine.LANES, "lanes")
sys.exit(pytest.main(sys.argv[1:]))
"""
AVX_512_SIZES = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location({machine.__name__!r}, {machine.__file__!r})
sys.modules[spec.name] = machine = importlib.util.module_from_spec(spec)
spec.loader.exec_module(machine)
vars(machine).update(FEATURES="split", LANES=16, TILE_REGISTERS=4, PANEL=64, PAIRS_PANELS=False)
"""


def assert_tests_pass(files, environment, lanes, prelude=""):
    chosen = ["-q", "-x", "-p", "no:cacheprovider", "-k", "cpu and not float64 and not tails and not huge_pages"]
    done = subprocess.run(
        [sys.executable, "-c", prelude + LANES_THEN_PYTEST, *chosen, *(KERNEL_TESTS / each for each in files)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert done.stdout.startswith(f"{lanes} lanes")


@pytest.mark.skipif(machine.LANES != 16, reason="this CPU has no AVX-512 to turn off")
def test_avx2_passes_the_same_tests():
    assert_tests_pass(FLOATS + QUANTIZED, AVX2, lanes=8)


def test_a_generic_cpu_passes_the_same_tests():
    assert_tests_pass(FLOATS + QUANTIZED, GENERIC, lanes=4)


@pytest.mark.skipif(machine.INTEGER_BYTES != 32, reason="this CPU has AVX-512 itself, or no AVX2")
def test_the_layout_of_avx_512_is_right_when_llvm_splits_its_vectors():
    assert_tests_pass(QUANTIZED, AVX2, lanes=16, prelude=AVX_512_SIZES)
