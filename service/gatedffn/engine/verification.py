"""Triton serves only what has been right on this device. What has not falls back, or is fatal."""

import logging
from collections.abc import Hashable
from dataclasses import replace

import torch

from gatedffn.engine.accuracy import REQUEST_DTYPES, Reference, summary, verify_activations
from gatedffn.engine.cuda import Graphs, StagedRunner, is_out_of_memory, sticky_error
from gatedffn.engine.module import Module
from gatedffn.errors import SetupError
from gatedffn.jobs import Signature
from gatedffn_kernels import Weights

log = logging.getLogger(__name__)

SHORTEST_TILE = 16  # rows


class Verifier:
    """Without `graphs` it is for Triton's interpreter, which is too slow for more than the shortest tile."""

    def __init__(self, device: torch.device, insist: bool, graphs: Graphs | None = None) -> None:
        self._device = device
        self._insist = insist
        self._graphs = graphs
        self._verified: set[Hashable] = set()  # the kernels that have been right at every row count

    def warm_up(self) -> str | None:
        """Compiles and verifies the activation kernels. Returns why Triton can serve nothing, if so."""
        try:
            from gatedffn_kernels import gpu

            gpu.warm_up(self._device)
            verify_activations(self._device)
        except Exception as error:
            return self._fall_back("everything", f"the Triton kernels failed: {summary(error)}", error)
        return None

    def load(self, name: str, weights: Weights, max_rows: int) -> Module:
        """On Triton, with each distinct kernel and each graph verified against float64; or else on torch."""
        ring = self._graphs.ring if self._graphs else None
        try:
            module = Module(weights, "triton", max_rows, ring)
            reference = Reference(weights, top_k := module.usual_signature("float32").top_k)
            self._sweep(module, weights, reference, top_k)
            if weights.experts:
                self._sweep(module, weights.expert(0), Reference(weights.expert(0)), expert=0)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = self._fall_back(name, f"the Triton kernels failed: {summary(error)}", error)
            return Module(weights, "torch", max_rows, ring, reason)
        runners = (module.runner(module.usual_signature(dtype.name)) for dtype in REQUEST_DTYPES)
        failures = [
            self._graphs.add(each, reference) for each in runners if self._graphs and isinstance(each, StagedRunner)
        ]
        if failure := next(filter(None, failures), None):
            module.fallback = self._fall_back(name, failure)
        return module

    def _sweep(
        self, module: Module, weights: Weights, reference: Reference, top_k: int = 0, expert: int | None = None
    ) -> None:
        """Tiles change only at powers of two, and modules of one kind share their kernels."""
        layouts = [(each.layout, each.bias is None) for each in weights.projections]
        for dtype in REQUEST_DTYPES:
            kind = (replace(weights.spec, expert_ids=()), len(weights.expert_ids), expert, dtype, *layouts)
            runner = module.runner(Signature(dtype.name, top_k=top_k, expert=expert))
            most = runner.max_rows if self._graphs else min(runner.max_rows, SHORTEST_TILE)
            powers = [2**power for power in range((most - 1).bit_length()) if top_k or 2**power >= SHORTEST_TILE]
            for rows in (
                (*powers, most) if kind not in self._verified else (1,)
            ):  # one row readies this module's launches
                reference.verify(runner.compute(*reference.inputs(dtype, rows))[0])
            if reference.is_telling(dtype):
                self._verified.add(kind)

    def _fall_back(self, what: str, reason: str, error: Exception | None = None) -> str:
        """Lets `what` be served more slowly for this reason, unless the GPU is lost or the user insists on Triton."""
        if self._graphs and sticky_error(self._device):
            raise SetupError(f"{what}: {reason}, and the GPU with it; try --backend torch") from error
        if self._insist:
            raise SetupError(f"{what}: {reason}; --backend auto would fall back") from error
        log.warning("%s falls back, as %s", what, reason, exc_info=error)
        return reason
