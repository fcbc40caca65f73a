"""The device: loading modules onto it, running work on it, and knowing when it has failed."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import torch

from gatedffn import allocator, machine
from gatedffn.engine.accuracy import summary
from gatedffn.engine.cores import Cores
from gatedffn.engine.cuda import Graphs, Ring, is_out_of_memory, sticky_error
from gatedffn.engine.module import Module, posted_module, resident_module
from gatedffn.engine.verification import Vetter
from gatedffn.errors import SetupError, UnavailableError
from gatedffn.loader.lazy import LazyWeights
from gatedffn.settings import format_size
from gatedffn_kernels import InputError, Weights, backends
from gatedffn_kernels.backends import BackendChoice

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

GPU_LANES = 2  # one batch is copied while another computes


class Engine:
    def __init__(
        self,
        device: str = "auto",
        backend: BackendChoice = "auto",
        threads: int | None = None,
        quantize: Literal["int8"] | None = None,
        max_rows: int | None = None,
    ) -> None:
        self.device = _find_device("cpu" if device == "auto" and backend == "cpu" else device)
        try:
            self.backend = backends.choose(backend, self.device)
        except InputError as error:
            raise SetupError(str(error)) from None
        self.quantize = quantize
        self.failure: str | None = None  # set once the device cannot recover
        self._insist = backend != "auto"
        self._fallback: str | None = None  # why Triton serves no module at all
        self._vetter = Vetter(self.device, self._insist)
        self._ring: Ring | None = None
        self._loading: list[LazyWeights] = []
        self.lanes = 1
        self.max_rows = max_rows or (4096 if self.device.type == "cuda" else 256)
        cpus = machine.cpu_count()
        threads = threads or min(torch.get_num_threads(), cpus)
        torch.set_num_threads(threads)
        self.cores: Cores | None = None
        if self.backend == "cpu" and threads >= cpus:
            self.cores = Cores(threads, lambda count: _cpu().use_threads(count), self.rest)
        if self.device.type == "cuda":
            self._open_gpu()

    def _open_gpu(self) -> None:
        torch.set_float32_matmul_precision("highest")  # some container images turn TF32 on
        self.lanes = GPU_LANES
        try:
            self._ring = Ring(self.device, GPU_LANES)
            self._vetter = Vetter(self.device, self._insist, Graphs(self._ring), self.max_rows)
        except RuntimeError as error:
            raise SetupError(f"{self.device} cannot be used: {summary(error)}") from error

    def warm_up(self) -> None:
        """Compile what activations and posted weights need."""
        if self.backend == "cpu":
            _cpu().warm_up()
        elif self.backend == "triton" and (reason := self._vetter.warm_up()):
            self.backend, self._fallback = "torch", reason

    def check_room(self, blocks: Sequence[LazyWeights]) -> None:
        needed, free = sum(block.served_shapes(self.quantize).nbytes for block in blocks), self.free_memory()
        if needed > free:
            raise SetupError(
                f"the weights need {format_size(needed)}, but {self.device} has "
                f"{format_size(free)} free; choose fewer with --only, or try --quantize int8"
            )

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return machine.free_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def weights(self, block: LazyWeights) -> Weights:
        """As they are served, but not yet packed."""
        weights = block.load().to(self.device)
        return weights.quantized() if self.quantize else weights

    def load(self, block: LazyWeights) -> Module:
        """The block on the device, with nothing left to compile. Safe while other modules are being served."""
        self._loading.append(block)
        try:
            if backends.choose_for(self.backend, block.served_shapes(self.quantize), self.device)[0] == "triton":
                return self._vetter.load(block.name, self.weights(block))
            return resident_module(block.name, self.weights(block), self.backend, self._ring, self._fallback)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise SetupError(f"{self.device} ran out of memory while loading {block.name}") from None
        finally:
            self._loading.pop()
            allocator.release_free_pages()
            self.rest()

    def inline_rows(self, module: Module, hidden: bool) -> int:
        """On a GPU, `hidden` has no graph, and a module that is loading holds the slots for milliseconds at a time."""
        return 0 if self._ring and (hidden or self._loading) else module.inline_rows

    def posted(self, weights: Weights, in_float64: bool) -> Module:
        return posted_module(weights, "torch" if in_float64 else self.backend, self.device)

    def rest(self) -> None:
        """For a thread that has computed and now expects to be idle."""
        if self.backend == "cpu":
            _cpu().release_threads()

    def guard(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Call `function`, and tell a failure that passes from one that sticks."""
        try:
            return function(*arguments, **options)
        except Exception as error:
            if is_out_of_memory(error):
                raise UnavailableError(f"{self.device} ran out of memory for this batch; send fewer rows") from None
            if self._ring and not self.failure and (cause := sticky_error(self.device)):
                self.failure = f"{self.device} has failed: {cause}"
                log.critical(self.failure)
            if self.failure:
                raise UnavailableError(self.failure) from error
            raise


def _cpu() -> Any:
    """Imported on first use, as numba is slow to load."""
    return backends.load("cpu")


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise SetupError(f"--device is {name!r}, but must be auto, cpu, cuda or cuda:N")
    index, found = int(match[1] or 0), torch.cuda.device_count()
    if index >= found:
        raise SetupError(f"there is no {name}: torch {torch.__version__} sees {found} CUDA devices; try --device cpu")
    return torch.device("cuda", index)
