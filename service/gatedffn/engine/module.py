"""Weights that are packed on a device, with a runner for each way in which they are called."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gatedffn.codecs import Array
from gatedffn.engine.cuda import Ring, StagedRunner
from gatedffn.engine.runner import DirectRunner, Runner
from gatedffn.jobs import USUAL_TOP_K, Signature
from gatedffn_kernels import Weights, backends
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.backends import BackendName


class Module:
    def __init__(
        self, weights: Weights, backend: BackendName, max_rows: int, ring: Ring | None, fallback: str | None = None
    ) -> None:
        """On a GPU its batches go through the ring."""
        kernels = backends.load(backend)
        self.kernel: Any = kernels.Experts(weights) if weights.experts else kernels.FFN(weights)
        self.spec, self.backend, self.nbytes = weights.spec, backend, self.kernel.nbytes
        self.fallback = fallback  # why it is not served in the fastest way
        self._device, self._max_rows, self._ring = weights.device, max_rows, ring
        self._runners: dict[Signature, Runner] = {}
        if ring:
            ring.wait_for_weights()

    def usual_signature(self, dtype: str) -> Signature:
        return Signature(dtype, top_k=(self.spec.top_k or USUAL_TOP_K) if self.spec.experts else 0)

    def runner(self, signature: Signature) -> Runner:
        if (runner := self._runners.get(signature)) is None:
            runner = self._runners[signature] = self._new_runner(signature)
        return runner

    def _new_runner(self, signature: Signature) -> Runner:
        kernel = self.kernel if signature.expert is None else self.kernel.expert(signature.expert)
        usual_k = self.spec.top_k or USUAL_TOP_K  # with more experts for each row, a batch takes fewer rows
        max_rows = max(1, self._max_rows * usual_k // max(usual_k, signature.top_k))
        device, arguments = self._device, (self.spec, signature, max_rows)
        if self.backend == "cpu":
            return DirectRunner(*arguments, _bind(kernel.run, signature))
        call: Callable[..., Sequence[Tensor]] = _bind(kernel, signature)
        if self._ring and (staged := StagedRunner(*arguments, self._ring, call)).max_rows:
            return staged

        def run(*inputs_and_threads: Any) -> list[Array]:
            return [to_array(each) for each in call(*(to_tensor(x).to(device) for x in inputs_and_threads[:-1]))]

        return DirectRunner(*arguments, run)


def _bind(kernel: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    """A dense kernel or a mixture's, as a function from the signature's inputs to its outputs."""
    if signature.top_k:
        return lambda *arguments: (kernel(*arguments),)
    return lambda x, *threads: kernel(x, signature.hidden, *threads)
