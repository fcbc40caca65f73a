from math import inf, nan

import pytest
import safetensors.torch
import torch

from support.maths import CLAMPS, EXACT, FLOAT64, GATED_NAMES, PARAMETERS, exact, expected_gated, random_rows
from support.server import BINARY, assert_error

X = torch.tensor([[-11.0, -6, -3.75, -0.25], [0, 0.5, 4, 17]])


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 5e-5), ("float64", 1e-12), ("bfloat16", 2**-7)])
@pytest.mark.parametrize("name", EXACT)
def test_values_and_derivatives_in_both_encodings(demo, name, dtype, bound):
    options = PARAMETERS.get(name, {})
    binary = demo.compute(f"/activations/{name}", {"x": X.to(getattr(torch, dtype))}, derivative=True, **options)
    body = {"x": X.tolist(), "derivative": True, "dtype": dtype, **options}
    result = demo.http.post(f"/activations/{name}", json=body).json()
    assert (result["shape"], result["dtype"], binary["y"].dtype) == ([2, 4], dtype, getattr(torch, dtype))
    for key, derivative in (("y", False), ("dx", True)):
        expected = exact(name, X, *options.values(), derivative=derivative)
        for got in (binary[key].double(), torch.tensor(result[key], dtype=torch.float64)):
            torch.testing.assert_close(got, expected, rtol=bound, atol=1e-30)


@pytest.mark.parametrize(("path", "name"), [*GATED_NAMES.items(), ("mish", "mish")])
def test_gated_values_and_gradients(demo, path, name):
    up, grad = X.flip(0) + 0.125, X.flip(1) - 1
    result = demo.compute(f"/activations/{path}", {"gate": X, "up": up, "grad": grad}, derivative=True)
    f, slope = exact(name, X), exact(name, X, derivative=True)
    expected = {"y": f * up, "dgate": slope * up * grad, "dup": f * grad}
    torch.testing.assert_close(result, expected, rtol=5e-5, atol=1e-30, check_dtype=False)


def test_one_number_in_gives_one_number_out(demo):
    result = demo.http.post("/activations/swiglu", json={"gate": 1, "up": 2}).json()
    assert result == {"y": pytest.approx(1.4621, abs=1e-4), "shape": [], "dtype": "float32"}


def test_prelu_takes_a_slope_for_each_channel_and_returns_their_gradients(demo):
    body = {"x": [[-1, -2], [-4, 3]], "alpha": [0.5, 0.25], "derivative": True}
    result = demo.http.post("/activations/prelu", json=body).json()
    assert (result["y"], result["dalpha"]) == ([[-0.5, -0.5], [-2, 3]], [-5, -2])


def test_a_slopes_gradient_is_summed_over_slices_without_rounding(demo):
    x = -random_rows(1024, 1024).abs().bfloat16().repeat(2, 1)
    grad = torch.ones_like(x)
    grad[1024:-1] = -1  # the halves cancel but for one row
    tensors = {"x": x, "grad": grad, "alpha": torch.ones(1024)}
    assert torch.equal(demo.compute("/activations/prelu", tensors, derivative=True)["dalpha"], 2 * x[-1])


def test_infinities_reach_their_limits_through_safetensors(demo):
    y = demo.compute("/activations/silu", {"x": torch.tensor([-inf, inf, nan])})["y"]
    torch.testing.assert_close(y, torch.tensor([0, inf, nan]), equal_nan=True)


def test_softmax_along_an_axis_with_a_mask_and_a_gradient(demo):
    x, grad = torch.tensor([[0, 1.0], [-inf, 2], [1, 3]]), torch.tensor([[1.0, 0], [5, 2], [0, 0]])
    result = demo.compute("/activations/Softmax", {"x": x, "grad": grad}, axis=0, derivative=True)
    wide = x.double().requires_grad_()
    y = wide.softmax(0)
    y.backward(grad.double())
    torch.testing.assert_close(result, {"y": y.detach(), "dx": wide.grad}, rtol=5e-5, atol=0, check_dtype=False)


def test_a_large_tensor_and_an_empty_one(demo):
    x = torch.linspace(-9, 9, 3_000_001)
    expected = torch.nn.functional.silu(x.double())
    torch.testing.assert_close(demo.compute("/activations/silu", {"x": x})["y"].double(), expected, rtol=5e-5, atol=0)
    assert demo.http.post("/activations/silu", json={"x": [[], []]}).json()["y"] == [[], []]


