"""A mixture's (row, expert) pairs, sorted by expert."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from gatedffn_kernels.arrays import Array
from gatedffn_kernels.cpu.compiler import compile_entry
from gatedffn_kernels.cpu.matrices import address_of, write_float32
from gatedffn_kernels.errors import InputError

# The count of pairs, and the addresses of their int32 rows, int32 slots and float32 weights.
Pairs = tuple[int, int, int, int]


def sort_pairs(slots: Array, weights: Array, held: int) -> tuple[Pairs, Array]:
    """The pairs whose slot is not −1, and the memory that they lie in. Both arrays are [rows, k]."""
    memory = np.empty((5, max(slots.size, held + 1)), np.int32)
    pairs: Pairs = compiled()(slots, weights, held, memory)
    if pairs[0] < 0:
        raise InputError(f"the slots run from {slots.min()} to {slots.max()}, but must be −1 to {held - 1}")
    return pairs, memory


@cache
def compiled() -> Callable[..., Any]:
    slots, weights = (types.Array(each, 2, "A", readonly=True) for each in (types.int32, types.float32))
    return compile_entry(_counting_sort, slots, weights, types.int64, types.int32[:, ::1])


def _counting_sort(slots: Array, weights: Array, held: int, memory: Array) -> tuple[Any, ...]:
    """The slots are read once, so a caller that changes them meanwhile cannot lead it out of bounds."""
    rows, k = slots.shape
    pair_rows, pair_slots, pair_weights, checked = memory[0], memory[1], memory[2], memory[3]
    places = memory[4]  # counts by slot + 1, and then where each slot's next pair goes
    for slot in range(held + 1):
        places[slot] = 0
    for row in range(rows):
        for pick in range(k):
            checked[row * k + pick] = slot = slots[row, pick]
            if slot < -1 or slot >= held:
                return -1, 0, 0, 0
            places[slot + 1] += 1
    places[0] = 0
    for slot in range(held):
        places[slot + 1] += places[slot]
    for row in range(rows):
        for pick in range(k):
            slot = checked[row * k + pick]
            if slot >= 0:
                pair = places[slot]
                pair_rows[pair], pair_slots[pair], places[slot] = row, slot, pair + 1
                write_float32(address_of(pair_weights), pair, weights[row, pick])
    return np.int64(places[held]), address_of(pair_rows), address_of(pair_slots), address_of(pair_weights)
