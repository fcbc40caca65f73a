"""From weights to the plans that `forward` follows: which routines multiply each projection, and in what memory."""

from typing import Any

import numpy as np

from gatedffn_kernels.arrays import Array, to_array
from gatedffn_kernels.cpu.codes import Format, Method
from gatedffn_kernels.cpu.compiler import record_dtype
from gatedffn_kernels.cpu.dtypes import BFLOAT16, DTYPES, SIZES
from gatedffn_kernels.cpu.machine import LINE, PANEL
from gatedffn_kernels.cpu.matmul import Input, make_matmul, operand_dtype
from gatedffn_kernels.cpu.packing import Panels, format_of, pack
from gatedffn_kernels.cpu.rows import quantized_bytes
from gatedffn_kernels.cpu.stages import Plan, routines
from gatedffn_kernels.cpu.vectors import VALUES
from gatedffn_kernels.weights import Weights

BOUNDS = 4  # of the clamps; the activation's parameter follows them


class PackedWeights:
    """An FFN's or a mixture's memory, with a plan for each dtype of rows. It never changes."""

    def __init__(self, weights: Weights, packed: bool) -> None:
        self.spec, self._activation = weights.spec, VALUES.index(weights.activation.value)
        formats = [format_of(each) for each in weights.projections]
        packed = packed or not all(each.code.is_float for each in formats)
        panels, memory = pack(weights.projections, formats, packed)
        self._numbers = np.empty(BOUNDS + self.spec.d_ff, np.float32)
        self._numbers[:BOUNDS], self._numbers[BOUNDS:] = weights.clamps.bounds, to_array(weights.parameter)
        self._memory: list[Array | Weights] = [memory, self._numbers] if packed else [memory, self._numbers, weights]

        exact, fast = [Method.FMA] * len(formats), [each.code.fast_method for each in formats]
        usual = self._plan(panels, formats, exact)
        for_bfloat16 = usual if fast == exact else self._plan(panels, formats, fast)
        self.plans = [for_bfloat16 if dtype == BFLOAT16 else usual for dtype in range(len(DTYPES))]
        self.nbytes = sum(each.nbytes for each in self._memory)

    def _plan(self, panels: list[Panels], formats: list[Format], methods: list[Method]) -> tuple[int, int]:
        """The address of a Plan, and its scratch bytes for each pair."""
        scratch, down = _Scratch(), panels[-1]
        inputs = [scratch.input(panels[0], methods[0])]
        if self.spec.gated:
            gate, up = panels[:2]
            alike = (methods[0], gate.group, gate.depth) == (methods[1], up.group, up.depth)
            shares = alike and not (gate.order or up.order)
            inputs.append(inputs[0]._replace(prepare=0) if shares else scratch.input(up, methods[1]))
        last = scratch.input(down, methods[-1])
        inputs.append(last._replace(prepare=int(bool(last.integers or down.order or down.depth != down.d_in))))
        hidden = scratch.take(SIZES[last.dtype] * down.d_in) if down.order else last.floats
        outputs = scratch.take(4 * down.columns) if self.spec.experts else 0

        matmuls = [self._keep(make_matmul(*each)) for each in zip(panels, formats, methods, inputs, strict=True)]
        stride = (scratch.size // LINE | 1) * LINE  # an odd number of lines spreads the rows over the cache's sets
        bounds = self._numbers.ctypes.data
        maths = (self._activation, bounds + 4 * BOUNDS, bounds, self.spec.routing_on_input)
        plan = Plan(routines(), matmuls[0], matmuls[-2], matmuls[-1], *maths, stride, hidden, outputs)
        return self._keep(plan), stride

    def _keep(self, record: tuple[Any, ...]) -> int:
        self._memory.append(array := np.array(record, record_dtype(type(record))))
        return array.ctypes.data

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeights":
        """A copy's plans would point into the original's memory."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a kernel is packed for this CPU and process, so it cannot be pickled; save its weights")


class _Scratch:
    """Lays out one pair's scratch memory."""

    size = 0

    def take(self, nbytes: int) -> int:
        start, self.size = self.size, self.size + nbytes + -nbytes % LINE
        return start

    def input(self, weights: Panels, method: Method) -> Input:
        dtype = operand_dtype(method)
        floats = self.take(SIZES[dtype] * (weights.depth + -weights.depth % PANEL))
        integers = self.take(quantized_bytes(weights.depth, weights.groups)) if method == Method.INT16 else 0
        return Input(floats, dtype, integers, 1)
