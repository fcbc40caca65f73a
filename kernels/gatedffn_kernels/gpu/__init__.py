"""The Triton back end, for NVIDIA GPUs from Ampere on and for Triton's interpreter."""

from gatedffn_kernels.gpu.dense import FFN
from gatedffn_kernels.gpu.experts import Experts
from gatedffn_kernels.gpu.packing import unsupported
from gatedffn_kernels.gpu.pointwise import elementwise, warm_up

__all__ = ["FFN", "Experts", "elementwise", "unsupported", "warm_up"]