@pytest.mark.parametrize(
    ("name", "parameter"), [("prelu", torch.linspace(0.1, 0.9, 700)), ("swish", torch.tensor(1.5))]
)
def test_a_parameters_gradient_is_summed_over_all_the_steps(demo, name, parameter):
    key, x = "alpha" if name == "prelu" else "beta", random_rows(2, 900, 700)
    found = demo.compute(f"/activations/{name}", {"x": x, key: parameter}, derivative=True)
    leaves = [each.double().requires_grad_() for each in (x, parameter)]
    y = FLOAT64[name](*leaves)
    expected = dict(zip(("y", "dx", f"d{key}"), (y.detach(), *torch.autograd.grad(y.sum(), leaves)), strict=True))
    torch.testing.assert_close(found, expected, rtol=5e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(("shape", "axis"), [((3, 400, 1500), 1), ((900, 700), -1), ((600_000, 2), 0)])
def test_a_large_softmax_is_cut_across_its_axis(demo, shape, axis):
    x = random_rows(*shape)
    y = demo.compute("/activations/softmax", {"x": x}, axis=axis)["y"]
    torch.testing.assert_close(y.double(), x.double().softmax(axis), rtol=5e-5, atol=0)


@pytest.mark.parametrize("clamps", CLAMPS, ids=str)
def test_clamps_with_their_derivatives(demo, clamps):
    gate, up = X + 0.1, X.flip(1) / 3
    found = demo.compute("/activations/swiglu", {"gate": gate, "up": up}, derivative=True, **clamps)
    leaves = [each.double().requires_grad_() for each in (gate, up)]
    y = expected_gated("silu", *leaves, **clamps)
    expected = dict(zip(("y", "dgate", "dup"), (y.detach(), *torch.autograd.grad(y.sum(), leaves)), strict=True))
    torch.testing.assert_close(found, expected, rtol=5e-5, atol=0, check_dtype=False)


def test_the_output_takes_the_dtype_of_gate(demo):
    y = demo.compute("/activations/reglu", {"gate": torch.tensor([2.0]).half(), "up": torch.tensor([3])})["y"]
    assert (y.dtype, y.item()) == (torch.float16, 6)


def test_an_option_in_safetensors_metadata_is_not_ignored(demo):
    body = safetensors.torch.save({"x": -torch.ones(1)}, {"alpha": "0.5", "format": "pt"})
    response = demo.http.post("/activations/leaky_relu", content=body, headers=BINARY)
    assert safetensors.torch.load(response.content)["y"].item() == -0.5


def test_the_list_has_every_activation_with_its_gated_name_and_parameters(demo):
    listed = {each["name"]: each for each in demo.http.get("/activations").json()["activations"]}
    assert list(listed) == [*EXACT, "softmax"]
    assert {each["gated_name"]: name for name, each in listed.items() if each["gated_name"]} == GATED_NAMES
    assert listed["leaky_relu"]["parameters"] == {"alpha": 0.01}
    assert listed["prelu"]["parameters"] == {"alpha": None}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("sillu", {"x": 1}, 404, "try silu"),
        ("swiglu", {"x": 1}, 422, "swiglu takes gate and up"),
        ("silu", {}, 422, "the body has no input, but needs x, or gate and up"),
        ("silu", {"x": 1, "up": 1}, 422, "the body has up and x"),
        ("silu", {"gate": [1], "up": [1, 2]}, 422, r"up has shape \[2\], but gate has \[1\]"),
        ("silu", {"x": 1, "grad": 1}, 422, "only with derivative=true"),
        ("silu?limit=7", {"x": 1}, 422, "there is no gate"),
        ("swiglu?limit=-1", {"gate": 1, "up": 1}, 422, "limit is -1.0, but must be a positive"),
        ("softmax?limit=1", {"x": [1]}, 422, "limit came, but softmax"),
        ("silu?axis=0", {"x": [1]}, 422, "only softmax takes one"),
        ("silu?beta=2", {"x": 1}, 422, "silu takes no parameter"),
        ("swish?beta=nan", {"x": 1}, 422, "beta is 'nan'.*finite"),
        ("softmax?axis=1", {"x": [1]}, 422, "axis is 1, but x has 1 axes"),
        ("softmax", {"x": [1], "axis": True}, 422, "axis is 'True'.*integer"),
        ("softmax?derivative=true", {"x": [1]}, 422, "grad is missing"),
        ("softmax?alpha=1", {"x": [1]}, 422, "alpha came, but softmax takes x and axis"),
        ("relu2", {"x": [1e30]}, 422, "JSON cannot hold; safetensors"),
    ],
)
def test_a_bad_request_gets_a_clear_error(demo, path, body, status, message):
    assert_error(demo.http.post(f"/activations/{path}", json=body), status, message)
