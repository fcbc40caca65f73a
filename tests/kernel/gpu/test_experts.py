"""The Triton mixture against float64: in the interpreter, or on the GPU if there is one."""

import pytest
import torch

from gatedffn_kernels import FusedExperts, reference
from gatedffn_kernels.gpu import Experts, experts
from gatedffn_kernels.spec import QUANTIZED_FORMATS, Clamps
from support.maths import assert_rows_close, random_rows
from support.tiles import DEVICE, OPERANDS, gpu_with, name_of, random_weights, tiles_of


def inputs(slots, d_model, dtype=torch.float32):
    slots = torch.as_tensor(slots, dtype=torch.int32)
    x, routing = random_rows(len(slots), d_model, dtype=dtype), random_rows(*slots.shape, seed=2).abs() + 0.1
    return x.to(DEVICE), slots.to(DEVICE), routing.to(DEVICE)


def random_slots(rows, picks, held, seed=0):
    return torch.randint(-1, held, (rows, picks), generator=torch.Generator().manual_seed(seed))


def assert_right(weights, *arguments, gpu=None):
    assert_rows_close(Experts(weights, gpu)(*arguments), reference.experts(weights, *arguments).cpu())


@pytest.mark.parametrize("tile", tiles_of("experts_up", "experts_down"), ids=name_of)
def test_every_tile_is_right_for_an_expert_with_two_tiles_one_with_a_few_rows_and_one_with_none(tile):
    dtype, format = OPERANDS[tile.product]
    slots = [[2, 0 if row % 7 == 0 else -1] for row in range(tile.block_m + 3)]
    weights = random_weights(70, 50, 130, format=format, experts=3, biases=True)
    assert_right(weights, *inputs(slots, 70, dtype), gpu=gpu_with(tile))


@pytest.mark.parametrize("slots", [[[1, -1, 1, 0]], [[1, 1, 1], [-1, 0, 1]], [[0] * 11, [1] * 11]], ids=str)
def test_an_expert_may_repeat_in_a_row_and_a_skipped_pick_adds_nothing_whatever_its_weight(slots):
    x, slots, routing = inputs(slots, 8)
    assert_right(random_weights(8, 8, experts=2, biases=True), x, slots, routing.masked_fill(slots < 0, torch.nan))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_row_with_every_pick_skipped_is_zero(rows):
    y = Experts(random_weights(8, 8, experts=2, biases=True))(*inputs([[-1, -1]] * rows, 8))
    assert y.tolist() == [[0] * 8] * rows


@pytest.mark.parametrize("routing_on_input", [False, True])
@pytest.mark.parametrize(
    "options", [{"gated": False, "activation": "relu2"}, {"clamps": Clamps(0.5, up_offset=1)}], ids=["plain", "clamped"]
)
def test_plain_and_clamped_experts_with_the_routing_weight_at_either_end(options, routing_on_input):
    weights = random_weights(8, 20, experts=2, biases=True, **options).as_part(2, routing_on_input=routing_on_input)
    assert_right(weights, *inputs([[0, 1], [1, -1]], 8))


def test_more_pairs_than_the_sort_takes_at_once_and_more_tiles_than_a_group(monkeypatch):
    monkeypatch.setattr(experts, "SORT_BLOCK", 32)
    assert_right(random_weights(8, 8, 70, experts=11), *inputs(random_slots(25, 3, 11), 8, torch.bfloat16))


def test_a_row_that_is_not_finite_spoils_no_other():
    weights, (x, slots, routing) = random_weights(8, 8, experts=2), inputs([[0], [0], [1]], 8)
    x[1] = torch.nan
    y = Experts(weights)(x, slots, routing)
    assert y[1].isnan().all()
    assert_rows_close(y[::2], reference.experts(weights, x, slots, routing)[::2].cpu())


def test_routes_may_lie_at_any_address():
    weights = random_weights(8, 8, experts=2)
    kernel, arguments = Experts(weights), inputs([[0], [1], [0]], 8)
    for first in range(3):
        some = [each[first:] for each in arguments]
        assert_rows_close(kernel(*some), reference.experts(weights, *some).cpu())


@pytest.mark.parametrize("format", ["bfloat16", "mxfp4"])
def test_one_expert_is_a_dense_kernel_on_the_same_memory(format):
    weights, x = random_weights(20, 30, format=format, experts=3, biases=True), random_rows(2, 20).to(DEVICE)
    kernel = Experts(weights)
    for got, expected in zip(kernel.expert(2)(x, True), reference.ffn(weights.expert(2), x), strict=True):
        assert_rows_close(got, expected.cpu())
    assert kernel.expert(2).weights.up.weight.data_ptr() == kernel.weights.up.weight[2].data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 900])
def test_a_graph_replays_with_other_routes(rows):
    weights = random_weights(300, 200, experts=12)
    module, static = FusedExperts(weights), inputs(random_slots(rows, 4, 12), 300, torch.bfloat16)
    module(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(*static)
    for slots in (random_slots(rows, 4, 12, seed=1), torch.full((rows, 4), 7), random_slots(rows, 4, 2)):
        static[1].copy_(slots)
        graph.replay()
        assert_rows_close(y, reference.experts(weights, *static).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", *QUANTIZED_FORMATS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_real_size_is_accurate_and_gives_the_same_bits_every_time(dtype, format):
    """A race shows only on a busy GPU, and not in every run."""
    weights = random_weights(2048, 768, format=format, experts=16)
    kernel = Experts(weights)
    for rows in (1, 5, 40, 80, 300, 2000):
        arguments = inputs(random_slots(rows, 8, 16), 2048, dtype)
        y = kernel(*arguments)
        assert_rows_close(y, reference.experts(weights, *arguments).cpu())
        assert all(torch.equal(each, y) for each in [kernel(*arguments) for _ in range(30)])
