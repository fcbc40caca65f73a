"""Tests the GPU path, tunes its tiles, and measures it beside its peers.

    python -m benchmarks.gpu [--steps tests tune kernels served] [--layers 576x1536] [--rows 1 64]

It uses what benchmarks/requirements-gpu.txt lists, if that is installed, and serving needs wrk. With TRITON_INTERPRET=1
and tiny layers it runs on a CPU, which proves this program and measures nothing.
"""

import argparse
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import environment
from benchmarks.gpu import kernels, served, tune
from gatedffn_kernels.gpu import launch, tiles

STEPS = ("tests", "tune", "kernels", "served")
LAYERS = ("576x1536", "896x4864", "4096x14336")
ROWS = (1, 16, 64, 256, 1024, 8192)
TESTS = (
    *("tests/kernel", "--ignore=tests/kernel/cpu", "--ignore=tests/kernel/gpu/test_compiled.py"),
    *("tests/service/engine", "tests/service/commands/test_measure.py", "tests/service/commands/test_check.py"),
    *("tests/service/server", "--ignore=tests/service/server/test_pages.py"),
)
PARALLEL = ("--numprocesses=auto", "--maxprocesses=12", "--dist=worksteal")  # most of their time is compiling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--layers", nargs="+", default=LAYERS, help="from the smallest to the largest")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--tune-seconds", type=float, default=120, help="no trial begins after this long")
    parser.add_argument("--tiles", type=Path, help="where the tuned table goes; by default, over the one in use")
    parser.add_argument("--output", type=Path, default=environment.ROOT / "gpu-results.md")
    parser.add_argument("--load-seconds", type=int, default=2, help="for each server in each cell")
    options = parser.parse_args()
    if not launch.INTERPRETED and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    if launch.INTERPRETED and "tune" in options.steps and not options.tiles:
        parser.error("the interpreter's timings must not replace the tile table; give --tiles")
    device = torch.device("cpu" if launch.INTERPRETED else "cuda:0")
    name = "Triton's interpreter, whose timings mean nothing" if launch.INTERPRETED else torch.cuda.get_device_name(0)
    sections = [f"# On {name}", environment.describe("triton", "liger-kernel")]
    passed = True

    for step in (each for each in STEPS if each in options.steps):
        began = time.monotonic()
        if step == "tests":
            passed = _tests_pass()
            text = "Passed." if passed else "FAILED. Each answer below is still checked against float64."
        elif step == "tune":
            text = tune.tune(device, options.layers, options.rows, options.tune_seconds, options.tiles or tiles.TABLE)
        elif step == "kernels":
            text = kernels.report(device, options.layers, options.rows)
        elif shutil.which("wrk"):
            text = served.report(device, options.layers, options.load_seconds)
        else:
            text = "Skipped: wrk is not installed."
        sections.append(f"## {step.capitalize()} ({time.monotonic() - began:.0f} s)\n\n{text}")
        print(sections[-1], flush=True)
        options.output.write_text("\n\n".join(sections) + "\n")
    if not passed:
        sys.exit("The tests failed.")


def _tests_pass() -> bool:
    command = [sys.executable, "-P", "-m", "pytest", "-q", *(PARALLEL if find_spec("xdist") else ()), *TESTS]
    return subprocess.run(command, cwd=environment.ROOT).returncode == 0


if __name__ == "__main__":
    main()
