"""One device: loading modules onto it, and knowing when it has failed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gatedffn import allocator, machine
from gatedffn.engine.accuracy import summary
from gatedffn.engine.cuda import Graphs, Ring, is_out_of_memory, sticky_error
from gatedffn.engine.module import Module
from gatedffn.engine.verification import Verifier
from gatedffn.errors import SetupError, TooLargeError, UnavailableError
from gatedffn.loader.lazy import LazyWeights
from gatedffn.settings import format_size
from gatedffn_kernels import InputError, Weights, backends
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.spec import Quantize

log = logging.getLogger(__name__)

GPU_THREADS = 3  # one batch is copied in and another out, while a third computes
GPU_ROWS, CPU_ROWS = 4096, 256
CPU_MIXTURE_ROWS = 1024  # each expert gets few of a batch's rows, and each batch reads nearly all the experts
SHORT_BATCH_FLOPS = 1e9  # about as long as the scheduler lets a thread wait for a core


class Device:
    def __init__(
        self,
        name: str,
        backend: BackendChoice = "auto",
        threads: int | None = None,
        quantize: Quantize | None = None,
        max_rows: int | None = None,
        failed: Callable[[str], object] = lambda reason: None,
    ) -> None:
        """`name` is one of `find_devices`. `failed` is called once the device cannot recover."""
        self.torch = torch.device(name)
        try:
            self.backend = backends.choose(backend, self.torch)
        except InputError as error:
            raise SetupError(str(error)) from None
        is_gpu = self.torch.type == "cuda"
        self.quantize = quantize
        self.failure: str | None = None
        self.engine_threads = 1
        self.max_rows = max_rows or (GPU_ROWS if is_gpu else CPU_ROWS)
        self._mixture_rows = max_rows or (GPU_ROWS if is_gpu else CPU_MIXTURE_ROWS)
        self._failed = failed
        self._insist = backend != "auto"
        self._fallback: str | None = None  # why Triton serves no module at all
        self._verifier = Verifier(self.torch, self._insist)
        self._ring: Ring | None = None
        self._cores = machine.cpu_count()
        self._threads = threads or min(torch.get_num_threads(), self._cores)
        torch.set_num_threads(self._threads)
        if is_gpu:
            self._open_gpu()

    def _open_gpu(self) -> None:
        torch.set_float32_matmul_precision("highest")  # some container images turn TF32 on
        self.engine_threads = GPU_THREADS
        try:
            self._ring = Ring(self.torch, GPU_THREADS)
            self._verifier = Verifier(self.torch, self._insist, Graphs(self._ring))
        except RuntimeError as error:
            raise SetupError(f"{self.torch} cannot be used: {summary(error)}") from error

    def warm_up(self) -> None:
        """Compiles what activations and posted weights need."""
        if self.backend == "cpu":
            _cpu().warm_up()
        elif self.backend == "triton" and (reason := self._verifier.warm_up()):
            self.backend, self._fallback = "torch", reason

    def free_bytes(self) -> int:
        if self.torch.type != "cuda":
            return machine.free_memory()
        cached = torch.cuda.memory_reserved(self.torch) - torch.cuda.memory_allocated(self.torch)
        return torch.cuda.mem_get_info(self.torch)[0] + cached

    def used_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.torch) if self.torch.type == "cuda" else machine.resident_memory()

    def check_room(self, lazy: LazyWeights) -> None:
        needed, free = lazy.served_shapes(self.quantize).nbytes, self.free_bytes()
        if needed > free:
            raise TooLargeError(
                f"the weights need {format_size(needed)}, but {self.torch} has {format_size(free)} free"
            )

    def prepare(self, weights: Weights) -> Weights:
        """As they are served, but not yet packed."""
        weights = weights.to(self.torch)
        return weights.quantized(self.quantize) if self.quantize else weights

    def load(self, name: str, weights: Weights) -> Module:
        """From stored or prepared weights, with nothing left to compile. Safe while other modules are being served."""
        with self.loading(name):
            weights = self.prepare(weights)
            max_rows = self._mixture_rows if weights.experts else self.max_rows
            backend, reason = backends.choose_for(self.backend, weights, self.torch)
            if backend == "triton":
                return self._verifier.load(name, weights, max_rows)
            return Module(weights, backend, max_rows, self._ring, self._fallback or reason)

    @contextmanager
    def loading(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise UnavailableError(f"{self.torch} ran out of memory while loading {name}") from None
            raise self.diagnose(error) from error.__cause__

    def tidy(self) -> None:
        """For the thread that has loaded a module, once it has let go of the weights that it read."""
        allocator.release_free_pages()
        if self.backend == "cpu":
            _cpu().release_threads()

    def kernel_threads(self, flops: int, worker_load: float) -> int:
        """A short batch leaves busy workers their cores: all its threads would wait for the one that shares a core."""
        if flops > SHORT_BATCH_FLOPS:
            return self._threads
        return max(1, min(self._threads, self._cores - round(worker_load)))

    def diagnose(self, error: Exception) -> Exception:
        """The error to report: this one, unless the device is full or lost."""
        if is_out_of_memory(error):
            return UnavailableError(f"{self.torch} ran out of memory for this batch; send fewer rows")
        if self._ring and not self.failure and (cause := sticky_error(self.torch)):
            self.fail(f"{self.torch} has failed: {cause}")
        return UnavailableError(self.failure) if self.failure and not isinstance(error, SetupError) else error

    def fail(self, reason: str) -> None:
        self.failure = reason
        log.critical(reason)
        self._failed(reason)


def _cpu() -> Any:
    """Imported on first use, as numba is slow to load."""
    return backends.load("cpu")
