"""The weights of one dense FFN or one mixture of experts, checked to fit together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from gatedffn_kernels.activations import Activation, find_variant
from gatedffn_kernels.arrays import FLOATS, dtype_name, plain
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.formats import Projection
from gatedffn_kernels.parameters import bind
from gatedffn_kernels.quantization import quantize
from gatedffn_kernels.spec import NO_CLAMPS, ROLES, Clamps, Spec, is_transposed, names_of, spec_of


@dataclass(frozen=True)
class Weights:
    """All on one device. On torch's meta device they stand for a module that is not loaded.

    The projections may differ in format, but those that are not quantised share one dtype.
    """

    activation: Activation
    parameter: Tensor  # float64: [], [1] or [d_ff]
    gate: Projection | None
    up: Projection
    down: Projection
    clamps: Clamps = NO_CLAMPS
    # The rest describe a mixture, as in `Spec`.
    experts: int | None = None
    expert_ids: tuple[int, ...] = ()
    top_k: int | None = None
    routing_on_input: bool = False

    @classmethod
    def named(
        cls,
        tensors: Mapping[str, Tensor],
        activation: str,
        alpha: Tensor | float | None = None,
        beta: Tensor | float | None = None,
        clamps: Clamps = NO_CLAMPS,
        stacked: bool = False,
    ) -> "Weights":
        """From `w_up` [in, out], `b_up` and so on, or a state_dict's `up_proj.weight` [out, in] and `up_proj.bias`.

        If they are `stacked`, each has a first axis of experts.
        """
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise InputError(f"{name[:80]} is a {type(tensor).__name__}, but an FFN's weights are torch tensors")
        spec_of({name: tensor.shape for name, tensor in tensors.items()}, activation, stacked=stacked)
        for name, tensor in tensors.items():
            if tensor.dtype not in FLOATS:
                raise InputError(
                    f"{name} is {dtype_name(tensor.dtype)}, but weights are {', '.join(map(dtype_name, FLOATS))}"
                )

        projections = {}
        for role in ROLES:
            weight, bias = names_of(tensors, role)
            if weight:
                stored = plain(weight, tensors[weight])
                in_out = stored.mT if is_transposed(weight) else stored
                projections[role] = Projection(in_out, plain(bias, tensors[bias]) if bias else None)
        return cls.of(projections, activation, alpha, beta, clamps)

    @classmethod
    def of(
        cls,
        projections: Mapping[str, Projection],
        activation: str,
        alpha: Tensor | float | None = None,
        beta: Tensor | float | None = None,
        clamps: Clamps = NO_CLAMPS,
    ) -> "Weights":
        """From projections by role, in any formats. Stacked ones make a mixture, with ids from 0: see `as_part`."""
        shapes = {f"w_{role}": each.shape for role, each in projections.items()}
        spec = spec_of(shapes, activation, clamps=clamps, stacked=any(len(each) == 3 for each in shapes.values()))
        tensors = (tensor for each in projections.values() for tensor in (each.weight, each.bias) if tensor is not None)
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise InputError(f"the weights are on {' and '.join(sorted(devices))}, but must share one device")
        floats = {each.weight.dtype for each in projections.values() if each.encoding == "float"}

        def widened(each: Projection) -> Projection:
            if len(floats) == 1 or each.encoding != "float":
                return each
            return replace(each, weight=each.weight.to(reduce(torch.promote_types, floats)))

        function, gate, up = find_variant(activation)[0], projections.get("gate"), projections["up"]
        parameter = bind(function, spec.d_ff, alpha, beta).to(up.weight.device)
        roles = gate and widened(gate), widened(up), widened(projections["down"])
        return cls(function, parameter, *roles, clamps, spec.experts, spec.expert_ids)

    def as_part(
        self,
        experts: int,
        expert_ids: Sequence[int] | None = None,
        top_k: int | None = None,
        routing_on_input: bool = False,
    ) -> "Weights":
        """The stacked experts as those with `expert_ids` (by default all) of a layer that has this many."""
        ids, held = tuple(range(experts) if expert_ids is None else expert_ids), len(self.expert_ids)
        if not held or len(ids) != held or len(set(ids)) != held or not all(0 <= each < experts for each in ids):
            raise InputError(f"the weights hold {held} experts, which need as many distinct ids below {experts}")
        return replace(self, experts=experts, expert_ids=ids, top_k=top_k, routing_on_input=routing_on_input)

    def expert(self, slot: int) -> "Weights":
        """One of the experts that are held, as a dense FFN on the same memory."""
        one = self._map(lambda projection: projection.map(lambda tensor: tensor[slot]))
        return Weights(self.activation, self.parameter, one.gate, one.up, one.down, self.clamps)

    def quantized(self, format: str = "int8") -> "Weights":
        """With the projections that are not quantised yet rounded to one of `spec.QUANTIZED_FORMATS`."""
        return self._map(lambda projection: quantize(projection, format))

    def to(self, device: torch.device | str) -> "Weights":
        moved = self._map(lambda projection: projection.map(lambda tensor: tensor.to(device)))
        return replace(moved, parameter=self.parameter.to(device))

    @cached_property
    def spec(self) -> Spec:
        return Spec(
            activation=self.activation.name,
            gated=self.gate is not None,
            d_model=self.up.d_in,
            d_ff=self.up.d_out,
            d_out=self.down.d_out,
            format="+".join(dict.fromkeys(each.format for each in self.projections)),
            clamps=self.clamps,
            experts=self.experts,
            expert_ids=self.expert_ids,
            top_k=self.top_k,
            routing_on_input=self.routing_on_input,
        )

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)

    @property
    def has_float64(self) -> bool:
        return any(each.weight.dtype == torch.float64 for each in self.projections)

    @property
    def device(self) -> torch.device:
        return self.up.weight.device

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.projections)

    def _map(self, function: Callable[[Projection], Projection]) -> "Weights":
        return replace(self, gate=self.gate and function(self.gate), up=function(self.up), down=function(self.down))
