import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gatedffn.codecs import FLOAT32
from gatedffn.engine.accuracy import REQUEST_DTYPES, Probe
from gatedffn.engine.cuda import Graphs, Ring, StagedRunner
from gatedffn.engine.cuda.batches import BUCKETS
from gatedffn_kernels import FusedFFN, Weights
from gatedffn_kernels.arrays import to_array, to_tensor
from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors

TENSORS = random_tensors(6, 10, 5, biases=True)
GRAPHS_EACH = 2 * len(REQUEST_DTYPES) * len(BUCKETS)


@pytest.fixture
def graphs(device):
    return Graphs(Ring(device, slots=2, slot_bytes=1 << 14), most=2 * GRAPHS_EACH)


def load(graphs, tensors=TENSORS, wrap=lambda kernel: kernel):
    """A runner, and why it lacks graphs."""
    weights = Weights.named(tensors, "relu").to(graphs.ring.device)
    runner = StagedRunner(graphs.ring, wrap(FusedFFN(weights, backend="torch").kernel), weights.spec)
    return runner, graphs.add(runner, Probe(weights))


def check(runner, *sizes, dtype=torch.float32, hidden=False, tensors=TENSORS, seed=0):
    x = random_rows(sum(sizes), 6, dtype=dtype, seed=seed)
    outputs = runner([to_array(part) for part in x.split(sizes)], hidden)
    assert len(outputs) == 1 + hidden
    for got, expected in zip(outputs, expected_ffn(tensors, "relu", x), strict=False):
        assert to_tensor(got).dtype == dtype
        assert_rows_close(to_tensor(got), expected)
    return outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_batches_in_between_and_beyond_the_buckets_and_beyond_a_slot_are_right(dtype, graphs):
    runner, failure = load(graphs)
    assert (failure, len(runner.graphs)) == (None, GRAPHS_EACH)
    for sizes in [(1,), (1, 3), (2, 3), (64,), (200, 56), (257,), (700, 1, 900)]:
        check(runner, *sizes, dtype=dtype)
        check(runner, *sizes, dtype=dtype, hidden=True)


def test_a_small_batch_is_one_replay_and_a_large_one_or_hidden_is_none(graphs, fake):
    runner, _ = load(graphs)
    fake.replays = 0
    check(runner, 3, 4)
    check(runner, 300)
    check(runner, 3, hidden=True)
    assert fake.replays == 1


def test_an_answer_outlives_later_batches(graphs):
    runner, _ = load(graphs)
    (first,) = check(runner, 3)
    kept = first.copy()
    for seed in range(1, 4):
        check(runner, 4, seed=seed)
    assert np.array_equal(first, kept)


def test_padding_rows_hold_nothing_of_an_earlier_request(graphs):
    def leaky(kernel):
        """Any NaN among the rows spoils them all."""
        return lambda x, hidden: kernel(x + 0 * x.sum(), hidden)

    runner, _ = load(graphs, wrap=leaky)
    for _ in graphs.ring.slots:
        assert np.isnan(runner([np.full((16, 6), np.nan, FLOAT32)], False)[0]).all()
    check(runner, 5)


def test_two_batches_are_on_the_device_at_once(graphs):
    both = threading.Barrier(2, timeout=10)
    runner, _ = load(graphs)
    kernel = runner.kernel

    def meet(x, hidden):
        both.wait()
        return kernel(x, hidden)

    runner.kernel = meet
    with ThreadPoolExecutor(2) as lanes:
        assert len(list(lanes.map(lambda seed: check(runner, 300, seed=seed), (1, 2)))) == 2


def test_modules_load_and_go_while_lanes_serve(graphs):
    runner, _ = load(graphs)
    done = threading.Event()

    def lane(seed):
        served = 0
        while not done.is_set():
            check(runner, 1 + served % 70, seed=seed + served)
            served += 1
        return served

    with ThreadPoolExecutor(2) as lanes:
        serving = [lanes.submit(lane, seed) for seed in (0, 1000)]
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


def test_graphs_are_bounded_and_a_removed_module_gives_its_share_back(graphs):
    runners = [load(graphs)[0] for _ in range(3)]
    assert [len(each.graphs) for each in runners] == [GRAPHS_EACH, GRAPHS_EACH, 0]
    check(runners[2], 3)
    runners.clear()
    last, failure = load(graphs)
    assert (failure, len(last.graphs)) == (None, GRAPHS_EACH)
    check(last, 3)


def test_no_graph_is_made_for_a_bucket_that_a_slot_cannot_hold(device):
    runner, failure = load(Graphs(Ring(device, slots=1, slot_bytes=2048)))
    assert failure is None
    assert {rows for _, dtype, rows in runner.graphs if dtype == FLOAT32} == {4, 16}
    check(runner, 20, 100)


def test_a_wrong_graph_is_dropped_and_the_others_are_kept(graphs):
    def wrong_at_64(kernel):
        return lambda x, hidden: kernel(x.flip(0) if len(x) == 64 else x, hidden)

    runner, failure = load(graphs, wrap=wrong_at_64)
    assert failure.startswith("a CUDA graph failed: 64 rows of ")
    assert {rows for _, _, rows in runner.graphs} == set(BUCKETS) - {64}
    check(runner, 40)


def test_an_error_in_a_capture_ends_it_and_leaves_plain_launches(graphs, fake):
    def refusing(kernel):
        def run(x, hidden):
            if fake.capturing:
                raise RuntimeError("operation not permitted when stream is capturing")
            return kernel(x, hidden)

        return run

    runner, failure = load(graphs, wrap=refusing)
    assert "not permitted" in failure
    assert not runner.graphs
    check(runner, 3)


def test_a_spoilt_capture_costs_one_graph_and_not_every_later_one(graphs, fake, caplog):
    faults = [RuntimeError("operation not permitted when stream is capturing")]

    def spoiling_once(kernel):
        def run(x, hidden):
            if fake.capturing and len(x) == 64 and faults:
                fake.capturing.is_spoilt = True
                raise faults.pop()
            return kernel(x, hidden)

        return run

    runner, failure = load(graphs, wrap=spoiling_once)
    assert "previous error during capture" in failure
    assert "not permitted" in caplog.text
    assert len(runner.graphs) == GRAPHS_EACH - 1
    check(runner, 3)


def test_a_batch_that_runs_out_of_memory_leaves_its_slot_idle_and_free(graphs, fake):
    runner, _ = load(graphs)

    def exhausted(x, hidden):
        raise torch.OutOfMemoryError

    failing = StagedRunner(graphs.ring, exhausted, Weights.named(TENSORS, "relu").spec)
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
