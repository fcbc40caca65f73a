import os
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatedffn.errors import OverloadedError
from gatedffn.server.arena import Arena

BUDGET = 1 << 20


@given(st.lists(st.integers(0, BUDGET // 8) | st.sampled_from(["free oldest", "free newest", "trim"]), max_size=40))
def test_blocks_never_overlap_keep_their_bytes_and_all_come_back(steps):
    arena, held = Arena(BUDGET), []
    for number, step in enumerate(steps):
        if step == "trim":
            arena.trim()
        elif isinstance(step, int) and sum(len(each) for *_, each in held) + step <= BUDGET:
            held.append((*arena.allocate(step), np.full(step, number + 1, np.uint8)))
            arena.memory[held[-1][0] :][:step] = held[-1][2].data
        elif held:
            arena.free([held.pop(0 if step == "free oldest" else -1)[:2]])
        spans = sorted((offset, offset + len(each)) for offset, _, each in held)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        assert all(bytes(arena.memory[offset : offset + len(each)]) == each.tobytes() for offset, _, each in held)
    arena.free([each[:2] for each in held])
    arena.trim()
    assert os.fstat(arena.descriptor).st_blocks == 0
    assert arena.allocate(len(arena.memory))[0] == 0
    with pytest.raises(OverloadedError):
        arena.allocate(1)
    arena.close()
