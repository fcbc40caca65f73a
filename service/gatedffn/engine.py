"""The device: loading modules onto it, running work on it, and knowing when it has failed."""

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Literal, ParamSpec, TypeVar, cast

import numpy as np
import torch
from pydantic import ByteSize

from gatedffn import allocator, machine
from gatedffn.blocks import Block
from gatedffn.codecs import Array
from gatedffn.cuda import Graphs, Ring, StagedRunner
from gatedffn.errors import SetupError, UnavailableError
from gatedffn.probe import REQUEST_DTYPES, Probe, summary, verify_activations
from gatedffn_kernels import FusedFFN, InputError, Weights, backends, eager
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.backends import BackendChoice, BackendName, Kernel
from gatedffn_kernels.weights import Outline

if TYPE_CHECKING:
    from gatedffn_kernels import cpu

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Runner = Callable[[list[Array], bool], tuple[Array, ...]]
"""(blocks of rows of one dtype, hidden) → (y,) or (y, hidden), with a row for each row of the blocks."""

POSTED = "the posted FFN"
GPU_LANES = 2  # one batch is copied while another computes
INLINE_FLOPS = 50_000_000  # about 150 µs of one core
WEIGHT_READ_ROWS = 4  # reading the weights once takes about as long as the arithmetic for this many rows


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    outline: Outline
    nbytes: int
    backend: BackendName
    run: Runner
    inline_rows: int = 0  # the most rows that may run on the event loop
    fallback: str | None = None  # why it is not served in the fastest way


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
        self._swept: set[Hashable] = set()  # the kinds of block whose kernels have been right at every row count
        self._graphs: Graphs | None = None
        self.lanes = 1
        self.max_rows = max_rows or (4096 if self.device.type == "cuda" else 256)
        torch.set_num_threads(threads or max(1, int(min(torch.get_num_threads(), machine.cpu_quota()))))
        if self.device.type == "cuda":
            self._open_gpu()

    def _open_gpu(self) -> None:
        torch.set_float32_matmul_precision("highest")  # some container images turn TF32 on
        self.lanes = GPU_LANES
        try:
            self._graphs = Graphs(Ring(self.device, GPU_LANES))
        except RuntimeError as error:
            raise SetupError(f"{self.device} cannot be used: {summary(error)}") from error

    def warm_up(self) -> None:
        """Compile what activations and posted weights need."""
        if self.backend == "cpu":
            from gatedffn_kernels import cpu

            cpu.warm_up()
        elif self.backend == "triton":
            try:
                from gatedffn_kernels import gpu

                gpu.warm_up(self.device)
                verify_activations(self.device)
            except Exception as error:
                self._fallback = self._excuse("everything", f"the Triton kernels failed: {summary(error)}", error)
                self.backend = "torch"

    def check_room(self, blocks: Sequence[Block]) -> None:
        needed, free = sum(self.shapes(block).nbytes for block in blocks), self.free_memory()
        if needed > free:
            raise SetupError(
                f"the weights need {ByteSize(needed).human_readable()}, but {self.device} has "
                f"{ByteSize(free).human_readable()} free; choose fewer with --only, or try --quantize int8"
            )

    def shapes(self, block: Block) -> Weights:
        return block.shapes.quantized() if self.quantize else block.shapes

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return machine.free_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def weights(self, block: Block) -> Weights:
        """As they are served, but not yet packed."""
        weights = block.load().to(self.device)
        return weights.quantized() if self.quantize else weights

    def load(self, block: Block) -> Module:
        """The block on the device, with nothing left to compile. Safe while other modules are being served."""
        try:
            if backends.choose(self.backend, self.device, self.shapes(block).outline.dtype) == "triton":
                return self._load_checked(block.name, self.weights(block))
            return self._load_on(self.backend, block.name, self.weights(block), self._fallback)
        except torch.OutOfMemoryError:
            raise SetupError(f"{self.device} ran out of memory while loading {block.name}") from None
        finally:
            allocator.release_free_pages()
            self.rest()

    def posted(self, weights: Weights, in_float64: bool) -> Module:
        """Weights that serve one request are not worth packing, nor on a GPU worth compiling for."""
        if self.backend == "cpu" and not in_float64:
            from gatedffn_kernels import cpu

            return _on_cpu(POSTED, weights.outline, cpu.FFN(weights, packed=False))
        backend = backends.choose(self.backend, self.device, torch.float64 if in_float64 else torch.float32)

        def run(parts: list[Array], hidden: bool) -> tuple[Array, ...]:
            nonlocal weights
            weights = weights.to(self.device)
            return self._run_kernel(eager.FFN(weights, backends.load(backend).elementwise), parts, hidden)

        return Module(POSTED, weights.outline, weights.nbytes, "torch", run)

    def rest(self) -> None:
        """For a thread that has computed and now expects to be idle."""
        if self.backend == "cpu":
            from gatedffn_kernels import cpu

            cpu.release_threads()

    def guard(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Call `function`, and tell a failure that passes from one that sticks."""
        try:
            return function(*arguments, **options)
        except (torch.OutOfMemoryError, MemoryError):
            raise UnavailableError(f"{self.device} ran out of memory for this batch; send fewer rows") from None
        except Exception as error:
            if not self._has_failed():
                raise
            raise UnavailableError(self.failure) from error

    def _has_failed(self) -> bool:
        """After a sticky error every call on the CUDA context fails, and only a new process recovers."""
        if self._graphs and not self.failure:
            try:
                torch.zeros(1, device=self.device).item()
            except torch.OutOfMemoryError:
                pass
            except RuntimeError as error:
                self.failure = f"{self.device} has failed: {summary(error)}"
                log.critical(self.failure)
        return self.failure is not None

    def _excuse(self, what: str, reason: str, error: Exception | None = None) -> str:
        """Lets `what` be served more slowly for this reason, unless the user insists on Triton or the GPU is lost."""
        if self._insist:
            raise SetupError(f"{what}: {reason}; --backend auto would fall back") from error
        if self._has_failed():
            raise SetupError(f"{what}: {reason}, and the GPU with it; try --backend torch") from error
        log.warning("%s falls back, as %s", what, reason, exc_info=error)
        return reason

    def _load_checked(self, name: str, weights: Weights) -> Module:
        """On Triton, with each distinct kernel and each graph checked against float64 on this device."""
        probe = Probe(weights)
        try:
            module = self._load_on("triton", name, weights)
            self._sweep(module.run, weights, probe)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = self._excuse(name, f"the Triton kernels failed: {summary(error)}", error)
            return self._load_on("torch", name, weights, reason)
        if self._graphs and isinstance(module.run, StagedRunner) and (lacking := self._graphs.add(module.run, probe)):
            return replace(module, fallback=self._excuse(name, lacking))
        return module

    def _sweep(self, run: Runner, weights: Weights, probe: Probe) -> None:
        """Tiles change only at powers of two, and blocks of one kind share their kernels."""
        kind = (weights.outline, *(each and each.bias is None for each in (weights.gate, weights.up, weights.down)))
        if kind not in self._swept:
            most = self.max_rows if self._graphs else 16  # the interpreter is slow
            counts = [*(2**power for power in range(4, (most - 1).bit_length())), most]
            for dtype, rows in product(REQUEST_DTYPES, counts):
                probe.verify(run([probe.rows(dtype, rows)], False)[0])
            self._swept.add(kind)

    def _load_on(self, backend: BackendName, name: str, weights: Weights, fallback: str | None = None) -> Module:
        ffn = FusedFFN(weights, backend=backend)
        kernel, outline = ffn.kernel, ffn.outline
        if ffn.backend == "cpu":
            return _on_cpu(name, outline, cast("cpu.FFN", kernel))
        run: Runner = partial(self._run_kernel, kernel)
        if self._graphs and self._graphs.ring.holds_a_row(outline):
            run = StagedRunner(self._graphs.ring, kernel, outline)
        for dtype in REQUEST_DTYPES:
            run([np.zeros((1, outline.d_model), dtype)], False)
        return Module(name, outline, kernel.nbytes, ffn.backend, run, fallback=fallback)

    def _run_kernel(self, kernel: Kernel, parts: list[Array], hidden: bool) -> tuple[Array, ...]:
        return tuple(map(to_array, kernel(to_tensor(_join(parts)).to(self.device), hidden)))


def _on_cpu(name: str, outline: Outline, kernel: "cpu.FFN") -> Module:
    inline_rows = INLINE_FLOPS // outline.flops_per_row - WEIGHT_READ_ROWS
    return Module(
        name, outline, kernel.nbytes, "cpu", lambda parts, hidden: kernel.run(_join(parts), hidden), inline_rows
    )


def _join(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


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
