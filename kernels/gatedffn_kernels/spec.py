"""What a module computes, as plain data: its activation, sizes, weight format, clamps and experts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Literal, cast, get_args

from gatedffn_kernels.activations import LARGEST_FLOAT32, find_variant
from gatedffn_kernels.errors import InputError

Shapes = Mapping[str, Sequence[int]]
ClampMode = Literal["gate", "activation"]
Quantize = Literal["int8", "int4"]

ROLES = ("gate", "up", "down")
TENSOR_NAMES = tuple(
    name for role in ROLES for name in (f"w_{role}", f"b_{role}", f"{role}_proj.weight", f"{role}_proj.bias")
)
SKIPPED, NOT_HELD = -1, -2  # the slots of the id −1, and of any other id that a mixture does not hold
CLAMP_OPTIONS = ("limit", "clamp", "up_offset")
FLOAT_FORMATS = ("float32", "bfloat16", "float16", "float64")
QUANTIZED_FORMATS = ("int8", "fp8", "int4", "mxfp4", "nvfp4")
FORMATS = FLOAT_FORMATS + QUANTIZED_FORMATS
QUANTIZE: tuple[str, ...] = get_args(Quantize)  # what users may round their weights to


@dataclass(frozen=True)
class Clamps:
    """With a limit L, up becomes clip(up, ±L) + up_offset, and f(gate) becomes f(min(gate, L)) or min(f(gate), L)."""

    limit: float | None = None
    clamp: ClampMode = "gate"  # which of the two L applies to
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.limit is not None and not (_is_finite(self.limit) and self.limit > 0):
            raise InputError(f"limit is {self.limit!r:.40}, but must be a positive number that is finite in float32")
        if not _is_finite(self.up_offset):
            raise InputError(f"up_offset is {self.up_offset!r:.40}, but must be a number that is finite in float32")
        if self.clamp not in get_args(ClampMode):
            raise InputError(f"clamp is {self.clamp!r:.40}, but must be 'gate' or 'activation'")
        if self.clamp == "activation" and self.limit is None:
            raise InputError("clamp is 'activation', but there is no limit to clamp it to")
        object.__setattr__(self, "limit", self.limit and float(self.limit))  # an int or a NumPy scalar may have come
        object.__setattr__(self, "up_offset", float(self.up_offset))

    @classmethod
    def of(cls, limit: float | None = None, clamp: ClampMode | None = None, up_offset: float | None = None) -> "Clamps":
        """From options, where None stands for the default."""
        if limit is None and clamp is None and up_offset is None:
            return NO_CLAMPS
        return cls(limit, "gate" if clamp is None else clamp, 0.0 if up_offset is None else up_offset)

    def __bool__(self) -> bool:
        return self.limit is not None or self.up_offset != 0

    def __str__(self) -> str:
        limit = [] if self.limit is None else [f"{self.clamp} ≤ {self.limit:g}"]
        return ", ".join([*limit, *([f"up_offset {self.up_offset:g}"] if self.up_offset else [])])

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """gate_max, activation_max, up_max and up_offset, as `formulas.gated` takes them."""
        limit, offset = self.limit or inf, self.up_offset
        return (limit, inf, limit, offset) if self.clamp == "gate" else (inf, limit, limit, offset)

    def check(self, gated: bool) -> None:
        if self and not gated:
            given = "up_offset" if self.limit is None else "limit"
            raise InputError(f"{given} was given, but it applies to gate and up, and there is no gate")


def _is_finite(value: object) -> bool:
    return (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and -LARGEST_FLOAT32 <= cast(float, value) <= LARGEST_FLOAT32
    )


NO_CLAMPS = Clamps()


@dataclass(frozen=True)
class Spec:
    activation: str
    gated: bool
    d_model: int
    d_ff: int
    d_out: int
    format: str  # one of FORMATS; or several joined by "+", if the projections differ
    clamps: Clamps = NO_CLAMPS
    experts: int | None = None  # how many the layer has; None if it is dense
    expert_ids: tuple[int, ...] = ()  # of those that are held, by slot
    top_k: int | None = None  # how many the model's router picks, if that is known
    routing_on_input: bool = False  # the routing weight multiplies an expert's input, not its output, as in Llama 4

    @property
    def variant(self) -> str:
        return (self.gated and find_variant(self.activation)[0].gated_name) or self.activation

    @property
    def flops_per_row(self) -> int:
        """For a mixture, of one expert."""
        return 2 * self.d_ff * (self.d_model * (1 + self.gated) + self.d_out)

    @property
    def expert(self) -> "Spec":
        """Of one expert, as a dense module."""
        return Spec(self.activation, self.gated, self.d_model, self.d_ff, self.d_out, self.format, self.clamps)

    def slot_table(self) -> list[int]:
        """Each expert id's slot, at id + 2. Both ends stand for all the ids beyond them."""
        slots = {-1: SKIPPED} | {each: slot for slot, each in enumerate(self.expert_ids)}
        return [slots.get(each, NOT_HELD) for each in range(-2, max(slots) + 2)]

    @property
    def held_experts(self) -> str:
        """As people read it: "32", or "8 of 32"; nothing if it is dense."""
        held = len(self.expert_ids)
        return f"{held} of {self.experts}" if self.experts and held < self.experts else str(self.experts or "")

    def __str__(self) -> str:
        experts = self.held_experts and f"{self.held_experts} experts"
        sizes = f"{self.d_model} → {self.d_ff} → {self.d_out}"
        return ", ".join(filter(None, (self.variant, str(self.clamps), experts, sizes, self.format)))


