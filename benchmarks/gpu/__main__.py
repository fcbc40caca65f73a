"""Tests the GPU path, tunes its tiles, and measures it beside its peers.

    python -m benchmarks.gpu [--steps tests tune kernels mixtures formats served] [--layers 576x1536] [--rows 1 64]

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
from benchmarks.gpu import formats, kernels, mixtures, served, tune
from gatedffn_kernels.gpu import launch, tiles

STEPS = ("tests", "tune", "kernels", "mixtures", "formats", "served")
LAYERS = ("576x1536", "896x4864", "4096x14336")
MIXTURES = ("2048x768x128x8", "2880x2880x32x4")
ROWS = (1, 4, 16, 64, 256, 1024, 8192)
METHOD = "Times are µs for one call on an idle GPU, with L2 flushed. Each result is checked against float64 first."
TESTS = (
    *("tests/kernel", "--ignore=tests/kernel/cpu", "--ignore=tests/kernel/gpu/test_compiled.py"),
    *("tests/service/engine", "tests/service/commands/test_measure.py", "tests/service/commands/test_check.py"),
    *("tests/service/server", "--ignore=tests/service/server/pages"),
)
PARALLEL = ("--numprocesses=auto", "--maxprocesses=12", "--dist=worksteal")  # most of their time is compiling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--layers", nargs="+", default=LAYERS, help="from the smallest to the largest")
    parser.add_argument("--mixtures", nargs="+", default=MIXTURES, help="as d_model x d_ff x experts x picks")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--tune-seconds", type=float, default=120, help="no trial begins after this long")
    parser.add_argument("--tiles", type=Path, help="where the tuned table goes; by default, over the one in use")
    parser.add_argument("--output", type=Path, default=environment.ROOT / "benchmarks/results", help="a folder")
    parser.add_argument("--load-seconds", type=int, default=2, help="for each server in each cell")
    options = parser.parse_args()
    if not launch.INTERPRETED and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    if launch.INTERPRETED and "tune" in options.steps and not options.tiles:
        parser.error("the interpreter's timings must not replace the tile table; give --tiles")
    if launch.INTERPRETED and options.output == parser.get_default("output"):
        parser.error("the interpreter's timings must not replace the results; give --output")
    device = torch.device("cpu" if launch.INTERPRETED else "cuda:0")
    name = "Triton's interpreter, whose timings mean nothing" if launch.INTERPRETED else torch.cuda.get_device_name(0)
    layers, rows, passed = options.layers, options.rows, True
    reports = {
        "kernels": lambda: f"{METHOD} {kernels.report(device, layers, rows)}",
        "mixtures": lambda: f"{METHOD} {mixtures.report(device, options.mixtures, rows)}",
        "formats": lambda: f"{METHOD} {formats.report(device, [layers[-1], options.mixtures[0]], rows)}",
        "served": lambda: served.report(device, layers, options.load_seconds),
    }

    for step in (each for each in STEPS if each in options.steps):
        began = time.monotonic()
        if step == "tests":
            passed = _tests_pass()
        elif step == "tune":
            sizes = [*layers, *options.mixtures]
            print(tune.tune(device, sizes, rows, options.tune_seconds, options.tiles or tiles.TABLE))
        elif step == "served" and not shutil.which("wrk"):
            print("Serving is skipped: wrk is not installed.")
        else:
            origin = f"From `python -m benchmarks.gpu --steps {step}`. {environment.describe('triton', 'liger-kernel')}"
            text = f"# {step.capitalize()} on {name}\n\n{origin}\n\n{reports[step]()}\n"
            options.output.mkdir(exist_ok=True)
            (options.output / f"gpu-{step}.md").write_text(text)
            print(text)
        print(f"The step {step} took {time.monotonic() - began:.0f} s.", flush=True)
    if not passed:
        sys.exit("The tests failed.")


def _tests_pass() -> bool:
    """pytest-benchmark, if it is installed, warns about xdist, and our warnings are errors."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        "-q",
        "-pno:benchmark",
        *(PARALLEL if find_spec("xdist") else ()),
        *TESTS,
    ]
    return subprocess.run(command, cwd=environment.ROOT).returncode == 0


if __name__ == "__main__":
    main()
