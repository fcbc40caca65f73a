"""The Triton back end, for NVIDIA GPUs from Ampere on and for Triton's interpreter."""

from gatedffn_kernels.gpu.ffn import FFN, unsupported
from gatedffn_kernels.gpu.pointwise import elementwise, warm_up

__all__ = ["FFN", "elementwise", "unsupported", "warm_up"]
