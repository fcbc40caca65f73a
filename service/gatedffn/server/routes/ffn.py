"""`POST /ffn` and `POST /ffn/{variant}`"""

from typing import Annotated

from fastapi import APIRouter, Path

from gatedffn.codecs import FLOAT32, FLOAT64, Array
from gatedffn.engine.module import Module
from gatedffn.errors import InvalidError, NotFoundError, quote
from gatedffn.server.exchange import Answer, Exchange
from gatedffn.server.openapi import takes, tensor_route
from gatedffn.server.rows import compute_rows
from gatedffn.server.schemas import FFNAnswer, FFNOptions, FFNRequest, ResidentRequest
from gatedffn.server.tensors import Call, Fields, check_metadata, read_call
from gatedffn_kernels import UnknownNameError, Weights
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.arrays import to_tensor
from gatedffn_kernels.spec import TENSOR_NAMES

router = APIRouter(tags=["FFN"])

FIELDS = Fields(FFNOptions, ("x", *TENSOR_NAMES))
COLUMN_BYTES = 48  # the CPU kernel's scales, biases and parameter, for each column of a posted layer
OUTPUTS = ("y", "hidden")
DEMO_ROW = {"x": [1, 2, 3, 4]}
DEMO_WEIGHTS = {"x": [1, 0], "w_gate": [[1], [0]], "w_up": [[2], [0]], "w_down": [[1, -1]]}


@router.post("/ffn/{variant}", summary="Run a resident module, or posted weights", **tensor_route(FFNAnswer))
async def run_variant(
    exchange: Annotated[Exchange, takes(FFNOptions, FFNRequest, resident=DEMO_ROW, posted_weights=DEMO_WEIGHTS)],
    variant: Annotated[
        str, Path(description="A gated name or an activation.", openapi_examples={"swiglu": {"value": "swiglu"}})
    ],
) -> Answer:
    """y = [f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)]·w_down + b_down, with the leading shape of x."""
    try:
        activation, gated = find_variant(variant)
    except UnknownNameError:
        if variant in exchange.service.registry:
            raise NotFoundError(f"{variant} is a module, not a variant; send module={variant} to /ffn") from None
        raise
    call = await read_call(exchange, FIELDS)
    if len(call.tensors) > 1 and not call.tensors.keys().isdisjoint(TENSOR_NAMES):
        return await _run_posted(call, variant)
    wanted = activation.gated_name if gated else activation.name
    module = _find_module(call, wanted)
    if module.spec.variant != wanted:
        actual = module.spec.variant
        raise InvalidError(f"{module.name} is a {actual} module, not {wanted}; send it to /ffn/{actual} or /ffn")
    return await _run_resident(call, module)


@router.post("/ffn", summary="Run a resident module, whatever its variant", **tensor_route(FFNAnswer))
async def run_module(
    exchange: Annotated[Exchange, takes(FFNOptions, ResidentRequest, demo={"module": "demo.geglu", **DEMO_ROW})],
) -> Answer:
    call = await read_call(exchange, FIELDS)
    if not call.tensors.keys().isdisjoint(TENSOR_NAMES):
        raise InvalidError("weights do not say which activation they are for; send them to /ffn/{variant}")
    return await _run_resident(call, _find_module(call, None))


def _find_module(call: Call[FFNOptions], variant: str | None) -> Module:
    registry, name = call.exchange.service.registry, call.options.module
    return registry.sole(variant) if name is None else registry.get(name)


async def _run_resident(call: Call[FFNOptions], module: Module) -> Answer:
    dtype, options = call.dtype_of("x"), call.options
    if len(call.tensors) > 1 or options.alpha is not None or options.beta is not None:
        raise InvalidError(f"{' and '.join(call.take_parameters())} came, but a resident module owns its parameters")
    x = call.take("x", FLOAT32 if dtype == FLOAT64 else dtype)
    outputs = await compute_rows(call.exchange, module, x, options.hidden, call.is_binary)
    return await call.answer(dict(zip(OUTPUTS, outputs, strict=False)), module=module.name)


async def _run_posted(call: Call[FFNOptions], variant: str) -> Answer:
    exchange, hidden = call.exchange, call.options.hidden
    if call.options.module is not None:
        raise InvalidError(f"module is {quote(call.options.module)}, but the body has weights; give one or the other")
    check_metadata(call.metadata, variant)
    engine = exchange.service.engine
    x = call.take("x", call.dtype_of("x"))
    parameters = {name: to_tensor(value) for name, value in call.take_parameters().items()}
    arrays = call.take_rest()
    wide = max(4, x.itemsize, *(array.itemsize for array in arrays.values()))
    weight_bytes = _weight_bytes(list(arrays.values()), wide)
    exchange.hold(x.nbytes + weight_bytes)

    def build() -> Module:
        weights = Weights.named({name: to_tensor(array) for name, array in arrays.items()}, variant, **parameters)
        return engine.posted(weights, in_float64=wide == 8)

    module = await exchange.run(weight_bytes // 8, build)  # at worst a copy, which is quicker than JSON
    o = module.spec
    working_bytes = min(x.size // o.d_model, engine.max_rows) * (o.d_model + 3 * o.d_ff + o.d_out) * wide
    outputs = await compute_rows(exchange, module, x, hidden, call.is_binary, weight_bytes + working_bytes)
    return await call.answer(dict(zip(OUTPUTS, outputs, strict=False)), module=None)


def _weight_bytes(arrays: list[Array], wide: int) -> int:
    """The weights, a copy of any that are narrower than `wide` bytes, and the kernel's constants for each column."""
    copies = sum(array.size * wide for array in arrays if array.itemsize < wide)
    longest = max((length for array in arrays if array.size for length in array.shape), default=0)
    return sum(array.nbytes for array in arrays) + copies + COLUMN_BYTES * longest
