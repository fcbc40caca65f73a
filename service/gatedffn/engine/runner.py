"""Running a batch whose rows lie scattered over the workers' shared memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from gatedffn.codecs import Array, raw
from gatedffn.jobs import Signature
from gatedffn_kernels.spec import Spec

Parts = Sequence[memoryview]  # one tensor's bytes, in a piece for each job of a batch

LONG_COPY_BYTES = 64 << 10


class Runner(ABC):
    """The batches of one module under one signature."""

    def __init__(self, spec: Spec, signature: Signature, max_rows: int) -> None:
        self.inputs, self.outputs = signature.columns(spec)
        self.row_bytes = [dtype.itemsize * width for dtype, width in self.inputs + self.outputs]
        self.flops_per_row = spec.flops_per_row * max(1, signature.top_k)
        self.max_rows = max_rows

    @abstractmethod
    def __call__(self, rows: int, parts: Sequence[Parts], threads: int | None = None) -> None:
        """`parts` has the inputs to read, and then the outputs to write."""

    def compute(self, *inputs: Array) -> list[Array]:
        """The outputs of one batch of ordinary arrays."""
        rows = len(inputs[0])
        outputs = [np.empty((rows, width), dtype) for dtype, width in self.outputs]
        self(rows, [[raw(each)] for each in (*inputs, *outputs)])
        return outputs


class DirectRunner(Runner):
    """For a function of host arrays, `run(*inputs, threads)`, which returns the outputs."""

    def __init__(self, spec: Spec, signature: Signature, max_rows: int, run: Callable[..., Sequence[Array]]) -> None:
        super().__init__(spec, signature, max_rows)
        self._run = run

    def __call__(self, rows: int, parts: Sequence[Parts], threads: int | None = None) -> None:
        inputs = [
            np.ndarray((rows, width), dtype, each[0] if len(each) == 1 else bytearray().join(each))
            for (dtype, width), each in zip(self.inputs, parts, strict=False)
        ]
        for output, each in zip(self._run(*inputs, threads), parts[len(inputs) :], strict=True):
            scatter(raw(output), each)


def gather(parts: Parts, whole: memoryview) -> int:
    """Copies the parts end to end, and returns where they end."""
    end = 0
    for part in parts:
        start, end = end, end + len(part)
        if end - start < LONG_COPY_BYTES:
            whole[start:end] = part
        else:
            _copy_without_gil(part, whole[start:end])
    return end


def scatter(whole: memoryview, parts: Parts) -> None:
    end = 0
    for part in parts:
        start, end = end, end + len(part)
        if end - start < LONG_COPY_BYTES:
            part[:] = whole[start:end]
        else:
            _copy_without_gil(whole[start:end], part)


def _copy_without_gil(source: memoryview, target: memoryview) -> None:
    """For a short copy, getting the GIL back would take longer than the copy."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
