"""`POST /ffn` and `POST /ffn/{variant}`"""

from typing import Annotated

from fastapi import Path

from gatedffn.codecs import FLOAT32, FLOAT64
from gatedffn.errors import InvalidError, NotFoundError, quote
from gatedffn.messages import ModuleSpec
from gatedffn.server.catalog import expert_of
from gatedffn.server.exchange import Exchange, RawResponse
from gatedffn.server.experts import ROUTING
from gatedffn.server.openapi import takes, tensor_route
from gatedffn.server.routing import new_router
from gatedffn.server.rows import check_digest, check_flops, compute_rows, count_rows, output_widths
from gatedffn.server.schemas import FFNOptions, FFNRequest, FFNResponse, ResidentRequest
from gatedffn.server.tasks import compute_task
from gatedffn.server.tensors import Call, Fields, check_activation, read_call
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.errors import UnknownNameError
from gatedffn_kernels.spec import TENSOR_NAMES, Clamps, spec_of

router = new_router("FFN")

FIELDS = Fields(FFNOptions, ("x", *ROUTING, *TENSOR_NAMES))


@router.post("/ffn/{variant}", summary="Run a resident module, or posted weights", **tensor_route(FFNResponse))
async def run_variant(
    exchange: Annotated[Exchange, takes(FFNOptions, FFNRequest)],
    variant: Annotated[str, Path(description="A gated name or an activation.")],
) -> RawResponse:
    """y = [f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)]·w_down + b_down, with the leading shape of x."""
    try:
        activation, gated = find_variant(variant)
    except UnknownNameError:
        if variant in exchange.worker.catalog.modules:
            raise NotFoundError(f"{variant} is a module, not a variant; send module={variant} to /ffn") from None
        raise
    call = await read_call(exchange, FIELDS)
    if len(call.tensors) > 1 and not call.tensors.keys().isdisjoint(TENSOR_NAMES):
        return await _run_posted(call, variant)
    wanted = activation.gated_name if gated else activation.name
    module = _find_module(call, wanted)
    if (actual := module.variant) != wanted:
        raise InvalidError(f"{module.name} is a {actual} module, not {wanted}; send it to /ffn/{actual} or /ffn")
    return await _run_resident(call, module)


@router.post("/ffn", summary="Run a resident module, whatever its variant", **tensor_route(FFNResponse))
async def run_module(exchange: Annotated[Exchange, takes(FFNOptions, ResidentRequest)]) -> RawResponse:
    """For a mixture of experts, y = Σⱼ expert_weights[…, j] · FFN_{expert_ids[…, j]}(x)."""
    call = await read_call(exchange, FIELDS)
    if not call.tensors.keys().isdisjoint(TENSOR_NAMES):
        raise InvalidError("weights do not say which activation they are for; send them to /ffn/{variant}")
    return await _run_resident(call, _find_module(call, None))


def _find_module(call: Call[FFNOptions], variant: str | None) -> ModuleSpec:
    catalog, name = call.exchange.worker.catalog, call.options.module
    if name is not None:
        return catalog.get(name)
    module = catalog.sole(variant)
    if len(held := module.spec.expert_ids) == 1 and call.tensors.keys().isdisjoint(ROUTING):
        return expert_of(module, held[0])  # the only FFN that fits
    return module


async def _run_resident(call: Call[FFNOptions], module: ModuleSpec) -> RawResponse:
    dtype, options, tensors = call.dtype_of("x"), call.options, call.tensors
    if options.digest is not None:
        check_digest(module, options.digest)
    routing = {name: tensors.pop(name) for name in ROUTING if name in tensors} if len(tensors) > 1 else {}
    if len(tensors) > 1 or options.sets_parameters:
        given = " and ".join([*call.take_parameters(), *options.clamps()])
        raise InvalidError(f"{given} came, but a resident module owns its parameters")
    x = call.take("x", FLOAT32 if dtype == FLOAT64 else dtype)
    outputs = await compute_rows(call.exchange, module, x, routing, options.hidden, call.is_binary)
    return await call.respond(outputs, module=module.name)


async def _run_posted(call: Call[FFNOptions], variant: str) -> RawResponse:
    exchange, options = call.exchange, call.options
    if options.module is not None:
        raise InvalidError(f"module is {quote(options.module)}, but the body has weights; give one or the other")
    if unwanted := [name for name in ROUTING if name in call.tensors] + ["digest"] * (options.digest is not None):
        raise InvalidError(f"{' and '.join(unwanted)} came with posted weights, but can go only to a resident module")
    check_activation(call.metadata, variant)
    x = call.take("x", call.dtype_of("x"))
    parameters, weights, clamps = call.take_parameters(), call.take_rest(), options.clamps()
    spec = spec_of({name: each.shape for name, each in weights.items()}, variant, clamps=Clamps.of(**clamps))
    leading, rows = count_rows(x.shape, spec, "the posted FFN")
    check_flops(rows, spec.flops_per_row, exchange.worker.settings.max_flops)

    widest = max(4, x.itemsize, *(each.itemsize for each in weights.values()))
    found = await compute_task(
        exchange,
        variant,
        clamps,
        {"x": x.reshape(rows, spec.d_model), **weights, **parameters},
        {name: (*leading, width) for name, width in output_widths(spec, options.hidden).items()},
        is_binary=call.is_binary,
        is_ffn=True,
        working_bytes=sum(each.size * widest for each in weights.values() if each.itemsize < widest),  # wider copies
    )
    return await call.respond(found, module=None)
