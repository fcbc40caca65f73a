"""Batches through the staging ring."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gatedffn.engine.cuda.staging import Ring, Slot
from gatedffn.engine.runner import Parts, Runner, gather, scatter
from gatedffn.jobs import SLOT, Signature
from gatedffn_kernels.arrays import to_tensor
from gatedffn_kernels.spec import Spec

# A batch of up to this many rows is padded to the next of them and replayed as a graph. Above the last, a launch
# costs little beside the copies.
BUCKETS = (4, 16, 64, 128, 256)

GraphTable = dict[tuple[Slot, int], torch.cuda.CUDAGraph]  # by slot and bucket


class StagedRunner(Runner):
    """A batch replays its bucket's graph if there is one, and is launched kernel by kernel if not."""

    def __init__(
        self, spec: Spec, signature: Signature, max_rows: int, ring: Ring, kernel: Callable[..., Sequence[Tensor]]
    ) -> None:
        super().__init__(spec, signature, max_rows)
        self.max_rows = min(max_rows, ring.most_rows(self.row_bytes))
        self.kernel = kernel
        self.buckets = (1, *BUCKETS) if signature.top_k else BUCKETS  # a mixture's lone row needs no sorting
        self.graphs: GraphTable = {}
        self._ring = ring

    def __call__(self, rows: int, parts: Sequence[Parts], threads: int | None = None) -> None:
        bucket, inputs = next((each for each in self.buckets if each >= rows), rows), len(self.inputs)
        with self._ring.take() as slot:
            graph = self.graphs.get((slot, bucket))
            buffers = slot.buffers(bucket if graph else rows, self.row_bytes)
            self.fill(buffers, parts[:inputs])
            with slot.running():
                if graph:
                    graph.replay()
                else:
                    self.enqueue(rows, buffers)
            for buffer, each in zip(buffers[inputs:], parts[inputs:], strict=True):
                scatter(buffer, each)

    def fill(self, buffers: Sequence[memoryview], inputs: Sequence[Parts]) -> None:
        """The rows that are left over become zeros that go to no expert, so a kernel never sees an earlier request."""
        for (dtype, _), buffer, parts in zip(self.inputs, buffers, inputs, strict=False):
            end = gather(parts, buffer)
            buffer[end:] = (b"\xff" if dtype == SLOT else b"\0") * (len(buffer) - end)

    def enqueue(self, rows: int, buffers: Sequence[memoryview]) -> None:
        """Copies in, computes and copies out, on the current stream and without waiting."""
        columns = zip(self.inputs + self.outputs, buffers, strict=True)
        pinned = [to_tensor(np.ndarray((rows, width), dtype, buffer)) for (dtype, width), buffer in columns]
        inputs = [
            torch.empty(each.shape, dtype=each.dtype, device=self._ring.device).copy_(each, non_blocking=True)
            for each in pinned[: len(self.inputs)]
        ]
        for output, result in zip(pinned[len(inputs) :], self.kernel(*inputs), strict=True):
            output.copy_(result, non_blocking=True)
