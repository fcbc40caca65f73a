"""A checkpoint's tensors, gathered into blocks."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.architecture import Architecture
from gatedffn.loader.config import Config
from gatedffn.loader.families import Layout
from gatedffn.loader.folders import CONFIG, Folder
from gatedffn.loader.lazy import LazyWeights, Listing
from gatedffn.loader.tensors import Tensors
from gatedffn_kernels import InputError, Weights

Reader = Callable[[str, int | None], Tensor]  # a tensor by name, or one expert's part of it


class Checkpoint:
    def __init__(self, folder: Folder, filename: str | None = None) -> None:
        if "adapter_config.json" in folder.names:
            raise SetupError(
                f"{folder.label} holds a PEFT adapter, which is not applied; merge it into its model with "
                "merge_and_unload(), and save that in a new folder"
            )
        config = Config.read(folder.fetch(CONFIG), f"{CONFIG} of {folder.label}")
        self.folder = folder
        self.architecture = Architecture.of(config)
        self.tensors = Tensors(folder, config, filename)

    def listing(self) -> Listing:
        groups: dict[tuple[str, Layout], set[str]] = {}
        for tensor in self.tensors.names:
            if place := self.architecture.locate(tensor):
                groups.setdefault(place, set()).add(tensor)
        if not groups:
            raise SetupError(
                f"{self.folder.label} has no FFN tensors named as a {self.architecture.model_type} model's are, such "
                f"as {self.architecture.example}; check that the config belongs to these weights"
            )
        listing: Listing = {}
        for (prefix, layout), tensors in groups.items():
            experts = self._experts(prefix, layout, tensors) if layout.stacked else {prefix: None}
            for name, expert in experts.items():
                if name in listing:
                    raise SetupError(f"{self.folder.label} holds {name} twice, stacked and alone; save the model again")
                listing[name] = partial(self._block, name, prefix, layout, tensors, expert)
        return listing

    def _experts(self, prefix: str, layout: Layout, tensors: set[str]) -> dict[str, int | None]:
        self._check_names(prefix, layout, tensors)
        up, down = (self._meta(f"{prefix}.{name}", None).shape for name in (layout.up, layout.down))
        if len(up) != 3 or len(down) != 3 or up[0] != down[0]:
            raise SetupError(
                f"{self.folder.label}: the tensors of {prefix} have shapes {list(up)} and {list(down)}, but must be "
                "[experts, 2·d_ff, d_model] and [experts, d_model, d_ff]"
            )
        return {f"{prefix}.{expert}": expert for expert in range(up[0])}

    def _block(self, name: str, prefix: str, layout: Layout, tensors: set[str], expert: int | None) -> LazyWeights:
        self._check_names(prefix, layout, tensors)
        assemble = partial(self._weights, prefix, layout, expert)
        shapes = assemble(self._meta)
        spec = shapes.spec
        d_model = self.architecture.d_model or spec.d_model
        if not spec.d_model == spec.d_out == d_model:
            raise SetupError(
                f"{self.folder.label}: {name} takes {spec.d_model} columns and gives {spec.d_out}, but the "
                f"model's width is {d_model}; check that the config belongs to these weights"
            )
        return LazyWeights(name, shapes, partial(assemble, self._read))

    def _parts(self, layout: Layout) -> dict[str, list[str]]:
        """Each tensor's name after the prefix, and our names for the equal parts that its outputs are cut into."""
        parts: dict[str, list[str]] = {}
        for role, layer in (("gate", layout.gate), ("up", layout.up), ("down", layout.down)):
            if layer is not None:
                parts.setdefault(layer if layout.stacked else f"{layer}.weight", []).append(f"{role}_proj.weight")
                if self.architecture.bias:
                    parts.setdefault(f"{layer}.bias", []).append(f"{role}_proj.bias")
        return parts

    def _check_names(self, prefix: str, layout: Layout, tensors: set[str]) -> None:
        expected = {f"{prefix}.{name}" for name in self._parts(layout)}
        kind = f"a {self.architecture.model_type} FFN with this config"
        if leftover := tensors - expected:
            raise SetupError(
                f"{self.folder.label}: {quote(min(leftover), 200)} is left over: {kind} has no such tensor, and "
                "ignoring it could give wrong answers; give weights that are neither quantised nor adapted, "
                "with their own config"
            )
        if missing := expected - tensors:
            raise SetupError(
                f"{self.folder.label}: {min(missing)} is missing, but {kind} has it; "
                "check that the config belongs to these weights"
            )

    def _weights(self, prefix: str, layout: Layout, expert: int | None, read: Reader) -> Weights:
        tensors: dict[str, Tensor] = {}
        for name, parts in self._parts(layout).items():
            tensor = read(f"{prefix}.{name}", expert)
            if tensor.ndim not in (1, 2) or len(tensor) % len(parts):
                raise SetupError(
                    f"{self.folder.label}: {prefix}.{name} has shape {list(tensor.shape)}, "
                    f"so it cannot hold {' and '.join(parts)}"
                )
            tensors.update(zip(parts, (tensor.t() if layout.in_out else tensor).chunk(len(parts)), strict=True))
        try:
            return Weights.named(tensors, self.architecture.activation, beta=self.architecture.beta)
        except InputError as error:
            raise SetupError(f"{self.folder.label}: the tensors of {prefix} do not fit together: {error}") from None

    def _meta(self, tensor: str, expert: int | None) -> Tensor:
        return self.tensors.meta.tensor(tensor) if expert is None else self.tensors.meta.tensor(tensor, [expert])[0]

    def _read(self, tensor: str, expert: int | None) -> Tensor:
        return self.tensors.data.tensor(tensor) if expert is None else self.tensors.data.tensor(tensor, [expert])[0]
