"""The fused CPU back end: loops in numba around explicit LLVM vectors, on torch's OpenMP threads.

ffn          the loops over rows, panels and depth; start here
packing      how weights are laid out
microkernel  one tile of a matrix product, in registers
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

from gatedffn_kernels.cpu import ffn, pointwise, rowwise
from gatedffn_kernels.cpu.ffn import FFN, unsupported
from gatedffn_kernels.cpu.pointwise import elementwise
from gatedffn_kernels.cpu.rowwise import softmax
from gatedffn_kernels.cpu.threads import release_threads, use_threads

__all__ = ["FFN", "elementwise", "release_threads", "softmax", "unsupported", "use_threads", "warm_up"]


def warm_up() -> None:
    """Compiles, or loads from the cache, all that `elementwise`, `softmax` and a call to an `FFN` can need."""
    ffn.compiled()
    pointwise.compiled()
    rowwise.compiled()
