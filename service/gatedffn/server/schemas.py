"""The shapes of requests and responses. pydantic validates the options, but only describes the tensors."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat
from typing_extensions import TypeAliasType

from gatedffn_kernels.activations import PARAMETERS
from gatedffn_kernels.spec import CLAMP_OPTIONS, ClampMode

Tensor = TypeAliasType("Tensor", "float | list[Tensor]")
Matrix = Annotated[list[list[float]] | None, Field(description="[in, out]")]
Vector = list[float] | None
DTypeName = Literal["float32", "bfloat16", "float16", "float64"]

DTYPE_SPELLINGS = {"bf16": "bfloat16", "half": "float16", "float": "float32", "double": "float64"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}


def _dtype_name(given: object) -> object:
    name = given.lower().removeprefix("torch.") if isinstance(given, str) else None
    return given if name is None else DTYPE_SPELLINGS.get(name, name)


class NoOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ClampOptions(NoOptions):
    limit: FiniteFloat | None = Field(None, description="L: clips up to ±L, and caps the gate at L.")
    clamp: ClampMode | None = Field(None, description="What L caps: the gate, by default, or its activation.")
    up_offset: FiniteFloat | None = Field(None, description="Added to up, after any clipping.")

    def clamps(self) -> dict[str, Any]:
        """Those that were given."""
        return {name: value for name in CLAMP_OPTIONS if (value := getattr(self, name)) is not None}


class Options(ClampOptions):
    """These go in the query string, or in a JSON body."""

    dtype: Annotated[DTypeName | None, BeforeValidator(_dtype_name)] = Field(
        None, description="The dtype of x or gate, if that is JSON or integers; float32 by default."
    )
    alpha: FiniteFloat | None = Field(None, description="The slope of leaky_relu or prelu below zero.")
    beta: FiniteFloat | None = Field(None, description="The β of swish.")


class FFNOptions(Options):
    module: str | None = Field(None, description="A resident module. May be left out if only one fits.")
    hidden: bool = Field(False, description="Also return the input of the down projection; false by default.")
    digest: str | None = Field(None, description="Respond with 412 unless the module has this digest.")

    @cached_property
    def sets_parameters(self) -> bool:
        return any(getattr(self, name) is not None for name in (*PARAMETERS, *CLAMP_OPTIONS))


class ActivationOptions(Options):
    derivative: bool = Field(False, description="Also return the gradients; false by default.")
    axis: int | None = Field(None, description="The axis of softmax; the last by default.")


class UploadOptions(ClampOptions):
    activation: str | None = Field(None, description="For a file whose metadata names none.")


class ResidentRequest(FFNOptions):
    x: Tensor = Field(description="[…, d_model]")
    expert_ids: Tensor | None = Field(None, description="For a mixture: integers […, k]; −1 skips a slot.")
    expert_weights: Tensor | None = Field(None, description="For a mixture: […, k].")


class FFNRequest(ResidentRequest):
    """With weights, they are used in place of a resident module. The names of a torch state_dict are [out, in]."""

    alpha: float | Vector = Field(None, description="One value, or for prelu one for each of d_ff.")  # type: ignore[assignment]
    w_gate: Matrix = None
    w_up: Matrix = None
    w_down: Matrix = None
    b_gate: Vector = None
    b_up: Vector = None
    b_down: Vector = None
    gate_weight: list[list[float]] | None = Field(None, alias="gate_proj.weight")
    up_weight: list[list[float]] | None = Field(None, alias="up_proj.weight")
    down_weight: list[list[float]] | None = Field(None, alias="down_proj.weight")
    gate_bias: Vector = Field(None, alias="gate_proj.bias")
    up_bias: Vector = Field(None, alias="up_proj.bias")
    down_bias: Vector = Field(None, alias="down_proj.bias")


class ActivationRequest(ActivationOptions):
    """Either `x`, or `gate` and `up`."""

    alpha: float | Vector = Field(None, description="One value, or for prelu one per entry of the last axis.")  # type: ignore[assignment]
    x: Tensor | None = None
    gate: Tensor | None = None
    up: Tensor | None = None
    grad: Tensor | None = Field(None, description="The upstream gradient: ones by default, required for softmax.")


class TensorResponse(BaseModel):
    y: Tensor
    shape: list[int] = Field(description="Of y.")
    dtype: DTypeName


class FFNResponse(TensorResponse):
    module: str | None = Field(description="Null for posted weights.")
    hidden: Tensor | None = None


class ActivationResponse(TensorResponse):
    dx: Tensor | None = None
    dgate: Tensor | None = None
    dup: Tensor | None = None
    dalpha: Tensor | None = None
    dbeta: Tensor | None = None


class ActivationInfo(BaseModel):
    name: str
    formula: str
    parameters: dict[str, float | None] = Field(description="Each with its default; null if it is required.")
    gated_name: str | None
    aliases: list[str]
    elementwise: bool = Field(description="Whether it can be gated, and used in an FFN.")


class ActivationList(BaseModel):
    activations: list[ActivationInfo]


class ModuleInfo(BaseModel):
    name: str
    variant: str
    activation: str
    gated: bool
    limit: float | None
    clamp: ClampMode
    up_offset: float
    d_model: int
    d_ff: int
    d_out: int
    experts: int | None = Field(description="How many the layer has; null for a dense module.")
    expert_ids: list[int] | None = Field(description="The experts that this server holds.")
    top_k: int | None = Field(description="How many the model's router picks, if its config says.")
    dtype: str = Field(description="The same as format.")
    format: str = Field(description="Of the weights, such as bfloat16 or mxfp4; several are joined by +.")
    bytes: int
    revision: str | None = Field(description="The commit, for a model from the hub.")
    digest: str = Field(description="Of the weights that it was loaded from.")
    engine: int
    device: str
    backend: str


class ModuleList(BaseModel):
    modules: list[ModuleInfo]


class Probe(BaseModel):
    status: Literal["ok"] = "ok"


class Limits(BaseModel):
    max_body: int
    max_json_body: int
    max_memory: int
    max_flops: float


class Health(Probe):
    device: str = Field(description="The devices, joined by commas.")
    devices: list[str] = Field(description="One for each engine.")
    backend: str
    workers: int
    modules: int
    version: str
    limits: Limits
    warnings: list[str] = Field(description="What is amiss, though the server can serve.")


class Error(BaseModel):
    code: str
    detail: str
