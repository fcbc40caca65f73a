"""The kernels as other CPUs get them. numba picks its target once, so each runs the tests again in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gatedffn_kernels.cpu import machine

KERNEL_TESTS = Path(__file__).parents[1]
SUITE = ["test_ffn.py", "test_elementwise.py", "cpu/test_fused_ffn.py", "cpu/test_pointwise.py", "cpu/test_rowwise.py"]
LANES_THEN_PYTEST = """
import sys, pytest
from gatedffn_kernels.cpu import machine
print(machine.LANES, "lanes")
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("name", "features", "lanes"),
    [("haswell", "+avx,+avx2,+fma,+f16c", 8), ("generic", "", 4)],
    ids=["avx2", "generic"],
)
def test_narrower_vectors_pass_the_same_tests(name, features, lanes):
    if lanes == 8 and "+avx2" not in machine.FEATURES:
        pytest.skip("this CPU has no AVX2")
    chosen = ["-q", "-x", "-p", "no:cacheprovider", "-k", "cpu and not float64 and not tails and not huge_pages"]
    done = subprocess.run(
        [sys.executable, "-c", LANES_THEN_PYTEST, *chosen, *(KERNEL_TESTS / each for each in SUITE)],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert done.stdout.startswith(f"{lanes} lanes")
