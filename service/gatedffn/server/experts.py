"""A request's `expert_ids` and `expert_weights`: checked, and turned into what a mixture's kernel takes."""

from functools import lru_cache

import numpy as np

from gatedffn.codecs import FLOAT32, FLOAT64, Array, cast
from gatedffn.errors import InvalidError
from gatedffn.jobs import MAX_TOP_K, SLOT, USUAL_TOP_K
from gatedffn.messages import ModuleSpec
from gatedffn.server.exchange import Exchange
from gatedffn_kernels.spec import NOT_HELD, SKIPPED

ROUTING = ("expert_ids", "expert_weights")
CHECKING_BYTES = 48  # for each id: itself, its weight, and the copies made here
IDS_SHOWN = 8


def read_routing(
    exchange: Exchange, module: ModuleSpec, leading: tuple[int, ...], routing: dict[str, Array], hidden: bool
) -> tuple[Array, Array]:
    """The slots and the weights, each [rows, k]. Ids that came as JSON are float64."""
    name, spec = module.name, module.spec
    if not spec.experts:
        raise InvalidError(f"{' and '.join(routing)} came, but {name} is not a mixture of experts")
    if missing := [each for each in ROUTING if each not in routing]:
        raise InvalidError(
            f"{name} is a mixture of experts, so it needs {' and '.join(missing)}, shaped […, k]; "
            f"one expert alone is the module {name}.{spec.expert_ids[0]}"
        )
    if hidden:
        raise InvalidError(
            f"a mixture has no single hidden; ask one expert for it, such as {name}.{spec.expert_ids[0]}"
        )
    ids, weights = routing["expert_ids"], routing["expert_weights"]
    _check_shapes(ids.shape, weights.shape, leading)
    top_k = ids.shape[-1]
    padded = max(top_k, spec.top_k or USUAL_TOP_K)  # so that it shares batches and CUDA graphs with the usual request
    rows = ids.size // top_k if top_k else int(np.prod(leading))
    exchange.hold(exchange.held + CHECKING_BYTES * rows * padded)

    slots, weights = _find_slots(module, ids), cast(weights, FLOAT32)
    if not np.isfinite(weights).all():
        if (faulty := ~np.isfinite(weights) & (slots != SKIPPED)).any():
            raise InvalidError(
                f"{_first('expert_weights', routing['expert_weights'], faulty)}, but must be finite in float32"
            )
        weights = np.where(slots == SKIPPED, 0, weights)
    all_slots, all_weights = np.full((rows, padded), SKIPPED, SLOT), np.zeros((rows, padded), FLOAT32)
    all_slots[:, :top_k], all_weights[:, :top_k] = slots.reshape(rows, top_k), weights.reshape(rows, top_k)
    return all_slots, all_weights


def _check_shapes(ids: tuple[int, ...], weights: tuple[int, ...], leading: tuple[int, ...]) -> None:
    if (not ids or ids[:-1] != leading) and not ids == leading == (0,):  # JSON's empty list is zero rows
        raise InvalidError(f"expert_ids has shape {list(ids)}, but x needs [{', '.join(map(str, (*leading, 'k')))}]")
    if weights != ids:
        raise InvalidError(f"expert_weights has shape {list(weights)}, but expert_ids has {list(ids)}")
    if ids[-1] > MAX_TOP_K:
        raise InvalidError(f"expert_ids gives each row {ids[-1]} experts, but the most is {MAX_TOP_K}")


def _find_slots(module: ModuleSpec, ids: Array) -> Array:
    if ids.dtype.kind not in "iu" and ids.dtype != FLOAT64:
        raise InvalidError(f"expert_ids is {ids.dtype}, but must be integers")
    table, numbers = _slot_table(module), cast(ids, FLOAT64)
    bounded = np.fmin(np.fmax(numbers, -2), len(table) - 3).astype(np.intp)  # NaN becomes −2
    slots: Array = table[bounded + 2]
    if (faulty := (slots == NOT_HELD) | (bounded != numbers)).any():
        held = module.spec.expert_ids
        is_run = held == tuple(range(held[0], held[-1] + 1))
        listed = ", ".join(map(str, held[:IDS_SHOWN])) + (", …" if len(held) > IDS_SHOWN else "")
        raise InvalidError(
            f"{_first('expert_ids', ids, faulty)}, but {module.name} holds the experts "
            f"{f'{held[0]} to {held[-1]}' if is_run else listed}, and -1 skips a slot"
        )
    return slots


@lru_cache(maxsize=1024)
def _slot_table(module: ModuleSpec) -> Array:
    return np.array(module.spec.slot_table(), SLOT)


def _first(name: str, values: Array, faulty: Array) -> str:
    index = tuple(np.argwhere(faulty)[0])
    return f"{name}{''.join(f'[{each}]' for each in index)} is {float(values[index]):.15g}"
