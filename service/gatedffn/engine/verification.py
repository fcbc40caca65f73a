"""Triton serves only what has been right on this device. What has not falls back, or is fatal."""

import logging
import timeit
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from gatedffn.codecs import FLOAT32
from gatedffn.engine.accuracy import REQUEST_DTYPES, Probe, summary, verify_activations
from gatedffn.engine.cuda import Graphs, StagedRunner, is_out_of_memory, sticky_error
from gatedffn.engine.module import Module, Runner, resident_module
from gatedffn.errors import SetupError
from gatedffn_kernels import Weights

log = logging.getLogger(__name__)

SHORTEST_TILE = 16  # rows
INLINE_SECONDS = 150e-6  # about what handing a batch to a lane and back takes


class Vetter:
    """Without `graphs` it is for Triton's interpreter, which is too slow for more than the shortest tile."""

    def __init__(
        self, device: torch.device, insist: bool, graphs: Graphs | None = None, max_rows: int = SHORTEST_TILE
    ) -> None:
        self._device = device
        self._insist = insist
        self._graphs = graphs
        self._max_rows = max_rows
        self._swept: set[Hashable] = set()  # the kinds of block whose kernels have been right at every row count

    def warm_up(self) -> str | None:
        """Compiles and checks the activation kernels. The answer says why Triton can serve nothing, if so."""
        try:
            from gatedffn_kernels import gpu

            gpu.warm_up(self._device)
            verify_activations(self._device)
        except Exception as error:
            return self._excuse("everything", f"the Triton kernels failed: {summary(error)}", error)
        return None

    def load(self, name: str, weights: Weights) -> Module:
        """On Triton, with each distinct kernel and each graph checked against float64; or else on torch."""
        probe, ring = Probe(weights), self._graphs.ring if self._graphs else None
        try:
            module = resident_module(name, weights, "triton", ring)
            self._sweep(module.run, weights, probe)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = self._excuse(name, f"the Triton kernels failed: {summary(error)}", error)
            return resident_module(name, weights, "torch", ring, reason)
        if not (self._graphs and isinstance(module.run, StagedRunner)):
            return module
        if lacking := self._graphs.add(module.run, probe):
            return replace(module, fallback=self._excuse(name, lacking))
        return replace(module, inline_rows=_inline_rows(module.run, probe))

    def _sweep(self, run: Runner, weights: Weights, probe: Probe) -> None:
        """Tiles change only at powers of two, and blocks of one kind share their kernels."""
        kind = (weights.spec, *(each and each.bias is None for each in (weights.gate, weights.up, weights.down)))
        if kind not in self._swept:
            powers = (2**power for power in range((self._max_rows - 1).bit_length()))
            counts = [*(rows for rows in powers if rows >= SHORTEST_TILE), self._max_rows]
            for dtype, rows in product(REQUEST_DTYPES, counts):
                probe.verify(run([probe.rows(dtype, rows)], False)[0])
            self._swept.add(kind)

    def _excuse(self, what: str, reason: str, error: Exception | None = None) -> str:
        """Lets `what` be served more slowly for this reason, unless the GPU is lost or the user insists on Triton."""
        if self._graphs and sticky_error(self._device):
            raise SetupError(f"{what}: {reason}, and the GPU with it; try --backend torch") from error
        if self._insist:
            raise SetupError(f"{what}: {reason}; --backend auto would fall back") from error
        log.warning("%s falls back, as %s", what, reason, exc_info=error)
        return reason


def _inline_rows(run: StagedRunner, probe: Probe) -> int:
    """The largest bucket whose trip to the GPU and back is quick enough to wait for on the event loop."""
    quick = 0
    for rows in sorted({rows for _, dtype, rows in run.graphs if dtype == FLOAT32}):
        if min(timeit.repeat(partial(run, [probe.rows(FLOAT32, rows)], False), number=1)) > INLINE_SECONDS:
            break
        quick = rows
    return quick
