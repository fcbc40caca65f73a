from functools import cache
from math import inf, nan

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from gatedffn_kernels import ACTIVATIONS, InputError, UnknownNameError, activate, gradients, reference
from support.maths import CLAMPS, EXACT, LIMITS, PARAMETERS, exact, expected_gated, mp, random_rows, slope

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
NAMES = list(EXACT)

# Each is exact in bfloat16, and in float16 where that has the range, so one set of mpmath values serves every dtype.
SIZES = torch.cat([torch.linspace(0, 14, 113), torch.logspace(-4, 2.2, 60)]).bfloat16().half().double()
POINTS = torch.cat([SIZES, -SIZES])


@cache
def truth(name, derivative):
    return exact(name, POINTS, *PARAMETERS.get(name, {}).values(), derivative=derivative)


def assert_elements_close(got, expected, floor=1e-30):
    relative = {torch.float64: 1e-12, torch.float32: 5e-5}.get(got.dtype)
    if relative:
        allowed = relative * expected.abs().clamp(min=floor)
    else:
        info = torch.finfo(got.dtype)
        allowed = info.eps * expected.abs().clamp(min=floor).clamp(min=info.tiny).log2().floor().exp2()
    wrong = ~((got.double().cpu() - expected).abs() <= allowed) & (expected.abs() > 1e-30)
    assert not wrong.any(), f"got {got.cpu()[wrong][:3]}, expected {expected[wrong][:3]}"
    assert (got.cpu()[expected.abs() <= 1e-30].abs() <= 2e-30).all()


