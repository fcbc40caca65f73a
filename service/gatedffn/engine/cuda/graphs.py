"""Capturing, checking and owning every module's CUDA graphs.

A graph is a batch's whole trip: the copy from its slot, the kernels, and the copy back. What it allocates is scratch,
and a slot runs one batch at a time, so all of a slot's graphs share one memory pool, however many modules there are.

torch's graphs share unguarded state, so none is captured or destroyed while another is replayed.
"""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch

from gatedffn.codecs import raw
from gatedffn.engine.accuracy import Reference, summary
from gatedffn.engine.cuda.runner import GraphTable, StagedRunner
from gatedffn.engine.cuda.staging import Ring, Slot

log = logging.getLogger(__name__)

MOST_GRAPHS = 16384  # bounds the driver's memory and the time to load


class Graphs:
    def __init__(self, ring: Ring, most: int = MOST_GRAPHS) -> None:
        self.ring = ring
        self._most = most
        self._recorders = {slot: _Recorder(ring.device) for slot in ring.slots}
        self._tables: list[tuple[weakref.ref[StagedRunner], GraphTable]] = []
        self._has_warned = False

    def add(self, runner: StagedRunner, reference: Reference) -> str | None:
        """Gives the runner each graph that agrees with the reference. Returns why one failed, if one did."""
        ring = self.ring
        buckets = [rows for rows in runner.buckets if rows <= ring.most_rows(runner.row_bytes)]
        with ring.take_all():
            self._tables = [(owner, table) for owner, table in self._tables if owner()]
            if sum(len(table) for _, table in self._tables) + len(buckets) * len(ring.slots) > self._most:
                if not self._has_warned:
                    log.warning("%s has %d CUDA graphs, so further modules go without", ring.device, self._most)
                self._has_warned = True
                return None
            self._tables.append((weakref.ref(runner), runner.graphs))
        failure = None
        for rows, slot in product(reversed(buckets), ring.slots):  # the largest first: the rest fit its memory
            with ring.take_all():
                try:
                    runner.graphs[slot, rows] = self._capture(runner, slot, rows, reference)
                except Exception as error:
                    if not failure:  # a spoilt capture's own error does not name the cause, but its traceback does
                        log.warning("the graph for %d rows of %s failed", rows, runner.inputs[0][0], exc_info=True)
                        failure = f"a CUDA graph failed: {summary(error)}"
        return failure

    def _capture(self, runner: StagedRunner, slot: Slot, rows: int, reference: Reference) -> torch.cuda.CUDAGraph:
        buffers, (dtype, width) = slot.buffers(rows, runner.row_bytes), runner.outputs[0]
        trip = partial(runner.enqueue, rows, buffers)
        runner.fill(buffers, [[] for _ in runner.inputs])  # other rows than the replay's, or a stale value would pass
        with slot.running():
            trip()  # loads the kernels and makes cuBLAS's handle for this thread, which a capture may not do
        graph = self._recorders[slot].record(trip)
        runner.fill(buffers, [[raw(each)] for each in reference.inputs(dtype, rows)])
        with slot.running():
            graph.replay()
        reference.verify(np.ndarray((rows, width), dtype, buffers[-1]))
        return graph


class _Recorder:
    """One slot's memory pool, and the stream that its graphs are captured on.

    Nothing runs on that stream. So cuBLAS's workspace for it is taken during a capture, from the pool, and stays mapped
    when torch releases it, as it does whenever any graph from the stream is destroyed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._first: torch.cuda.CUDAGraph | None = None  # it has the pool, which would die with its last graph

    def record(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, this neither stops the device nor empties its cache."""
        first, self._first = self._first, None  # if the capture cannot be ended, torch refuses that pool ever after
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            # thread_local: other threads go on using the GPU
            graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
                self._first = first or graph
        return graph
