import asyncio
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatedffn.engine.batcher import TURN_SECONDS, Batcher, Job
from gatedffn.engine.cores import Cores
from gatedffn.metrics import Metrics


class Device:
    """Doubles and negates its rows, records each batch, and can be held still."""

    def __init__(self):
        self.batches = []
        self.threads = set()
        self.free = threading.Event()
        self.free.set()

    def job(self, key, rows, first=0, **options):
        def run(parts):
            self.batches.append((key, [len(part) for part in parts]))
            self.threads.add(threading.current_thread())
            assert self.free.wait(30)
            if key == "failing":
                raise ZeroDivisionError
            x = np.concatenate(parts)
            return 2 * x, -x

        return Job(run, np.arange(first, first + rows)[:, None], key, **options)


def batches_of(jobs, max_rows=4):
    """The batches that one lane runs for jobs that all arrive while it is busy."""
    device = Device()

    async def scenario():
        batcher = Batcher(1, max_rows, Metrics())
        device.free.clear()
        tasks = [asyncio.create_task(batcher.compute(device.job("busy", 1)))]
        while not device.batches:
            await asyncio.sleep(0.001)
        tasks += [asyncio.create_task(batcher.compute(device.job(*job))) for job in jobs]
        await asyncio.sleep(0)
        device.free.set()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(scenario())
    return device.batches[1:]


def test_a_batch_takes_what_waits_up_to_the_row_budget():
    assert batches_of([("a", 1), ("a", 2), ("a", 1), ("a", 3), ("a", 2)]) == [("a", [1, 2, 1]), ("a", [3]), ("a", [2])]


def test_modules_take_turns():
    assert [key for key, _ in batches_of([("a", 4)] * 3 + [("b", 4), ("c", 1)])] == ["a", "b", "c", "a", "a"]


def test_a_large_job_goes_in_slices_and_lets_small_ones_by():
    assert batches_of([("a", 10), ("a", 1), ("a", 1)]) == [("a", [4]), ("a", [1, 1]), ("a", [4]), ("a", [2])]


def test_jobs_without_a_key_share_no_batch_and_take_one_turn_between_them():
    assert batches_of([(None, 1), (None, 1), ("a", 1)]) == [(None, [1]), ("a", [1]), (None, [1])]


@pytest.mark.parametrize(("jobs", "inline"), [(3, True), (4, False)])
def test_only_a_quick_batch_runs_on_the_event_loop(jobs, inline):
    device = Device()

    async def scenario():
        batcher = Batcher(1, 8, Metrics())
        await asyncio.gather(*(batcher.compute(device.job("a", 1, inline_rows=3)) for _ in range(jobs)))

    asyncio.run(scenario())
    assert device.batches == [("a", [1] * jobs)]
    assert (device.threads == {threading.main_thread()}) is inline


@pytest.mark.parametrize(
    ("overlap", "rows", "inline", "threads"), [(False, 5, True, []), (True, 5, False, [1]), (True, 6, False, [])]
)
def test_a_short_batch_takes_its_turn_on_the_loop_or_leaves_it_a_core(overlap, rows, inline, threads):
    device, used = Device(), []
    cores = Cores(2, used.append, lambda: None)
    cores.overlap = overlap

    async def scenario():
        await Batcher(1, 8, Metrics(), cores=cores).compute(device.job("a", rows, inline_rows=3, turn_rows=5))

    asyncio.run(scenario())
    assert (device.threads == {threading.main_thread()}, used) == (inline, threads)


def test_the_loop_leaves_the_other_modules_to_a_lane_once_its_turn_is_over():
    ran_inline = []

    def run(parts):
        ran_inline.append(threading.current_thread() is threading.main_thread())
        time.sleep(2 * TURN_SECONDS)
        return tuple(parts)

    async def scenario():
        batcher = Batcher(1, 8, Metrics())
        await asyncio.gather(*(batcher.compute(Job(run, np.ones((1, 1)), key, inline_rows=8)) for key in "abc"))

    asyncio.run(scenario())
    assert ran_inline[1:] == [False, False]


@settings(max_examples=150)
@given(
    lanes=st.integers(1, 2),
    max_rows=st.integers(1, 9),
    plans=st.lists(
        st.fixed_dictionaries(
            {
                "key": st.sampled_from(["a", "b", None, "failing"]),
                "rows": st.integers(1, 25),
                "inline_rows": st.integers(0, 6),
                "delay": st.integers(0, 8),
                "patience": st.none() | st.integers(0, 8),
            }
        ),
        max_size=14,
    ),
)
def test_every_job_gets_its_own_rows_or_its_own_failure_whoever_gives_up(lanes, max_rows, plans):
    device = Device()

    async def pause(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    async def client(batcher, first, key, rows, inline_rows, delay, patience):
        await pause(delay)
        task = asyncio.create_task(batcher.compute(device.job(key, rows, first, inline_rows=inline_rows)))
        if patience is not None:
            await pause(patience)
            task.cancel()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        if isinstance(outcome, asyncio.CancelledError):
            assert patience is not None
        elif key == "failing":
            assert isinstance(outcome, ZeroDivisionError)
        else:
            x = range(first, first + rows)
            assert [each.ravel().tolist() for each in outcome] == [[2 * v for v in x], [-v for v in x]]

    async def scenario():
        batcher = Batcher(lanes, max_rows, Metrics())
        async with asyncio.timeout(30):
            await asyncio.gather(*(client(batcher, 100 * number, **plan) for number, plan in enumerate(plans)))
        assert batcher.rows == 0

    asyncio.run(scenario())
    assert all(sum(sizes) <= max_rows for _, sizes in device.batches)