def test_every_activation_has_a_reference_and_expected_values():
    assert [each.name for each in ACTIVATIONS] == NAMES == list(reference.ACTIVATIONS)


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_agrees_with_mpmath(name):
    p = torch.tensor(next(iter(PARAMETERS.get(name, {}).values()), 0), dtype=torch.float64)
    torch.testing.assert_close(reference.ACTIVATIONS[name](POINTS, p), truth(name, False), rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_values_and_slopes_are_right_into_the_tails(name, dtype, backend, device):
    x, options = POINTS.to(device, dtype), PARAMETERS.get(name, {})
    assert_elements_close(activate(name, x, backend=backend, **options), truth(name, False))
    slopes = truth(name, True)
    beside_a_zero = (POINTS > -1.6) & (POINTS < -0.5) & (slopes.abs() < 0.01)
    floor = torch.where(beside_a_zero, 0.01, 1e-30)
    assert_elements_close(gradients(name, x, backend=backend, **options)["dx"], slopes, floor)


@pytest.mark.parametrize("name", NAMES)
def test_tiny_inputs_keep_their_relative_accuracy(name, backend, device):
    x, options = torch.tensor([1e-25, -1e-25, 3e-12, -3e-12, 1e-7, -1e-7]), PARAMETERS.get(name, {})
    assert_elements_close(activate(name, x.to(device), backend=backend, **options), exact(name, x, *options.values()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_infinities_give_the_limits_and_nan_stays(name, dtype, backend, device):
    x, options = torch.tensor([-inf, inf, nan], dtype=dtype, device=device), PARAMETERS.get(name, {})
    got = torch.cat(
        [activate(name, x, backend=backend, **options), gradients(name, x, backend=backend, **options)["dx"]]
    )
    low, high, low_slope, high_slope = LIMITS[name]
    expected = torch.tensor([low, high, nan, low_slope, high_slope, nan], dtype=dtype)
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "swish", "mish"])
def test_huge_finite_inputs_do_not_overflow_inside(name, backend, device):
    x = torch.tensor([-3e38, -1e20, 1e20, 3e38], device=device)
    assert torch.equal(activate(name, x, backend=backend), x.clamp(min=0))
    assert gradients(name, x, backend=backend)["dx"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [("leaky_relu", {"alpha": 0}, [0, inf]), ("swish", {"beta": 0}, [-inf, inf]), ("swish", {"beta": -2}, [-inf, 0])],
)
def test_limits_hold_for_zero_and_negative_parameters(name, options, expected, backend, device):
    assert activate(name, torch.tensor([-inf, inf], device=device), backend=backend, **options).tolist() == expected


@pytest.mark.parametrize(
    ("name", "x", "derivative", "expected"),
    [
        ("gelu_tanh", -3, False, -0.003637),
        ("gelu", -3, False, -0.004050),
        ("gelu_tanh", -13.24, False, 0),
        ("gelu_tanh", 10.5, False, 10.5),
        ("gelu", -5, False, -1.433e-6),
        ("gelu", -6, False, -5.92e-9),
        ("gelu", -3.7, True, -0.001464),
        ("sigmoid", 17, True, 4.14e-8),
    ],
)
def test_values_that_other_libraries_have_got_wrong(name, x, derivative, expected, backend, device):
    x = torch.tensor(float(x), device=device)
    got = gradients(name, x, backend=backend)["dx"] if derivative else activate(name, x, backend=backend)
    assert got.item() == pytest.approx(expected, rel=1e-3, abs=1e-30)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gated_values_and_gradients_on_strided_halves(dtype, backend, device):
    gate, up, grad = random_rows(2, 3, 3 * 37, dtype=dtype).abs().to(device).chunk(3, dim=-1)
    f, df = (exact("silu", gate.cpu(), derivative=each) for each in (False, True))
    u, g = up.double().cpu(), grad.double().cpu()
    assert_elements_close(activate("swiglu", gate, up, backend=backend), f * u)
    found = gradients("swiglu", gate, up, grad, backend=backend)
    assert list(found) == ["dgate", "dup"]
    assert_elements_close(found["dgate"], df * u * g)
    assert_elements_close(found["dup"], f * g)


def test_a_long_tensor_is_covered_to_its_last_element(backend, device):
    x, alpha = random_rows(1009, 301), random_rows(301, seed=2)
    expected = torch.where(x > 0, x.double(), x.double() * alpha)
    assert_elements_close(activate("prelu", x.to(device), alpha=alpha, backend=backend), expected)
    assert_elements_close(activate("silu", x.to(device), backend=backend), torch.nn.functional.silu(x.double()))


def test_prelu_sums_alphas_gradient_for_each_channel(backend, device):
    x = torch.tensor([[-1.0, 2.0, -3.0], [-4.0, -5.0, 6.0]], device=device)
    grad = torch.tensor([[1.0, 1.0, 2.0], [10.0, 1.0, 1.0]], device=device)
    found = gradients("prelu", x, grad=grad, alpha=torch.tensor([0.5, 0.25, 2.0]), backend=backend)
    assert found["dx"].tolist() == [[0.5, 1, 4], [5, 0.25, 1]]
    assert found["dalpha"].tolist() == [-41, -5, -6]
    assert gradients("prelu", x, grad=grad, alpha=0.5, backend=backend)["dalpha"].tolist() == -52


def test_swish_has_betas_gradient(backend, device):
    xs = [-30.0, -2.0, 0.5, 3.0]
    expected = sum(slope(lambda beta, x=x: EXACT["swish"](mp.mpf(x), beta), mp.mpf(1.5)) for x in xs)
    found = gradients("swish", torch.tensor([*xs, inf, -inf], device=device), beta=1.5, backend=backend)
    assert found["dbeta"].item() == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_empty_tensor_gives_an_empty_result(shape):
    found = gradients("prelu", torch.empty(shape), alpha=torch.ones(shape[-1]))
    assert found["dx"].shape == shape
    assert found["dalpha"].tolist() == [0] * shape[-1]


def test_a_view_that_negates_its_memory_keeps_its_sign():
    x, up, alpha = (torch.tensor(each * 1j).conj().imag for each in (2, 3, 5))
    assert activate("prelu", x, up, alpha=alpha).item() == -2 * -3 * -5
    assert activate("prelu", x, alpha=torch.tensor(5j, dtype=torch.complex128).conj().imag).item() == -2 * -5


def test_the_gate_decides_among_mixed_dtypes(backend, device):
    y = activate(
        "reglu", torch.tensor([2**-10], device=device).half(), torch.tensor([1e6], device=device), backend=backend
    )
    assert (y.dtype, y.item()) == (torch.float16, 976.5)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("GELU", "gelu"), ("gelu-new", "gelu_tanh"), ("gelu_pytorch_tanh", "gelu_tanh"), ("Squared_ReLU", "relu2")],
)
def test_names_are_matched_as_configs_spell_them(spelling, name):
    x = torch.tensor([-3.0, 2.0], dtype=torch.float64)
    assert_elements_close(activate(spelling, x), exact(name, x))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("swiglu", {}, "swiglu takes gate and up"),
        ("silu", {"up": torch.ones(2)}, r"up has shape \[2\], but gate has \[3\]"),
        ("silu", {"up": torch.ones(3).long()}, "up is int64, but must be one of float32"),
        ("prelu", {"alpha": TwoTensor(torch.ones(3), torch.ones(3))}, "alpha is a TwoTensor, but must be an ordinary"),
        ("silu", {"beta": 2}, "beta was given, but silu takes no parameter"),
        ("prelu", {}, "prelu needs alpha"),
        ("prelu", {"alpha": torch.ones(2)}, r"alpha has shape \[2\], but prelu takes one value or 3"),
        ("swish", {"beta": nan}, "must be finite"),
        ("swish", {"beta": 1e39}, "must be finite in float32"),
    ],
)
def test_a_mistake_is_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        activate(name, torch.ones(3), **arguments)