def spec_of(
    shapes: Shapes, variant: str, format: str = "float32", clamps: Clamps = NO_CLAMPS, stacked: bool = False
) -> Spec:
    """The spec of tensors with these names and shapes, or an `InputError` if they do not fit together.

    If they are `stacked`, each has a first axis of experts.
    """
    activation, needs_gate = find_variant(variant)
    for name in shapes:
        if name not in TENSOR_NAMES:
            raise InputError(f"{name[:80]!r} is not one of an FFN's tensors, which are {', '.join(TENSOR_NAMES)}")
    sizes: dict[str, int] = {}
    gated = _measure(shapes, "gate", stacked, sizes)
    for role in ("up", "down"):
        if not _measure(shapes, role, stacked, sizes):
            raise InputError(f"w_{role} (or {role}_proj.weight) is missing")
    if needs_gate and not gated:
        raise InputError(
            f"w_gate (or gate_proj.weight) is missing: {activation.gated_name} is gated; "
            f"the plain FFN is {activation.name}"
        )
    clamps.check(gated)
    experts = sizes.get("experts")
    widths = sizes["d_model"], sizes["d_ff"], sizes["d_out"]
    return Spec(activation.name, gated, *widths, format, clamps, experts, tuple(range(experts or 0)))


def names_of(present: Mapping[str, object], role: str) -> tuple[str | None, str | None]:
    """The names under which a projection's weight and bias are present."""
    return _either(present, f"w_{role}", f"{role}_proj.weight"), _either(present, f"b_{role}", f"{role}_proj.bias")


def is_transposed(name: str) -> bool:
    """`nn.Linear` stores its weight as [out, in]."""
    return name.endswith(".weight")


def _either(present: Mapping[str, object], *spellings: str) -> str | None:
    found = [name for name in spellings if name in present]
    if len(found) > 1:
        raise InputError(f"{' and '.join(found)} are two names for one tensor; give one")
    return found[0] if found else None


def _measure(shapes: Shapes, role: str, stacked: bool, sizes: dict[str, int]) -> bool:
    """Checks a projection against the `sizes` that earlier ones have settled, and adds its own. False if absent."""
    weight, bias = names_of(shapes, role)
    if weight is None:
        if bias:
            raise InputError(f"{bias} was given without w_{role} (or {role}_proj.weight)")
        return False

    shape, order = list(shapes[weight]), -1 if is_transposed(weight) else 1
    first = ["experts"] if stacked else []
    d_in, d_out = ("d_ff", "d_out") if role == "down" else ("d_model", "d_ff")
    axes = [*first, *(d_in, d_out)[::order]]
    found = dict(zip(axes, shape, strict=False))
    if len(shape) != len(axes) or 0 in shape or any(sizes.get(axis, size) != size for axis, size in found.items()):
        wanted = ", ".join(f"{axis} = {sizes[axis]}" if axis in sizes else axis for axis in axes)
        swapped = len(shape) == len(axes) and sizes.get(d_in) == found[d_out] != found[d_in]
        hint = "; is it transposed?" if swapped else ""
        raise InputError(f"{weight} has shape {shape}, but must be a non-empty [{wanted}]{hint}")
    sizes.update(found)

    if bias and list(shapes[bias]) != (needed := [sizes[axis] for axis in (*first, d_out)]):
        raise InputError(f"{bias} has shape {list(shapes[bias])}, but {weight} needs {needed}")
    return True
