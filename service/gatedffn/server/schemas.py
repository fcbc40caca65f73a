"""The shapes of requests and answers. pydantic validates the options, but only describes the tensors."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat
from typing_extensions import TypeAliasType

Tensor = TypeAliasType("Tensor", "float | list[Tensor]")
Matrix = Annotated[list[list[float]] | None, Field(description="[in, out]")]
Vector = list[float] | None
DTypeName = Literal["float32", "bfloat16", "float16", "float64"]


class NoOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Options(NoOptions):
    """These go in the query string, or in a JSON body."""

    dtype: DTypeName | None = Field(
        None, description="The dtype of x or gate, if that is JSON or integers; float32 by default."
    )
    alpha: FiniteFloat | None = Field(None, description="The slope of leaky_relu or prelu below zero.")
    beta: FiniteFloat | None = Field(None, description="The β of swish.")


class FFNOptions(Options):
    module: str | None = Field(None, description="A resident module. May be left out if only one fits.")
    hidden: bool = Field(False, description="Also return the input of the down projection.")


class ActivationOptions(Options):
    derivative: bool = Field(False, description="Also return the gradients.")
    axis: int | None = Field(None, description="The axis of softmax; the last by default.")


class UploadOptions(NoOptions):
    activation: str | None = Field(None, description="For a file whose metadata names none.")


class ResidentRequest(FFNOptions):
    x: Tensor = Field(description="[…, d_model]")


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


class TensorAnswer(BaseModel):
    y: Tensor
    shape: list[int] = Field(description="Of y.")
    dtype: DTypeName


class FFNAnswer(TensorAnswer):
    module: str | None = Field(description="Null for posted weights.")
    hidden: Tensor | None = None


class ActivationAnswer(TensorAnswer):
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
    d_model: int
    d_ff: int
    d_out: int
    dtype: str = Field(description="Of the weights.")
    bytes: int
    device: str
    backend: str


class ModuleList(BaseModel):
    modules: list[ModuleInfo]


class Probe(BaseModel):
    status: Literal["ok"] = "ok"


class Health(Probe):
    device: str
    backend: str
    modules: int
    version: str
    warnings: list[str] = Field(description="What is amiss, though the server can serve.")


class Error(BaseModel):
    code: str
    detail: str
