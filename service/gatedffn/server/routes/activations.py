"""`GET /activations` and `POST /activations/{name}`"""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Path
from torch import Tensor

from gatedffn.codecs import Array
from gatedffn.engine.batcher import Job
from gatedffn.errors import InvalidError
from gatedffn.server.exchange import Answer, Exchange
from gatedffn.server.openapi import READ_ERRORS, ReadyService, refusals, takes, tensor_route
from gatedffn.server.rows import answer_bytes
from gatedffn.server.schemas import (
    ActivationAnswer,
    ActivationInfo,
    ActivationList,
    ActivationOptions,
    ActivationRequest,
)
from gatedffn.server.tensors import Call, Fields, read_call
from gatedffn_kernels import ACTIVATIONS, activate, elementwise, gradients, softmax
from gatedffn_kernels.activations import find_variant, normalise
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.backends import BackendName

router = APIRouter(tags=["Activations"])

FIELDS = Fields(ActivationOptions, ("x", "gate", "up", "grad"))
INLINE_ELEMENTS = 1 << 15
EXAMPLES = {
    "plain": {"x": [-2, 0, 2]},
    "with_its_derivative": {"x": [-2, 0, 2], "derivative": True},
    "gated": {"gate": [1], "up": [2]},
}

Evaluate = Callable[..., dict[str, Tensor]]


@router.get("/activations", summary="List the activations", responses=refusals(*READ_ERRORS))
async def list_activations(_: ReadyService) -> ActivationList:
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
        name="softmax", formula=softmax.FORMULA, parameters={"axis": -1}, gated_name=None, aliases=[], elementwise=False
    )
    return ActivationList(activations=[*listed, last])


@router.post("/activations/{name}", summary="Evaluate an activation", **tensor_route(ActivationAnswer))
async def run_activation(
    exchange: Annotated[Exchange, takes(ActivationOptions, ActivationRequest, **EXAMPLES)],
    name: Annotated[
        str, Path(description="An activation or a gated name.", openapi_examples={"silu": {"value": "silu"}})
    ],
) -> Answer:
    """y = f(x), or y = f(gate) ⊙ up."""
    is_softmax = normalise(name) == "softmax"
    learns = not is_softmax and find_variant(name)[0].parameter is not None
    call = await read_call(exchange, FIELDS)
    engine, derivative = exchange.service.engine, call.options.derivative
    parameters = {key: to_tensor(value) for key, value in call.take_parameters().items()}
    arrays = _take_operands(call)
    x = arrays["x"]
    answers = 1 + derivative * (1 + ("up" in arrays))
    working = _working_bytes(list(arrays.values()), is_softmax, in_float64=derivative and (is_softmax or learns))
    exchange.hold(working + answer_bytes(answers * x.size, x.dtype, call.is_binary))

    tensors = {key: to_tensor(array) for key, array in arrays.items()}
    if is_softmax:
        evaluate = _plan_softmax(call.options, tensors, parameters, engine.backend)
    else:
        evaluate = _plan_elementwise(name, call.options, tensors, parameters, engine.backend)

    def run() -> dict[str, Array]:
        outputs = evaluate(**{key: tensor.to(engine.device) for key, tensor in tensors.items()})
        return {key: to_array(tensor.contiguous()) for key, tensor in outputs.items()}

    is_quick = engine.backend == "cpu" and x.size <= INLINE_ELEMENTS
    (found,) = await exchange.compute(Job.whole(lambda: engine.guard(run), is_quick))
    return await call.answer(found)


def _working_bytes(operands: list[Array], is_softmax: bool, in_float64: bool) -> int:
    """The operands, and the wider copies of them that computing may make."""
    if in_float64:
        copies = 8 * (2 + len(operands))
    elif is_softmax:
        copies = 8 * 2
    elif len({each.dtype for each in operands}) > 1:
        copies = max(4, *(each.itemsize for each in operands)) * (1 + len(operands))
    else:
        copies = 0
    return sum(each.nbytes for each in operands) + copies * operands[0].size


def _take_operands(call: Call[ActivationOptions]) -> dict[str, Array]:
    """`x` (which may have come as `gate`), and any `up` and `grad`."""
    came = call.tensors.keys() - {"grad"}
    if came not in ({"x"}, {"gate", "up"}):
        raise InvalidError(f"the body has {' and '.join(sorted(came)) or 'no input'}, but needs x, or gate and up")
    if "grad" in call.tensors and not call.options.derivative:
        raise InvalidError("grad came, but is used only with derivative=true")
    first = "x" if "x" in came else "gate"
    return {"x": call.take(first, call.dtype_of(first)), **call.take_rest()}


def _plan_elementwise(
    name: str,
    options: ActivationOptions,
    tensors: dict[str, Tensor],
    parameters: dict[str, Tensor],
    backend: BackendName,
) -> Evaluate:
    if options.axis is not None:
        raise InvalidError(f"axis came, but {name} is elementwise; only softmax takes one")
    elementwise.check(name, **tensors, **parameters)

    def evaluate(x: Tensor, up: Tensor | None = None, grad: Tensor | None = None) -> dict[str, Tensor]:
        y = activate(name, x, up, backend=backend, **parameters)
        return (
            {"y": y, **gradients(name, x, up, grad, backend=backend, **parameters)} if options.derivative else {"y": y}
        )

    return evaluate


def _plan_softmax(
    options: ActivationOptions, tensors: dict[str, Tensor], parameters: dict[str, Tensor], backend: BackendName
) -> Evaluate:
    if unwanted := [*parameters, *(["gate and up"] if "up" in tensors else [])]:
        raise InvalidError(f"{' and '.join(unwanted)} came, but softmax takes x and axis")
    if options.derivative and "grad" not in tensors:
        raise InvalidError("grad is missing: with all ones, softmax's gradient is zero everywhere")
    axis = -1 if options.axis is None else options.axis
    softmax.check(axis=axis, **tensors)

    def evaluate(x: Tensor, grad: Tensor | None = None) -> dict[str, Tensor]:
        y = softmax.softmax(x, axis, backend=backend)
        return {"y": y} if grad is None else {"y": y, "dx": softmax.softmax_dx(x, grad, axis, backend=backend)}

    return evaluate
