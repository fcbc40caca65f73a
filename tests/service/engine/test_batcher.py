from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from gatedffn.engine.batcher import Batcher


@dataclass(eq=False)
class Work:
    key: str
    rows: int
    taken: int = 0


def batches_of(works, max_rows=4):
    batcher = Batcher()
    for work in works:
        batcher.add(work.key, max_rows, work)
    return list(iter(batcher.take, []))


def sizes_of(jobs):
    batches = batches_of([Work(*job) for job in jobs])
    return [(batch[0][0].key, [stop - start for _, start, stop in batch]) for batch in batches]


def test_a_batch_takes_what_waits_up_to_the_row_budget():
    assert sizes_of([("a", 1), ("a", 2), ("a", 1), ("a", 3), ("a", 2)]) == [("a", [1, 2, 1]), ("a", [3]), ("a", [2])]


def test_modules_take_turns():
    assert [key for key, _ in sizes_of([("a", 4)] * 3 + [("b", 4), ("c", 1)])] == ["a", "b", "c", "a", "a"]


def test_a_large_job_goes_in_slices_and_lets_small_ones_by():
    assert sizes_of([("a", 10), ("a", 1), ("a", 1)]) == [("a", [4]), ("a", [1, 1]), ("a", [4]), ("a", [2])]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 25)), max_size=14), st.integers(1, 9))
def test_every_row_that_is_still_wanted_is_taken_once_and_in_order(jobs, max_rows):
    works = [Work(*job) for job in jobs]  # one with no rows stands for a job that was cancelled
    rows = {work: [] for work in works}
    for batch in batches_of(works, max_rows):
        assert len({work.key for work, _, _ in batch}) == 1
        assert 0 < sum(stop - start for _, start, stop in batch) <= max_rows
        for work, start, stop in batch:
            rows[work] += range(start, stop)
    assert list(rows.values()) == [list(range(count)) for _, count in jobs]