def test_an_unknown_name_offers_close_ones():
    with pytest.raises(UnknownNameError, match="try swiglu"):
        activate("swigloo", torch.ones(1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("clamps", CLAMPS, ids=str)
@pytest.mark.parametrize("name", ["swish", "prelu", "gelu"])
def test_clamped_values_and_gradients_are_autograds_in_float64(name, clamps, dtype, backend, device):
    steps = torch.tensor([-3, -2, -0.25, 0.5, 0.75, 2, 2.5], dtype=torch.float64)  # some are exactly at a limit
    gate, up = (each.clone().requires_grad_() for each in torch.meshgrid(steps, steps, indexing="ij"))
    grad = random_rows(7, 7).bfloat16().double()
    parameters = {"swish": {"beta": steps[5]}, "prelu": {"alpha": steps / 4}, "gelu": {}}[name]
    learned = [each.clone().requires_grad_() for each in parameters.values()]
    expected = expected_gated(name, gate, up, *learned, **clamps)

    operands = [each.detach().to(device, dtype) for each in (gate, up, grad)]
    assert_elements_close(activate(name, *operands[:2], backend=backend, **parameters, **clamps), expected.detach())
    found = gradients(name, *operands, backend=backend, **parameters, **clamps)
    assert list(found) == ["dgate", "dup", *(f"d{each}" for each in parameters)]
    for got, wanted in zip(found.values(), torch.autograd.grad(expected, [gate, up, *learned], grad), strict=True):
        assert got.dtype == dtype
        assert_elements_close(got, wanted)
        assert (got.cpu()[wanted == 0] == 0).all()


def test_gpt_oss_clamps_infinities_and_keeps_nan(backend, device):
    gate, up = torch.tensor([[inf, -inf, nan, 1], [inf, -inf, 1, nan]], device=device)
    options = {"beta": 1.702, "limit": 7, "up_offset": 1, "backend": backend}
    most = float(EXACT["swish"](mp.mpf(7), mp.mpf(1.702)))
    assert activate("swish", gate, up, **options).tolist() == pytest.approx([8 * most, 0, nan, nan], nan_ok=True)
    found = gradients("swish", gate, up, **options)
    for name in ("dgate", "dup"):
        assert found[name].tolist() == pytest.approx([0, 0, nan, nan], nan_ok=True)


def test_clamps_need_a_gate():
    with pytest.raises(InputError, match="limit was given, but it applies to gate and up"):
        activate("silu", torch.ones(2), limit=7)
