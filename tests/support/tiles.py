"""Where the Triton kernels run in tests, and weights and rows for each kind of product."""

import torch

from gatedffn_kernels import Weights
from gatedffn_kernels.gpu import launch
from gatedffn_kernels.gpu.tiles import PROJECTIONS, Gpu, gpu_of, read_table
from gatedffn_kernels.spec import NO_CLAMPS
from support.maths import random_tensors

DEVICE = torch.device("cpu" if launch.INTERPRETED else "cuda:0")
# The dtype of the rows and the format of the weights.
OPERANDS = {
    "direct": (torch.bfloat16, "bfloat16"),
    "8bit": (torch.float16, "fp8"),
    "4bit": (torch.bfloat16, "int4"),
    "pieces": (torch.float32, "bfloat16"),
    "wide": (torch.float32, "float32"),
}


def tiles_of(*projections):
    """The GPU's tiles. The interpreter runs every architecture's, and warps and stages mean nothing to it."""
    if not launch.INTERPRETED:
        return [tile for tile in gpu_of(DEVICE).tiles if tile.projection in projections]
    same = {"arch": 0, "projection": "", "min_programs": 0, "warps": 4, "stages": 1, "occupancy": 1, "cublas": 0}
    return sorted({tile._replace(**same) for tile in read_table() if tile.projection in projections})


def name_of(tile):
    return "-".join(map(str, tile[1:]))


def gpu_with(*tiles, processors=1):
    """These tiles serve every projection."""
    return Gpu(tuple(tile._replace(projection=each) for each in PROJECTIONS for tile in tiles), processors)


def random_weights(*sizes, format="bfloat16", experts=None, activation="silu", clamps=NO_CLAMPS, **options):
    dtype = getattr(torch, format) if "float" in format else torch.float32
    tensors = random_tensors(*sizes, dtype=dtype, experts=experts, **options)
    weights = Weights.named(tensors, activation, clamps=clamps, stacked=bool(experts)).to(DEVICE)
    return weights if "float" in format else weights.quantized(format)
