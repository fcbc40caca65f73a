"""One block's tensors: checked against its family's layouts, and assembled into weights."""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.architecture import INDEX, Architecture, Place
from gatedffn.loader.families.blocks import Layout
from gatedffn.loader.lazy import LazyWeights
from gatedffn_kernels import InputError, Weights
from gatedffn_kernels.formats import Projection

EXPERT = re.compile(rf"({INDEX})\.")  # starts the name of a tensor that is one expert's alone


class TensorReader(Protocol):
    def tensor(self, name: str, experts: Sequence[int] | None = None) -> Tensor: ...
    def projection(self, name: str, in_out: bool = False, experts: Sequence[int] | None = None) -> Projection: ...


class TensorSource(Protocol):
    """Tensors by name, as `tensors.Tensors` shows a checkpoint's: in files, or in a live model."""

    @property
    def names(self) -> Collection[str]: ...
    @property
    def meta(self) -> TensorReader: ...
    @property
    def data(self) -> TensorReader: ...
    @property
    def extra_biases(self) -> bool: ...
    def shape(self, name: str) -> tuple[int, ...]: ...
    def signature(self, name: str) -> Hashable: ...


@dataclass(frozen=True)
class StoredBlock:
    label: str
    architecture: Architecture
    place: Place
    tensors: TensorSource
    names: dict[str, str]  # each tensor's stored name, by what follows the block's prefix

    @cached_property
    def experts(self) -> int:
        """How many the layer has: as the config says, or else as the tensors show."""
        if count := self.architecture.experts(self.place):
            return count
        if self._separate_experts:
            return 1 + max(self._separate_experts)
        return max((*self.tensors.shape(self.names[min(self.names)]), 1)[0], 1)

    def open(self, ids: Sequence[int] = ()) -> LazyWeights:
        """The module, checked from its tensors' names and shapes. A mixture holds the experts with these ids."""
        # Two layouts may have the same names and differ in orientation. At most one of those fits the shapes.
        errors = []
        for layout in self._layouts():
            try:
                return LazyWeights(self.place.name, self._shapes(layout, ids), partial(self._load, layout, ids))
            except SetupError as error:
                errors.append(error)
        raise errors[0]

    @cached_property
    def _separate_experts(self) -> set[int]:
        return {int(match[1]) for name in self.names if (match := EXPERT.match(name))}

    def _layouts(self) -> list[Layout]:
        """Those of the family that account for the most tensors."""
        routed = self.place.block.routed
        plain = {EXPERT.sub("", name, 1) if routed and EXPERT.match(name) else name for name in self.names}
        scores = {each: len(plain.intersection(self._tensor_names(each, ()))) for each in self.place.block.layouts}
        return [layout for layout, score in scores.items() if score == max(scores.values())]

    def _tensor_names(self, layout: Layout, ids: Sequence[int]) -> Iterator[str]:
        for expert in self._expert_prefixes(layout, ids):
            for projection in layout.projections:
                yield expert + layout.weight(projection)
                if self._has_bias:
                    yield expert + layout.bias(projection)

    @staticmethod
    def _expert_prefixes(layout: Layout, ids: Sequence[int]) -> list[str]:
        return [""] if layout.stacked or not ids else [f"{expert}." for expert in ids]

    @cached_property
    def _has_bias(self) -> bool:
        added = self.tensors.extra_biases and any(name.endswith(".bias") for name in self.names)
        return added or self.architecture.config.resolve(self.place.block.bias)

    def _shapes(self, layout: Layout, ids: Sequence[int]) -> Weights:
        self._check_names(layout, ids)
        if layout.stacked:
            self._check_stacked(layout)
        shapes = self._assemble(layout, ids, self.tensors.meta)
        spec = shapes.spec
        width = self.architecture.config.resolve(self.place.block.width) or spec.d_model
        if not spec.d_model == spec.d_out == width:
            raise SetupError(
                f"{self.label}: {self.place.name} takes {spec.d_model} columns and gives {spec.d_out}, but the "
                f"model's width is {width}; check that the config belongs to these weights"
            )
        return shapes

    def _load(self, layout: Layout, ids: Sequence[int]) -> Weights:
        return self._assemble(layout, ids, self.tensors.data)

    def _check_names(self, layout: Layout, ids: Sequence[int]) -> None:
        prefix, kind = self.place.prefix, f"a {self.architecture.model_type} FFN with this config"
        separate = bool(ids) and not layout.stacked
        left_out = {str(expert) for expert in range(self.experts)} - set(map(str, ids)) if separate else set()
        expected = set(self._tensor_names(layout, ids))
        present = {name for name in self.names if name.partition(".")[0] not in left_out}
        if leftover := present - expected:
            raise SetupError(
                f"{self.label}: {quote(self.names[min(leftover)], 200)} is left over: {kind} has no such tensor, and "
                "ignoring it could give wrong results; give weights with no adapter, and their own config"
            )
        if separate and (absent := [expert for expert in ids if expert not in self._separate_experts]):
            raise SetupError(
                f"{self.label}: the config has {self.experts} experts, but {prefix} has no tensors for "
                f"{', '.join(map(str, absent[:20]))}{', …' * (len(absent) > 20)}; "
                "check that the config belongs to these weights, or leave them out with --only"
            )
        if missing := expected - present:
            raise SetupError(
                f"{self.label}: {prefix}.{min(missing)} is missing, but {kind} has it; "
                "check that the config belongs to these weights"
            )

    def _check_stacked(self, layout: Layout) -> None:
        for name in self._tensor_names(layout, ()):
            shape = self.tensors.shape(self.names[name])
            if shape[:1] != (self.experts,):
                raise SetupError(
                    f"{self.label}: {self.names[name]} has shape {list(shape)}, but must start with the layer's "
                    f"{self.experts} experts; check that the config belongs to these weights"
                )

    def _assemble(self, layout: Layout, ids: Sequence[int], reader: TensorReader) -> Weights:
        architecture, place = self.architecture, self.place
        activation, beta = architecture.activation(place.block)
        try:
            stored = {name: self._projection(layout, name, ids, reader) for name in layout.projections}
            roles = {"up": stored[layout.up], "down": stored[layout.down]}
            if layout.gate == layout.up:
                roles["gate"], roles["up"] = _split(roles["up"], layout.interleaved)
            elif layout.gate:
                roles["gate"] = stored[layout.gate]
            weights = Weights.of(roles, activation, beta=beta, clamps=architecture.clamps(place))
        except InputError as error:
            raise SetupError(f"{self.label}: the tensors of {place.prefix} do not fit together: {error}") from None
        if not ids:
            return weights
        return weights.as_part(self.experts, ids, architecture.top_k(place), place.block.routing_on_input)

    def _projection(self, layout: Layout, name: str, ids: Sequence[int], reader: TensorReader) -> Projection:
        """With a leading axis for the experts, if there are any."""
        if layout.stacked or not ids:
            return self._read(layout, name, reader, ids or None)
        stems = [f"{expert}.{name}" for expert in ids]
        if reader is self.tensors.meta:  # a model may have 100,000 of these, so each kind is looked at once
            kinds = {self.tensors.signature(self.names[layout.weight(stem)]): stem for stem in stems}
            one = Projection.stack((self._read(layout, stem, reader) for stem in kinds.values()), len(kinds))
            return one.map(lambda tensor: tensor[0].expand(len(ids), *tensor.shape[1:]))
        return Projection.stack((self._read(layout, stem, reader) for stem in stems), len(ids))

    def _read(self, layout: Layout, stem: str, reader: TensorReader, ids: Sequence[int] | None = None) -> Projection:
        name = self.names[layout.weight(stem)]
        if len(shape := self.tensors.shape(name)) != 2 + layout.stacked:
            raise InputError(f"{name} has shape {list(shape)}, but must have {2 + layout.stacked} axes")
        projection = reader.projection(name, layout.in_out, ids)
        if not self._has_bias:
            return projection
        return replace(projection, bias=reader.tensor(self.names[layout.bias(stem)], ids))


def _split(fused: Projection, interleaved: bool) -> tuple[Projection, Projection]:
    """The gate and up, as views."""
    half, odd = divmod(fused.d_out, 2)
    if odd:
        raise InputError(f"gate and up share a tensor of {fused.d_out} outputs, which is an odd number")
    if fused.weight.is_meta and (blocks := fused.groups) and blocks.width > 1:
        # `outputs` would index the scales, and on the meta device that imports torch's compiler.
        scales = blocks.scales.new_empty(*blocks.scales.shape[:-1], fused.d_out)
        fused = replace(fused, groups=replace(blocks, scales=scales, width=1))
    gate, up = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    return fused.outputs(gate), fused.outputs(up)
