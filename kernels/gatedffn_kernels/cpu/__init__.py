"""The fused CPU back end: loops in numba around explicit LLVM vectors, on torch's OpenMP threads.

ffn          the kernels that callers hold, dense and mixture
forward      the loop over chunks of rows, dense or mixture; start here
stages       the tasks of one chunk, and the epilogue
plan         the routines and scratch memory for one set of weights
matmul       the loops over one panel's blocks and tiles
microkernel  one tile of a matrix product, in registers
codes        how each weight format is decoded
packing      how weights are laid out
transpose    the inner loops of packing
routing      a mixture's pairs of a row and an expert
rows         rows in the form that the microkernel takes
pointwise    activations and derivatives alone
rowwise      softmax and its gradient
matrices     memory as compiled code sees it, in any float dtype
dtypes       conversions to and from float32
vectors      the formulas, traced into vector instructions
instructions LLVM types and patterns that the rest share
threads      tasks shared among threads
machine      the vector width and tile size for this CPU
compiler     numba's options and its cache on disk
"""

import torch

from gatedffn_kernels.cpu import pointwise, rowwise
from gatedffn_kernels.cpu.dtypes import DTYPES
from gatedffn_kernels.cpu.ffn import FFN, Experts, unsupported
from gatedffn_kernels.cpu.pointwise import elementwise
from gatedffn_kernels.cpu.rowwise import softmax
from gatedffn_kernels.cpu.threads import release_threads
from gatedffn_kernels.weights import Weights

__all__ = ["FFN", "Experts", "elementwise", "release_threads", "softmax", "unsupported", "warm_up"]


def warm_up() -> None:
    """Compiles, or loads from the cache, all that `elementwise`, `softmax` and weights that are floats can need.

    A quantised format is compiled when the first kernel is made for it.
    """
    for dtype in DTYPES:
        one = torch.ones(1, 1, dtype=dtype)
        FFN(Weights.named({"w_up": one, "w_down": one}, "relu"))
    pointwise.compiled()
    rowwise.compiled()
