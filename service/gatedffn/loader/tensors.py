"""A checkpoint's tensors, shown as if none were quantised."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.folders import Folder
from gatedffn.loader.shards import Shards
from gatedffn_kernels import InputError
from gatedffn_kernels.formats import Projection


@dataclass(frozen=True)
class Reader:
    """`experts` picks from the first axis of a stacked tensor, and the rest of it is not read."""

    label: str
    read: Callable[[str, Sequence[int] | None], Tensor]

    def tensor(self, name: str, experts: Sequence[int] | None = None) -> Tensor:
        return self.read(name, experts)

    def projection(self, name: str, in_out: bool = False, experts: Sequence[int] | None = None) -> Projection:
        """`in_out` says that the tensor is stored [in, out] when it is not quantised."""
        weight = self.read(name, experts)
        try:
            return Projection(weight if in_out or weight.ndim < 2 else weight.mT)
        except InputError as error:
            raise SetupError(f"{self.label}: {quote(name, 200)} cannot be served: {error}") from None


class Tensors:
    def __init__(self, folder: Folder, config: Config, filename: str | None = None) -> None:
        for key in ("quantization_config", "quantization", "compression_config"):
            if config.values.get(key) or config.section("text_config").values.get(key):
                raise SetupError(f"{config.label}: the checkpoint is quantised ({key}); give the original weights")
        self._shards = Shards(folder, config, filename)
        self.names = set(self._shards.files)
        self.meta = Reader(folder.label, self._shards.meta)
        self.data = Reader(folder.label, self._shards.read)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shards.entry(name).shape

    def signature(self, name: str) -> Hashable:
        """Equal for tensors that are stored alike."""
        return self._shards.entry(name)
