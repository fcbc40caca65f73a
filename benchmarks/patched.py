"""`gatedffn` with something else in its engines.

python -m benchmarks.patched eager serve … --backend torch    a model's own eager torch
python -m benchmarks.patched stand-in serve …                 a device that only waits
"""

import runpy
import sys
import time

H100_SECONDS = 65e-6  # a small batch's trip to the GPU and back, on 576×1536


def use_eager_torch() -> None:
    """`--backend torch` widens the weights to float32 for accuracy, so alone it would be too easy to beat."""
    from gatedffn.commands.measure import TorchFFN
    from gatedffn_kernels import Weights, eager

    class ModelFFN:
        def __init__(self, weights: Weights) -> None:
            self.nbytes, self.dtype = weights.nbytes, weights.up.weight.dtype
            self.ffn = TorchFFN(weights, self.dtype)

        def __call__(self, x, hidden):
            return (self.ffn(x.to(self.dtype)).to(x.dtype),)

    eager.FFN = ModelFFN


def use_stand_in() -> None:
    """It returns its input, so it serves only modules whose output is as wide."""
    from gatedffn_kernels import cpu

    def run(kernel, x, hidden, threads=None):
        time.sleep(H100_SECONDS)
        return (x,)

    cpu.FFN.run = run


if __name__ == "__main__":
    kind = sys.argv.pop(1)
    if sys.argv[1] == "gatedffn.engine":
        {"eager": use_eager_torch, "stand-in": use_stand_in}[kind]()
        runpy.run_module("gatedffn.engine", run_name="__main__")
    from gatedffn import cli
    from gatedffn.supervisor import children

    children.ENGINE_COMMAND = [sys.executable, "-m", "benchmarks.patched", kind, "gatedffn.engine"]
    cli.main()
