"""The kernels of a dense FFN and of a mixture of experts, on tensors or on NumPy arrays.

They hold no state between calls, so any number of threads may call one at once. `run` uses no torch operation, and
computes without the GIL on at most `threads` threads: by default, as many as torch uses.
"""

from copy import copy

import numpy as np
import torch
from torch import Tensor

from gatedffn_kernels import arrays
from gatedffn_kernels.arrays import Array, to_array, to_tensor
from gatedffn_kernels.cpu import forward, routing
from gatedffn_kernels.cpu.codes import QUANTIZED_STEP
from gatedffn_kernels.cpu.dtypes import BFLOAT16, FLOAT16, FLOAT32
from gatedffn_kernels.cpu.machine import LINE
from gatedffn_kernels.cpu.packing import format_of, group_of
from gatedffn_kernels.cpu.plan import PackedWeights
from gatedffn_kernels.cpu.routing import Pairs, sort_pairs
from gatedffn_kernels.cpu.stages import CHUNK_ROWS
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.weights import Weights

INPUT_DTYPES = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16, arrays.BFLOAT16: BFLOAT16}
NO_HIDDEN = np.empty((0, 0), np.uint8)


def unsupported(weights: Weights) -> str | None:
    if weights.has_float64:
        return "it has no kernel for float64"
    for each in weights.projections:
        if each.groups and group_of(each, format_of(each)) % QUANTIZED_STEP:
            return f"its groups are multiples of {QUANTIZED_STEP} inputs, and these have {each.groups.size}"
    return None


class FFN:
    """Weights that serve only one call are better left with `packed=False`.

    They are then read where they lie, and each block of them is packed into the cache just before it is multiplied.
    """

    def __init__(self, weights: Weights, packed: bool = True) -> None:
        if reason := unsupported(weights):
            raise InputError(f"the cpu back end cannot take these weights: {reason}")
        self._weights, self._slot, self._forward = PackedWeights(weights, packed), 0, forward.compiled()
        self.spec, self.nbytes = weights.spec, self._weights.nbytes

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        return tuple(map(to_tensor, self.run(to_array(x), hidden)))

    def run(self, x: Array, hidden: bool, threads: int | None = None) -> tuple[Array, ...]:
        """Contiguous x [rows ≥ 1, d_model] → (y,) or (y, hidden) in x's dtype."""
        dtype, rows = self._check(x), len(x)
        y, pairs = np.empty((rows, self.spec.d_out), x.dtype), (rows, 0, 0, 0)
        if not hidden:
            self._launch(pairs, dtype, x, y, NO_HIDDEN, threads)
            return (y,)
        h = np.empty((rows, self.spec.d_ff), x.dtype)
        self._launch(pairs, dtype, x, y, h.view(np.uint8), threads)
        return y, h

    def _check(self, x: Array) -> int:
        dtype, d_model = INPUT_DTYPES.get(x.dtype), self.spec.d_model
        if dtype is None or x.shape[1:] != (d_model,):
            raise InputError(
                f"x is {x.dtype} {list(x.shape)}, but must be float32, float16 or bfloat16 [rows, {d_model}]"
            )
        return dtype

    def _launch(self, pairs: Pairs, dtype: int, x: Array, y: Array, hidden: Array, threads: int | None) -> None:
        plan, stride = self._weights.plans[dtype]
        total = 4 * y.size if pairs[1] else 0  # a mixture's y in float32
        scratch = np.empty((1, LINE + min(pairs[0], CHUNK_ROWS) * stride + total), np.uint8)
        team = threads or torch.get_num_threads()
        self._forward(plan, self._slot, pairs, x.view(np.uint8), y.view(np.uint8), hidden, scratch, dtype, team)


class Experts:
    """All the experts run in one parallel region for each chunk of pairs, and each one's weights are read once."""

    def __init__(self, weights: Weights) -> None:
        self._first, self._held = FFN(weights), len(weights.expert_ids)
        self.spec, self.nbytes = weights.spec, self._first.nbytes
        routing.compiled()

    def __call__(self, x: Tensor, slots: Tensor, expert_weights: Tensor) -> Tensor:
        return to_tensor(self.run(to_array(x), to_array(slots), to_array(expert_weights)))

    def run(self, x: Array, slots: Array, expert_weights: Array, threads: int | None = None) -> Array:
        """Contiguous x [rows ≥ 1, d_model], int32 slots and float32 expert_weights [rows, k] → y in x's dtype."""
        dtype = self._first._check(x)
        if slots.shape[:-1] != (len(x),) or slots.shape != expert_weights.shape:
            shapes = f"{list(slots.shape)} and {list(expert_weights.shape)}"
            raise InputError(f"slots and expert_weights have shapes {shapes}, but both must be [{len(x)}, k]")
        if slots.dtype != np.int32 or expert_weights.dtype != np.float32:
            raise InputError(
                f"slots and expert_weights are {slots.dtype} and {expert_weights.dtype}, not int32 and float32"
            )
        pairs, _memory = sort_pairs(slots, expert_weights, self._held)
        y = np.empty((len(x), self.spec.d_out), x.dtype)
        self._first._launch(pairs, dtype, x, y, NO_HIDDEN, threads)
        return y

    def expert(self, slot: int) -> FFN:
        if not 0 <= slot < self._held:
            raise InputError(f"slot is {slot}, but must be 0 to {self._held - 1}")
        ffn = copy(self._first)
        ffn._slot, ffn.spec, ffn.nbytes = slot, self.spec.expert, self.nbytes // self._held
        return ffn
