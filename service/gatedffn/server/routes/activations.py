"""`GET /activations` and `POST /activations/{name}`"""

from typing import Annotated, Any

from fastapi import Path

from gatedffn.codecs import Array
from gatedffn.errors import InvalidError
from gatedffn.server.exchange import Exchange, RawResponse
from gatedffn.server.openapi import READ_ERRORS, error_responses, takes, tensor_route
from gatedffn.server.routing import new_router
from gatedffn.server.schemas import (
    ActivationInfo,
    ActivationList,
    ActivationOptions,
    ActivationRequest,
    ActivationResponse,
)
from gatedffn.server.tasks import compute_task
from gatedffn.server.tensors import Call, Fields, read_call
from gatedffn_kernels.activations import ACTIVATIONS, SOFTMAX_FORMULA, find_variant, normalise

router = new_router("Activations")

FIELDS = Fields(ActivationOptions, ("x", "gate", "up", "grad"))
SOFTMAX_BYTES = 40  # for each number along the axis, which no step can cut: its copies in float64
EXAMPLES = {
    "plain": {"x": [-2, 0, 2]},
    "with_its_derivative": {"x": [-2, 0, 2], "derivative": True},
    "gated": {"gate": [1], "up": [2]},
}


@router.get("/activations", summary="List the activations", responses=error_responses(*READ_ERRORS))
async def list_activations() -> ActivationList:
    listed = [
        ActivationInfo(
            name=each.name,
            formula=each.formula,
            parameters={each.parameter.name: each.parameter.default} if each.parameter else {},
            gated_name=each.gated_name,
            aliases=list(each.aliases),
            elementwise=True,
        )
        for each in ACTIVATIONS
    ]
    last = ActivationInfo(
        name="softmax", formula=SOFTMAX_FORMULA, parameters={"axis": -1}, gated_name=None, aliases=[], elementwise=False
    )
    return ActivationList(activations=[*listed, last])


@router.post("/activations/{name}", summary="Evaluate an activation", **tensor_route(ActivationResponse))
async def run_activation(
    exchange: Annotated[Exchange, takes(ActivationOptions, ActivationRequest, **EXAMPLES)],
    name: Annotated[
        str, Path(description="An activation or a gated name.", openapi_examples={"silu": {"value": "silu"}})
    ],
) -> RawResponse:
    """y = f(x), or y = f(gate) ⊙ up."""
    name = normalise(name)
    activation = None if name == "softmax" else find_variant(name)[0]
    call = await read_call(exchange, FIELDS)
    options, parameters = call.options.clamps(), call.take_parameters()
    operands = _take_operands(call)
    shape, working_bytes = operands["x"].shape, 0
    outputs = {"y": shape}
    if call.options.derivative:
        outputs |= dict.fromkeys(("dgate", "dup") if "up" in operands else ("dx",), shape)

    if activation is None:
        options = _softmax_options(call.options, operands, [*parameters, *options])
        working_bytes = SOFTMAX_BYTES * shape[options["axis"]] if operands["x"].size else 0
    elif call.options.axis is not None:
        raise InvalidError(f"axis came, but {name} is elementwise; only softmax takes one")
    elif call.options.derivative and (learned := activation.parameter) and learned.learned:
        outputs[f"d{learned.name}"] = parameters[learned.name].shape if learned.name in parameters else ()

    inputs, is_binary = operands | parameters, call.is_binary
    found = await compute_task(
        exchange, name, options, inputs, outputs, is_binary=is_binary, working_bytes=working_bytes
    )
    return await call.respond(found)


def _take_operands(call: Call[ActivationOptions]) -> dict[str, Array]:
    """`x` (which may have come as `gate`), and any `up` and `grad`."""
    came = call.tensors.keys() - {"grad"}
    if came not in ({"x"}, {"gate", "up"}):
        raise InvalidError(f"the body has {' and '.join(sorted(came)) or 'no input'}, but needs x, or gate and up")
    if "grad" in call.tensors and not call.options.derivative:
        raise InvalidError("grad came, but is used only with derivative=true")
    first = "x" if "x" in came else "gate"
    return {"x": call.take(first, call.dtype_of(first)), **call.take_rest()}


def _softmax_options(options: ActivationOptions, operands: dict[str, Array], others: list[str]) -> dict[str, Any]:
    if unwanted := [*others, *(["gate and up"] if "up" in operands else [])]:
        raise InvalidError(f"{' and '.join(unwanted)} came, but softmax takes x and axis")
    if options.derivative and "grad" not in operands:
        raise InvalidError("grad is missing: with all ones, softmax's gradient is zero everywhere")
    axis, axes = -1 if options.axis is None else options.axis, operands["x"].ndim
    if not -axes <= axis < axes:
        raise InvalidError(f"axis is {axis}, but x has {axes} axes")
    return {"axis": axis}
