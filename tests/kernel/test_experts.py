from math import nan

import pytest
import torch

from gatedffn_kernels import Clamps, FusedExperts, FusedFFN, InputError, Weights, reference
from support.maths import assert_rows_close, expected_experts, expected_ffn, random_routes, random_rows, random_tensors

TENSORS = random_tensors(19, 45, 23, biases=True, experts=5)
GPT_OSS = {"beta": 1.702, "limit": 1.5, "up_offset": 1.0}


@pytest.fixture
def check(backend, device):
    def check(tensors, x, ids, weights, activation="silu", **options):
        on_device = {name: tensor.to(device) for name, tensor in tensors.items()}
        experts = FusedExperts(**on_device, activation=activation, backend=backend, **options)
        y = experts(x.to(device), ids.to(device), weights.to(device))
        assert y.dtype == x.dtype
        assert_rows_close(y, expected_experts(tensors, activation, x, ids, weights, **options))

    return check


def part(ids, **options):
    held = Weights.named({name: tensor[ids] for name, tensor in TENSORS.items()}, "swiglu", stacked=True)
    return held.as_part(5, ids, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_row_is_the_weighted_sum_of_its_clamped_experts(dtype, check):
    check(TENSORS, random_rows(7, 19, dtype=dtype), *random_routes(7, 5, 3), "swish", **GPT_OSS)


def test_float64_rows_keep_their_routing_weights_unrounded(check):
    tensors, (ids, weights) = random_tensors(9, 11, experts=3, dtype=torch.float64), random_routes(4, 3, 2)
    check(tensors, random_rows(4, 9, dtype=torch.float64), ids, weights.double() / 3)


def test_experts_may_be_ungated(check):
    check(random_tensors(19, 45, gated=False, experts=5), random_rows(3, 19), *random_routes(3, 5, 2), "relu2")


def test_an_id_may_repeat_and_minus_one_is_skipped_whatever_its_weight(check):
    ids, weights = torch.tensor([[2, 2], [-1, 4], [-1, -1]]), torch.tensor([[0.5, -2], [nan, 1], [1, 1]])
    check(TENSORS, random_rows(3, 19), ids, weights)


def test_fused_and_transposed_weights_are_read_in_place(check):
    gate_up, down = random_rows(3, 24, 10, seed=4).mT, random_rows(3, 10, 12, seed=5).mT
    tensors = {"w_gate": gate_up[..., ::2], "w_up": gate_up[..., 1::2], "w_down": down}
    ids, weights = random_routes(4, 3, 2)
    check(tensors, random_rows(10, 4).T, ids.T.contiguous().T.to(torch.uint8), weights.double())


@pytest.mark.parametrize(("shape", "k"), [((), 2), ((2, 3), 2), ((0,), 2), ((2,), 0)])
def test_the_leading_shape_is_kept(shape, k, check):
    check(TENSORS, random_rows(*shape, 19), torch.ones(*shape, k, dtype=torch.int32), torch.ones(*shape, k))


def test_the_parts_of_a_layer_add_up_to_the_whole(backend, device):
    x, (ids, weights) = random_rows(6, 19), random_routes(6, 5, 3)
    total = 0
    for held in ([3, 0], [1, 2, 4]):
        own = torch.where(torch.isin(ids, torch.tensor(held)), ids, -1)
        total += FusedExperts(part(held).to(device), backend=backend)(x.to(device), own.to(device), weights.to(device))
    assert_rows_close(total, expected_experts(TENSORS, "silu", x, ids, weights))


def test_llama_4_weights_the_input(backend, device):
    x, (ids, weights) = random_rows(6, 19), random_routes(6, 5, 2)
    experts = FusedExperts(part([0, 1, 2, 3, 4], routing_on_input=True).to(device), backend=backend)
    expected = expected_experts(TENSORS, "silu", x, ids, weights, routing_on_input=True)
    assert_rows_close(experts(x.to(device), ids.to(device), weights.to(device)), expected)


def test_one_expert_runs_as_a_dense_kernel(backend, device):
    x, kernel = random_rows(2, 19), FusedExperts(part([3, 1]).to(device), backend=backend).kernel.expert(1)
    expected = expected_ffn({name: tensor[1] for name, tensor in TENSORS.items()}, "silu", x)
    for got, wanted in zip(kernel(x.to(device), True), expected, strict=True):
        assert_rows_close(got, wanted)


@pytest.mark.parametrize("routing_on_input", [False, True])
def test_the_reference_agrees_with_torchs_own_functions(routing_on_input):
    x, (ids, weights) = random_rows(6, 19), random_routes(6, 5, 2)
    mixture = Weights.named(TENSORS, "swish", beta=1.702, clamps=Clamps(1.5, up_offset=1.0), stacked=True)
    got = reference.experts(mixture.as_part(5, routing_on_input=routing_on_input), x, ids, weights)
    expected = expected_experts(TENSORS, "swish", x, ids, weights, routing_on_input=routing_on_input, **GPT_OSS)
    assert_rows_close(got, expected)


@pytest.mark.parametrize("wrong", [-2, -3, 2, 4, 5, 2**32 + 1])
def test_an_id_that_is_not_held_is_named(wrong):
    with pytest.raises(InputError, match=f"expert_ids holds {wrong},"):
        FusedExperts(part([3, 1]))(torch.ones(19), torch.tensor([1, wrong]), torch.ones(2))


@pytest.mark.gpu
def test_on_a_gpu_an_id_that_is_not_held_makes_its_row_nan():
    x, ids = torch.ones(2, 19, device="cuda"), torch.tensor([[1, 3], [1, 2]], device="cuda")
    y = FusedExperts(part([3, 1]).to("cuda"))(x, ids, torch.ones(2, 2, device="cuda"))
    assert y[0].isfinite().all()
    assert y[1].isnan().all()


@pytest.mark.parametrize(
    ("ids", "weights", "message"),
    [
        (torch.zeros(3, 2).long(), torch.ones(3, 2), r"expert_ids has shape \[3, 2\], but x needs \[2, k\]"),
        (torch.zeros(2).long(), torch.ones(2), r"expert_ids has shape \[2\]"),
        (torch.zeros(2, 2).long(), torch.ones(2, 1), r"expert_weights has shape \[2, 1\]"),
        (torch.ones(2, 2), torch.zeros(2, 2).long(), "expert_ids is float32"),
    ],
)
def test_routes_that_do_not_fit_are_named(ids, weights, message):
    with pytest.raises(InputError, match=message):
        FusedExperts(**TENSORS, activation="silu")(torch.ones(2, 19), ids, weights)


def test_weights_that_do_not_fit_are_named():
    with pytest.raises(InputError, match=r"w_down has shape \[4, 45, 23\].*experts = 5"):
        FusedExperts(**TENSORS | {"w_down": TENSORS["w_down"][:4]}, activation="silu")
    with pytest.raises(InputError, match="FusedExperts takes the weights of a mixture"):
        FusedFFN(part([0]))
    with pytest.raises(InputError, match="distinct ids below 5"):
        part([1, 1])
