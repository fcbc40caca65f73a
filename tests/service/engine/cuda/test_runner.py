import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gatedffn.codecs import FLOAT32, raw
from gatedffn.engine.accuracy import Reference
from gatedffn.engine.cuda import Graphs, Ring, StagedRunner
from gatedffn.engine.cuda.runner import BUCKETS
from gatedffn.jobs import Signature
from gatedffn_kernels import FusedFFN, Weights
from gatedffn_kernels.arrays import dtype_name, to_array
from support.maths import expected_ffn, random_rows, random_tensors
from support.server import assert_served_close

TENSORS = random_tensors(6, 10, 5, biases=True)
GRAPHS_EACH = 2 * len(BUCKETS)


@pytest.fixture
def graphs(device):
    return Graphs(Ring(device, slots=2, slot_bytes=1 << 16), most=2 * GRAPHS_EACH)


def load(graphs, tensors=TENSORS, wrap=lambda kernel: kernel, dtype=torch.float32, hidden=False):
    """A runner, and why it lacks graphs."""
    weights = Weights.named(tensors, "relu").to(graphs.ring.device)
    kernel = wrap(FusedFFN(weights, backend="torch").kernel)
    runner = StagedRunner(
        weights.spec, Signature(dtype_name(dtype), hidden), 700, graphs.ring, lambda x: kernel(x, hidden)
    )
    graphs.ring.wait_for_weights()
    return runner, None if hidden else graphs.add(runner, Reference(weights))


def check(runner, *sizes, dtype=torch.float32, tensors=TENSORS, seed=0):
    x = random_rows(sum(sizes), 6, dtype=dtype, seed=seed)
    outputs = [torch.empty(len(x), width, dtype=dtype) for _, width in runner.outputs]
    runner(len(x), [[raw(to_array(part)) for part in each.split(sizes)] for each in (x, *outputs)])
    for got, expected in zip(outputs, expected_ffn(tensors, "relu", x), strict=False):
        assert_served_close(got, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_batches_in_between_and_beyond_the_buckets_are_right(dtype, graphs):
    runner, failure = load(graphs, dtype=dtype)
    assert (failure, len(runner.graphs)) == (None, GRAPHS_EACH)
    for each in (runner, load(graphs, dtype=dtype, hidden=True)[0]):
        for sizes in [(1,), (1, 3), (2, 3), (64,), (200, 56), (257,), (300, 1, 399)]:
            check(each, *sizes, dtype=dtype)


def test_a_small_batch_is_one_replay_and_a_large_one_is_none(graphs, fake):
    runner, _ = load(graphs)
    fake.replays = 0
    check(runner, 3, 4)
    check(runner, 300)
    assert fake.replays == 1


def test_padding_rows_hold_nothing_of_an_earlier_request(graphs):
    def leaky(kernel):
        """Any NaN among the rows makes them all NaN."""
        return lambda x, hidden: kernel(x + 0 * x.sum(), hidden)

    runner, _ = load(graphs, wrap=leaky)
    for _ in graphs.ring.slots:
        assert np.isnan(runner.compute(np.full((16, 6), np.nan, FLOAT32))[0]).all()
    check(runner, 5)


def test_two_batches_are_on_the_device_at_once(graphs):
    both = threading.Barrier(2, timeout=10)
    runner, _ = load(graphs)
    kernel = runner.kernel

    def meet(x):
        both.wait()
        return kernel(x)

    runner.kernel = meet
    with ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(lambda seed: check(runner, 300, seed=seed), (1, 2)))) == 2


def test_modules_load_and_go_while_threads_serve(graphs):
    runner, _ = load(graphs)
    done = threading.Event()

    def serve(seed):
        served = 0
        while not done.is_set():
            check(runner, 1 + served % 70, seed=seed + served)
            served += 1
        return served

    with ThreadPoolExecutor(2) as threads:
        serving = [threads.submit(serve, seed) for seed in (0, 1000)]
        try:
            for seed in (1, 2):
                tensors = random_tensors(6, 12, seed=seed)
                other, failure = load(graphs, tensors)
                assert (failure, len(other.graphs)) == (None, GRAPHS_EACH)
                check(other, 9, tensors=tensors)
                del other
        finally:
            done.set()
    assert all(each.result() > 0 for each in serving)


def test_graphs_are_bounded_and_a_removed_module_gives_its_share_back(graphs, caplog):
    runners = [load(graphs)[0] for _ in range(3)]
    assert [len(each.graphs) for each in runners] == [GRAPHS_EACH, GRAPHS_EACH, 0]
    assert "further modules go without" in caplog.text
    check(runners[2], 3)
    runners.clear()
    last, failure = load(graphs)
    assert (failure, len(last.graphs)) == (None, GRAPHS_EACH)
    check(last, 3)


def test_no_graph_is_made_for_a_bucket_that_a_slot_cannot_hold(device):
    runner, failure = load(Graphs(Ring(device, slots=1, slot_bytes=2048)))
    assert failure is None
    assert {rows for _, rows in runner.graphs} == {4, 16}
    check(runner, 1, runner.max_rows - 1)


def test_a_wrong_graph_is_dropped_and_the_others_are_kept(graphs):
    def wrong_at_64(kernel):
        return lambda x, hidden: kernel(x.flip(0) if len(x) == 64 else x, hidden)

    runner, failure = load(graphs, wrap=wrong_at_64)
    assert failure.startswith("a CUDA graph failed: 64 rows of ")
    assert {rows for _, rows in runner.graphs} == set(BUCKETS) - {64}
    check(runner, 40)


def test_an_error_in_a_capture_ends_it_and_leaves_plain_launches(graphs, fake):
    def failing_in_capture(kernel):
        def run(x, hidden):
            if fake.capturing:
                raise RuntimeError("operation not permitted when stream is capturing")
            return kernel(x, hidden)

        return run

    runner, failure = load(graphs, wrap=failing_in_capture)
    assert "not permitted" in failure
    assert not runner.graphs
    check(runner, 3)


def test_an_invalidated_capture_costs_one_graph_and_not_every_later_one(graphs, fake, caplog):
    faults = [RuntimeError("operation not permitted when stream is capturing")]

    def invalidating_once(kernel):
        def run(x, hidden):
            if fake.capturing and len(x) == 64 and faults:
                fake.capturing.is_invalidated = True
                raise faults.pop()
            return kernel(x, hidden)

        return run

    runner, failure = load(graphs, wrap=invalidating_once)
    assert "previous error during capture" in failure
    assert "not permitted" in caplog.text
    assert len(runner.graphs) == GRAPHS_EACH - 1
    check(runner, 3)


def test_a_batch_that_runs_out_of_memory_leaves_its_slot_idle_and_free(graphs, fake):
    runner, _ = load(graphs)

    def exhausted(x):
        raise torch.OutOfMemoryError

    failing = StagedRunner(Weights.named(TENSORS, "relu").spec, Signature("float32"), 9, graphs.ring, exhausted)
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            check(failing, 2)
    assert not any(slot.stream.waiting for slot in graphs.ring.slots)
    check(runner, 2)


def test_the_fake_shows_a_missing_wait(graphs, fake, monkeypatch):
    runner, _ = load(graphs)
    for slot in graphs.ring.slots:
        monkeypatch.setattr(slot.stream, "synchronize", lambda: None)
    with pytest.raises(AssertionError, match="off by"):
        check(runner, 3)
