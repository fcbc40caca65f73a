"""One module's batches through the staging ring."""

import numpy as np
import torch

from gatedffn.codecs import Array, DType
from gatedffn.engine.cuda.batches import bucket_for, fill, split
from gatedffn.engine.cuda.staging import Ring, Slot
from gatedffn_kernels.backends import Kernel
from gatedffn_kernels.spec import Spec

GraphTable = dict[tuple[Slot, DType, int], torch.cuda.CUDAGraph]  # by slot, dtype and bucket


class StagedRunner:
    """A batch replays its bucket's graph if there is one, and is launched kernel by kernel if not."""

    def __init__(self, ring: Ring, kernel: Kernel, spec: Spec) -> None:
        self.ring = ring
        self.kernel = kernel
        self.widths = (spec.d_model, spec.d_out)
        self.graphs: GraphTable = {}
        self._d_ff = spec.d_ff
        torch.cuda.current_stream(ring.device).synchronize()  # the weights were packed there, and slots do not wait

    def __call__(self, parts: list[Array], hidden: bool) -> tuple[Array, ...]:
        dtype, widths = parts[0].dtype, (*self.widths, self._d_ff) if hidden else self.widths
        outputs = tuple(np.empty((sum(map(len, parts)), width), dtype) for width in widths[1:])
        start = 0
        for batch in split(parts, self.ring.most_rows(dtype, widths)):
            rows = sum(map(len, batch))
            with self.ring.take() as slot:
                graph = None if hidden else self.graphs.get((slot, dtype, bucket_for(rows)))
                x, *staged = slot.arrays(dtype, bucket_for(rows) if graph else rows, widths)
                fill(x, batch)
                with slot.running():
                    if graph:
                        graph.replay()
                    else:
                        slot.enqueue(self.kernel, x, *staged)
                for output, answer in zip(outputs, staged, strict=True):
                    output[start : start + rows] = answer[:rows]
            start += rows
        return outputs
