from math import inf, nan

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from gatedffn_kernels import FusedFFN, InputError, Weights, reference
from support.maths import CLAMPS, EXACT, PARAMETERS, assert_rows_close, expected_ffn, random_rows, random_tensors

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def build(backend, device):
    def build(tensors, activation="silu", **options):
        on_device = {name: tensor.to(device) for name, tensor in tensors.items()}
        return FusedFFN(**on_device, activation=activation, backend=backend, **options)

    return build


@pytest.fixture
def check(build, device):
    def check(tensors, x, activation="silu", **options):
        ffn = build(tensors, activation, **options)
        y, hidden = ffn.with_hidden(x.to(device))
        assert y.dtype == hidden.dtype == x.dtype
        expected_y, expected_hidden = expected_ffn(tensors, activation, x, **options)
        assert_rows_close(y, expected_y)
        assert_rows_close(hidden, expected_hidden)
        assert_rows_close(ffn(x.to(device)), expected_y)

    return check


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("name", EXACT)
def test_every_activation_plain_and_gated(name, gated, check):
    check(random_tensors(19, 45, 23, gated=gated, biases=True), random_rows(5, 19), name, **PARAMETERS.get(name, {}))


@pytest.mark.parametrize("x_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("w_dtype", DTYPES, ids=str)
def test_every_dtype_of_input_on_every_dtype_of_weights(w_dtype, x_dtype, check):
    check(random_tensors(67, 131, biases=True, dtype=w_dtype), random_rows(7, 67, dtype=x_dtype))


@pytest.mark.parametrize(
    ("rows", "d_model", "d_ff", "d_out"),
    [(1, 1, 1, 1), (2, 3, 3420, 5), (3, 1031, 33, 2), (17, 64, 64, 64), (70, 9, 70, 131), (530, 8, 24, 8)],
)
def test_awkward_sizes(rows, d_model, d_ff, d_out, check):
    check(random_tensors(d_model, d_ff, d_out, dtype=torch.bfloat16), random_rows(rows, d_model))


def test_prelu_has_a_slope_for_each_hidden_unit(check):
    check(random_tensors(6, 70, gated=False), random_rows(3, 6), "prelu", alpha=random_rows(70, seed=3))


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8), (2, 0, 8)])
def test_the_leading_shape_is_kept(shape, check):
    check(random_tensors(8, 12, 5), random_rows(*shape))


def test_strided_inputs_and_weights_are_honoured(check):
    w_gate, w_up = random_rows(24, 10, seed=4).T.chunk(2, dim=-1)
    tensors = {"w_gate": w_gate, "w_up": w_up, "w_down": random_rows(12, 14, seed=5)[:, ::2]}
    check(tensors, random_rows(4, 20).chunk(2, dim=-1)[1])


def test_a_view_that_negates_its_memory_keeps_its_sign(check):
    tensors = {name: (each * 1j).conj().imag for name, each in random_tensors(8, 12, biases=True).items()}
    check(tensors, (random_rows(2, 8) * 1j).conj().imag)


