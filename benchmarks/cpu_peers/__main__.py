"""Mixtures and quantised weights on the CPU, beside llama.cpp, kt-kernel, grouped_mm and ONNX Runtime.

    python -m benchmarks.cpu_peers [--layers 2048x768x128/8 4096x14336] [--formats int4] [--rows 1 24] [--peers llama]

The first run installs the peers in an environment of their own, and builds llama.cpp with CMake.
"""

import argparse
import os
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

import torch

from benchmarks.cpu_peers.layer import Layer
from benchmarks.environment import CPU_PEERS, NO_TELEMETRY

LAYERS = ("2048x1024x64/8", "2048x1408x64/6", "2048x6144")  # OLMoE, DeepSeek-V2-Lite and Qwen3-1.7B
ROWS = (1, 4, 24, 300)
PEERS = ("llama.cpp", "kt-kernel", "grouped_mm", "onnx")
LEGEND = """\
Each cell is ms for one call on {threads} threads, with the worst row's error in brackets. The error is against \
float64 on the weights as that contender holds them, so it leaves out the cost of quantising. Rows are \
bfloat16 unless the title says otherwise; llama.cpp takes and gives them as float32. Each call has new expert ids, \
or another copy of a dense layer, so the weights come from main memory. kt-kernel's caller spins on a core, so \
it runs on one thread fewer and is credited as if it scaled perfectly. The contenders take turns. The last column \
is the stored bytes of the experts that a call touches, over our time, as a share of the rate at which torch \
read memory between those turns."""


def main() -> None:
    os.environ.update(NO_TELEMETRY)
    if find_spec("kt_kernel") is None:
        python = str(CPU_PEERS.python())
        os.execv(python, [python, "-m", "benchmarks.cpu_peers", *sys.argv[1:]])
    tables = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # kt-kernel prints from C++

    from benchmarks.cpu_peers.comparison import FORMATS, compare
    from benchmarks.cpu_peers.llama_cpp import PACKAGE

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", type=Layer.parse, metavar="D_MODELxD_FF[xEXPERTS/TOP_K]")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--peers", nargs="*", default=PEERS, help=f"the starts of names among {', '.join(PEERS)}")
    with redirect_stdout(tables), torch.inference_mode():
        options = parser.parse_args()
        print(LEGEND.format(threads=torch.get_num_threads()), f"llama.cpp is built from `{PACKAGE}`.", flush=True)
        for layer in options.layers or map(Layer.parse, LAYERS):
            for text in compare(layer, options.formats, options.rows, options.peers):
                print(f"\n{text}", flush=True)


if __name__ == "__main__":
    main()
