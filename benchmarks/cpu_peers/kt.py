"""kt-kernel's mixtures, on the same codes and scales as ours."""

from functools import cache
from typing import Any

import torch
from kt_kernel import kt_kernel_ext as extension
from kt_kernel.utils import amx
from torch import Tensor

from benchmarks.cpu_peers.layer import Call, Contender, Layer
from gatedffn_kernels.spec import ROLES

MAX_ROWS = 512
THREADS = max(1, torch.get_num_threads() - 1)  # its caller spins on the last core
KERNELS = {  # as its own wrapper chooses them
    "bfloat16": lambda: amx.AMXBF16_MOE or amx.AVX2BF16_MOE,
    "fp8": lambda: amx.AMXFP8_MOE or amx.AVX2FP8_MOE,
    "int4": lambda: amx._select_rawint4_backend(32),
    "mxfp4": amx._select_mxfp4_backend,
}


def kt_kernel(layer: Layer, format: str) -> Contender:
    """Its wrapper needs a GPU, so the kernel is called directly."""
    weights, on_gpu = layer.weights(format), torch.zeros(layer.experts, dtype=torch.bool)
    config = extension.moe.MOEConfig(layer.experts, layer.top_k, layer.d_model, layer.d_ff, on_gpu.data_ptr())
    config.layer_idx, config.pool, config.max_len = 0, _pool().backend_, MAX_ROWS
    kept = [on_gpu]  # some kernels go on reading the tensors that they were given

    def addresses(distinct: Tensor) -> list[list[int]]:
        copies = [distinct[each].mT.clone(memory_format=torch.contiguous_format) for each in layer.originals]
        kept.extend(copies)
        return [[each.data_ptr() for each in copies]]

    for role, projection in zip(ROLES, weights.projections, strict=True):
        setattr(config, f"{role}_projs", addresses(projection.weight))
        if groups := projection.groups:
            scales = groups.scales.float().bfloat16() if projection.is_4_bit else groups.scales
            setattr(config, f"{role}_scales", addresses(scales))
            config.quant_config.bits = 4 if projection.is_4_bit else 8
            config.quant_config.group_size, config.quant_config.zero_point = groups.size, False
        else:
            setattr(config, f"{role}_scales", [[0] * layer.experts])
    kernel = KERNELS[format]()(config)
    kept.append(torch.arange(layer.experts))
    _pool().submit(kernel.load_weights_task(kept[-1].data_ptr()))
    _pool().sync()

    def bind(x: Tensor, _kept: list[Tensor] = kept) -> Call:
        y, rows = torch.empty_like(x), torch.tensor([len(x)], dtype=torch.int32)

        def call(ids: Tensor, routing: Tensor) -> Tensor:
            kernel.forward(rows.data_ptr(), layer.top_k, *(each.data_ptr() for each in (ids, routing, x, y)), False)
            return y

        return call

    return Contender(weights, bind, credit=THREADS / torch.get_num_threads())


@cache
def _pool() -> Any:
    config = extension.WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [THREADS]
    return extension.CPUInfer(config)