@pytest.mark.parametrize("scale", [1e-8, 1e5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy_does_not_depend_on_the_inputs_scale(dtype, scale, check):
    check(random_tensors(48, 80, dtype=dtype), random_rows(3, 48) * scale)


def test_the_gate_is_activated_and_up_is_not(build, device):
    ffn = build({"w_gate": torch.ones(1, 1), "w_up": torch.full((1, 1), 2.0), "w_down": torch.ones(1, 1)}, "swiglu")
    assert ffn(torch.ones(1, device=device)).item() == pytest.approx(1.4621, abs=1e-4)


def test_zero_input_follows_the_biases(check):
    check(random_tensors(5, 9, biases=True), torch.zeros(2, 5))


def test_float32_passes_through_an_identity_unrounded(build, device):
    ffn = build({"w_up": torch.eye(64), "w_down": torch.eye(64)}, "relu")
    x = torch.arange(8192.0, device=device).view(128, 64)
    assert torch.equal(ffn(x), x)


def test_a_row_of_nan_or_infinity_touches_no_other(build, device):
    tensors, x = random_tensors(21, 37, dtype=torch.bfloat16), random_rows(5, 21)
    x[1, 20], x[3, 0] = nan, inf
    y = build(tensors)(x.to(device))
    assert not y[1::2].isfinite().any()
    assert_rows_close(y[::2], expected_ffn(tensors, "silu", x[::2])[0])


def test_a_result_past_float16s_range_is_infinite(build, device):
    ffn = build({"w_up": torch.full((1, 1), 300.0).half(), "w_down": torch.full((1, 1), 281.0).half()}, "relu")
    assert ffn(torch.ones(1, device=device)).item() == 84300
    assert ffn(torch.ones(1, device=device).half()).item() == inf


@pytest.mark.parametrize("name", ["relu", "tanh", "sigmoid"])
def test_a_sum_that_overflows_is_never_hidden_by_the_activation(name, build, device):
    tensors = {"w_up": torch.tensor([[-1.0], [-1], [1], [1], [1]]), "w_down": torch.ones(1, 1)}
    x = torch.full((1, 5), 3e38)
    y = build(tensors, name)(x.to(device)).item()
    assert not -inf < y < inf or y == pytest.approx(expected_ffn(tensors, name, x)[0].item())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_int8_weights_that_need_no_rounding_give_the_exact_result(dtype, build, device):
    tensors = random_tensors(67, 131, 35, biases=True)
    for name in ("w_gate", "w_up", "w_down"):
        steps = (tensors[name] / tensors[name].abs().amax(dim=0) * 127).round()
        tensors[name] = steps * 2.0 ** -(8 + torch.arange(steps.shape[1]) % 4)
    tensors["w_up"][:, 0] = 0
    x = random_rows(7, 67, dtype=dtype)
    assert_rows_close(build(tensors, quantize="int8")(x.to(device)), expected_ffn(tensors, "silu", x)[0])


@pytest.mark.parametrize("clamps", CLAMPS, ids=str)
def test_clamps_apply_to_the_sums_with_their_biases(clamps, check):
    check(random_tensors(19, 45, 23, biases=True), 3 * random_rows(5, 19), "swish", beta=1.702, **clamps)


@pytest.mark.parametrize("role", ["w_gate", "w_up"])
def test_a_sum_that_overflows_is_never_hidden_by_a_clamp(role, build, device):
    tensors = {"w_gate": torch.full((5, 1), 1e-38), "w_up": torch.full((5, 1), 1e-38), "w_down": torch.ones(1, 1)}
    tensors[role], x = torch.tensor([[1.0], [1], [-1], [-1], [-1]]), torch.full((1, 5), 3e38)
    y = build(tensors, limit=7.0)(x.to(device)).item()
    assert not -inf < y < inf or y == pytest.approx(expected_ffn(tensors, "silu", x, limit=7.0)[0].item())


@pytest.mark.parametrize("again", ["int8", "int4"])
def test_weights_that_are_quantised_already_stay_as_they_are(again, backend, device):
    tensors, x = random_tensors(64, 96), random_rows(3, 64)
    ffn = FusedFFN(Weights.named(tensors, "swiglu").to(device).quantized(), quantize=again, backend=backend)
    assert ffn.spec.format == "int8"
    assert_rows_close(ffn(x.to(device)), expected_ffn(tensors, "silu", x)[0], 0.02)


def test_weights_take_their_stored_size_and_int8_halves_it(build):
    tensors = random_tensors(256, 512, dtype=torch.bfloat16)
    stored = sum(each.nbytes for each in tensors.values())
    assert stored <= build(tensors).kernel.nbytes <= 1.05 * stored
    assert build(tensors, quantize="int8").kernel.nbytes <= 0.55 * stored


def test_float64_weights_are_served_unrounded_by_torch():
    tensors, x = random_tensors(9, 11, dtype=torch.float64), random_rows(3, 9, dtype=torch.float64)
    ffn = FusedFFN(**tensors, activation="gelu")
    assert ffn.backend == "torch"
    assert_rows_close(ffn(x), expected_ffn(tensors, "gelu", x)[0])


def test_a_cpu_gets_the_fused_kernel_by_default():
    assert FusedFFN(**random_tensors(4, 8), activation="silu").backend == "cpu"


def test_a_state_dict_is_read_by_its_names_even_when_square():
    tensors, x = random_tensors(6, 6, biases=True), random_rows(2, 6)
    state = {f"{role}_proj.weight": tensors[f"w_{role}"].T for role in ("gate", "up", "down")}
    state |= {f"{role}_proj.bias": tensors[f"b_{role}"] for role in ("gate", "up", "down")}
    expected = expected_ffn(tensors, "silu", x)[0]
    assert_rows_close(FusedFFN(**state, activation="swiglu")(x), expected)
    assert_rows_close(reference.ffn(Weights.named(state, "swiglu"), x)[0], expected)


def test_a_backward_pass_raises_rather_than_lose_a_gradient():
    x = random_rows(2, 4).requires_grad_()
    y = x + FusedFFN(**random_tensors(4, 8), activation="silu")(x)
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()


def test_a_cast_leaves_the_weights_unrounded_and_a_move_raises():
    tensors, x = random_tensors(4, 8), random_rows(2, 4)
    ffn = FusedFFN(**tensors, activation="silu").half()
    assert_rows_close(ffn(x), expected_ffn(tensors, "silu", x)[0])
    with pytest.raises(InputError, match="packed for cpu"):
        ffn.to("meta")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w_gate": None}, "w_gate .* is missing: swiglu is gated"),
        ({"w_down": None}, "w_down .* is missing"),
        ({"w_up": torch.ones(8, 4)}, r"w_up has shape \[8, 4\].*\[d_model = 4, d_ff = 8\]; is it transposed"),
        ({"w_down": torch.ones(8, 0)}, "non-empty"),
        ({"b_up": torch.ones(4)}, r"b_up has shape \[4\], but w_up needs \[8\]"),
        ({"up_proj.weight": torch.ones(8, 4)}, "two names for one tensor"),
        ({"w_up": torch.ones(4, 8, dtype=torch.int8)}, "w_up is int8"),
        ({"w_up": [[1.0]]}, "w_up is a list"),
        ({"w_up": TwoTensor(torch.ones(4, 8), torch.ones(4, 8))}, "w_up is a TwoTensor, but must be an ordinary"),
        ({"b_up": torch.ones(8).to_sparse()}, "b_up is a torch.sparse_coo tensor"),
        ({"w_down": torch.ones(8, 4, device="meta")}, "the weights are on cpu and meta"),
        ({"quantize": "fp8"}, "must be 'int8', 'int4' or None"),
        ({"w_out": torch.ones(1)}, "'w_out' is not one of an FFN's tensors"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, message):
    with pytest.raises(InputError, match=message):
        FusedFFN(**random_tensors(4, 8) | change, activation="swiglu")


def test_an_input_of_the_wrong_width_is_named():
    with pytest.raises(InputError, match=r"x has shape \[2, 5\], but its last axis must be d_model = 4"):
        FusedFFN(**random_tensors(4, 8), activation="silu")(torch.ones(2, 5))
