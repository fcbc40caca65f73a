"""The device: loading modules onto it, running work on it, and knowing when it has failed."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, ParamSpec, TypeVar

import numpy as np
import torch
from pydantic import ByteSize

from gatedffn import machine
from gatedffn.blocks import Block
from gatedffn.codecs import BFLOAT16, FLOAT16, FLOAT32, Array
from gatedffn.errors import SetupError, UnavailableError
from gatedffn_kernels import FusedFFN, InputError, Weights, backends, eager, reference
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.backends import BackendChoice, BackendName, Kernel
from gatedffn_kernels.weights import Outline

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Runner = Callable[[list[Array], bool], tuple[Array, ...]]
"""(blocks of rows of one dtype, hidden) → (y,) or (y, hidden), with a row for each row of the blocks."""

REQUEST_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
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
        on_gpu = self.device.type == "cuda"
        self.lanes = 2 if on_gpu else 1  # one batch is copied while another computes
        self.max_rows = max_rows or (4096 if on_gpu else 256)
        torch.set_num_threads(threads or max(1, int(min(torch.get_num_threads(), machine.cpu_quota()))))

    def warm_up(self) -> None:
        """Compile what activations and posted weights need."""
        if self.backend == "cpu":
            from gatedffn_kernels import cpu

            cpu.warm_up()

    def check_room(self, blocks: Sequence[Block]) -> None:
        needed, free = sum(self.resident_bytes(block) for block in blocks), self.free_memory()
        if needed > free:
            raise SetupError(
                f"the weights need {ByteSize(needed).human_readable()}, but {self.device} has "
                f"{ByteSize(free).human_readable()} free; choose fewer with --only, or try --quantize int8"
            )

    def resident_bytes(self, block: Block) -> int:
        return (block.shapes.quantized() if self.quantize else block.shapes).nbytes

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else machine.free_memory()

    def load(self, block: Block) -> Module:
        """The block on the device, with nothing left to compile. Safe while other modules are being served."""
        weights = block.load().to(self.device)
        if self.quantize:
            weights = weights.quantized()
        try:
            return self._prepare(block.name, weights, self.backend)
        except Exception as error:
            if self._insist or self.backend != "triton":
                raise
            log.warning("%s is served by plain torch: %s", block.name, error)
            return self._prepare(block.name, weights, "torch", fallback=str(error))

    def posted(self, weights: Weights) -> Runner:
        """Weights that serve one request are not worth packing: torch multiplies, around our activation kernel."""

        def run(parts: list[Array], hidden: bool) -> tuple[Array, ...]:
            nonlocal weights
            weights = weights.to(self.device)
            return self._run_kernel(eager.FFN(weights, self._elementwise), parts, hidden)

        return run

    def tensors(self, arrays: Mapping[str, Array]) -> dict[str, torch.Tensor]:
        return {name: to_tensor(array).to(self.device) for name, array in arrays.items()}

    def guard(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Call `function`, and tell a failure that passes from one that sticks."""
        try:
            return function(*arguments, **options)
        except (torch.OutOfMemoryError, MemoryError):
            raise UnavailableError(f"{self.device} ran out of memory for this batch; send fewer rows") from None
        except Exception as error:
            if self.device.type != "cuda" or self._answers():
                raise
            self.failure = f"{self.device} has failed: {str(error).splitlines()[0]}"
            log.critical(self.failure)
            raise UnavailableError(self.failure) from error

    def _answers(self) -> bool:
        """After a sticky error, every call on the CUDA context fails."""
        try:
            torch.zeros(1, device=self.device).item()
        except RuntimeError as error:
            return isinstance(error, torch.OutOfMemoryError)
        return True

    def _elementwise(self, formula, x, p, factors):  # type: ignore[no-untyped-def]
        return backends.load(backends.choose(self.backend, x.device, x.dtype)).elementwise(formula, x, p, factors)

    def _prepare(self, name: str, weights: Weights, backend: BackendName, fallback: str | None = None) -> Module:
        ffn = FusedFFN(weights, backend=backend)
        kernel, outline = ffn.kernel, ffn.outline

        def run(parts: list[Array], hidden: bool) -> tuple[Array, ...]:
            if ffn.backend == "cpu":
                return kernel.run(_join(parts), hidden)  # type: ignore[attr-defined,no-any-return]
            return self._run_kernel(kernel, parts, hidden)

        for dtype in REQUEST_DTYPES:
            x = np.random.default_rng(0).standard_normal((1, outline.d_model)).astype(dtype)
            y = to_tensor(run([x], False)[0])
            if ffn.backend == "triton":
                error = reference.row_error(y, reference.ffn(weights, to_tensor(x).to(self.device))[0].cpu())
                if not error <= reference.tolerance(y.dtype, self.device):
                    raise SetupError(f"the Triton kernels are off by {error:.1e} on {dtype} rows")
        inline_rows = INLINE_FLOPS // outline.flops_per_row - WEIGHT_READ_ROWS if ffn.backend == "cpu" else 0
        return Module(name, outline, kernel.nbytes, ffn.backend, run, inline_rows, fallback)

    def _run_kernel(self, kernel: Kernel, parts: list[Array], hidden: bool) -> tuple[Array, ...]:
        return tuple(map(to_array, kernel(to_tensor(_join(parts)).to(self.device), hidden)))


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
