from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import pytest
import torch
from safetensors.torch import save

from support.maths import CLAMPS, EXACT, GATED_NAMES, PARAMETERS, expected_ffn, random_rows, random_tensors
from support.server import BINARY, assert_error, assert_served_close

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


@pytest.fixture
def expected(module_contents):
    def expected(name, x):
        tensors, metadata = module_contents[name]
        activation = {"gelu_new": "gelu_tanh"}.get(metadata["activation"], metadata["activation"])
        return expected_ffn(tensors, activation, x, beta=float(metadata.get("beta", 1)))

    return expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "width"), [("wide", 96), ("biased", 33), ("square", 8), ("plain", 8), ("double", 8)])
def test_a_resident_module_responds_in_the_encoding_and_dtype_of_the_request(resident, expected, name, width, dtype):
    x = random_rows(2, 3, width, dtype=DTYPES[dtype])
    y, hidden = expected(name, x)

    result = resident.compute("/ffn", {"x": x}, module=name, hidden=True)
    assert {tensor.dtype for tensor in result.values()} == {x.dtype}
    assert_served_close(result["y"], y)
    assert_served_close(result["hidden"], hidden)

    result = resident.http.post("/ffn", json={"x": x.tolist(), "module": name, "dtype": dtype}).json()
    assert_served_close(torch.tensor(result.pop("y"), dtype=x.dtype), y)
    assert result == {"module": name, "shape": list(y.shape), "dtype": dtype}


@pytest.mark.parametrize("shape", [(96,), (1, 96), (0, 96), (2, 0, 96), (1, 1, 1, 96), (1300, 96), (5000, 96)])
def test_the_leading_shape_is_kept_however_many_batches_it_takes(resident, expected, shape):
    x = random_rows(*shape)
    result = resident.compute("/ffn/swiglu", {"x": x}, module="wide", hidden=True)
    for got, wanted in zip((result["y"], result["hidden"]), expected("wide", x), strict=True):
        assert_served_close(got, wanted)


def test_an_empty_json_list_is_zero_rows(demo):
    result = demo.http.post("/ffn/swiglu", json={"x": []}).json()
    assert (result["y"], result["shape"]) == ([], [0, 4])


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.uint8], ids=str)
def test_a_resident_module_reads_float64_and_integers_as_float32(resident, expected, dtype):
    x = torch.arange(8).to(dtype)
    y = resident.compute("/ffn/geglu_tanh", {"x": x})["y"]
    assert y.dtype == torch.float32
    assert_served_close(y, expected("square", x)[0])


@pytest.mark.parametrize("variant", [*GATED_NAMES, *EXACT, "SwiGLU", "geglu-tanh", "gelu_new"])
def test_every_variant_has_a_demo_module(demo, variant):
    result = demo.http.post(f"/ffn/{variant}", json={"x": [1, 2, 3, 4]}).json()
    assert result["module"] == "demo." + variant.lower().replace("-", "_").replace("_new", "_tanh")


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("name", EXACT)
def test_posted_weights_with_every_activation(demo, name, gated):
    tensors, x, options = random_tensors(5, 7, 3, gated=gated, biases=True), random_rows(2, 5), PARAMETERS.get(name, {})
    result = demo.http.post(
        f"/ffn/{name}", json={"x": x.tolist(), **as_lists(tensors), **options, "hidden": True}
    ).json()
    y, hidden = expected_ffn(tensors, name, x, **options)
    assert result["module"] is None
    assert_served_close(torch.tensor(result["y"]), y)
    assert_served_close(torch.tensor(result["hidden"]), hidden)


@pytest.mark.parametrize("w_dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("x_dtype", [torch.float64, *DTYPES.values()], ids=str)
def test_x_decides_the_dtype_and_accuracy_with_posted_weights(demo, x_dtype, w_dtype):
    tensors, x = random_tensors(20, 30, dtype=w_dtype), random_rows(600, 20, dtype=x_dtype)
    y = demo.compute("/ffn/geglu", {"x": x, **tensors})["y"]
    assert y.dtype == x_dtype
    assert_served_close(y, expected_ffn(tensors, "gelu", x)[0])


@pytest.mark.parametrize("clamps", CLAMPS, ids=str)
def test_posted_weights_with_clamps(demo, clamps):
    tensors, x = random_tensors(5, 7, biases=True), 3 * random_rows(4, 5)
    y = demo.compute("/ffn/swish", {"x": x, **tensors}, beta=1.702, **clamps)["y"]
    assert_served_close(y, expected_ffn(tensors, "swish", x, beta=1.702, **clamps)[0])


def test_json_honours_float64_for_posted_weights(demo):
    tensors, x = random_tensors(5, 7, dtype=torch.float64), random_rows(5).double() / 3
    body = {"x": x.tolist(), **as_lists(tensors), "dtype": "float64", "beta": 0.1}
    y = torch.tensor(demo.http.post("/ffn/swish", json=body).json()["y"], dtype=torch.float64)
    assert_served_close(y, expected_ffn(tensors, "swish", x, beta=0.1)[0])


def test_a_16_bit_dtype_does_not_round_json_weights_and_null_is_absent(demo):
    body = {"x": [1, 1], "w_up": [[1.003], [-1]], "w_down": [[1000]], "w_gate": None, "alpha": None}
    assert demo.http.post("/ffn/relu?dtype=bfloat16", json=body).json()["y"] == [3]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"activation": "gelu"}, "is for 'swiglu', but the body's metadata says 'gelu'"),
        ({"swiglu_limit": "7"}, "clamp"),
    ],
)
def test_posted_weights_that_say_they_are_for_other_maths_are_rejected(demo, metadata, message):
    body = save({"x": torch.ones(4), **random_tensors(4, 8)}, metadata)
    assert_error(demo.http.post("/ffn/swiglu", content=body, headers=BINARY), 422, message)


def test_an_empty_response_too_wide_for_any_array_is_rejected(demo):
    tensors = {"x": torch.empty(2**47, 0, 1), "w_up": torch.ones(1, 1), "w_down": torch.ones(1, 65536)}
    assert_error(demo.post_tensors("/ffn/relu", tensors), 400, "no body can hold")


def test_a_transformers_state_dict_is_taken_as_it_is(demo):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    torch.manual_seed(0)
    mlp = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=32, num_attention_heads=2, mlp_bias=True))
    x = random_rows(3, 32)
    y = demo.compute("/ffn/swiglu", {"x": x, **mlp.state_dict()})["y"]
    assert_served_close(y, mlp.double()(x.double()).detach())


def test_weights_multiply_from_the_right(demo):
    body = {"x": [1, 0], "w_up": [[1, 2], [3, 4]], "w_down": [[1, 0], [0, 1]]}
    assert demo.http.post("/ffn/relu", json=body).json()["y"] == [1, 2]


def test_safetensors_carries_nan_and_infinity_and_json_says_that_it_cannot(demo):
    weights = {"w_up": torch.tensor([[1e30]]), "w_down": torch.ones(1, 1)}
    y = demo.compute("/ffn/relu", {"x": torch.tensor([[1e30], [nan], [-1]]), **weights})["y"]
    torch.testing.assert_close(y, torch.tensor([[inf], [nan], [0]]), equal_nan=True)
    response = demo.http.post("/ffn/relu", json={"x": [[1], [1e30]], **as_lists(weights)})
    assert_error(response, 422, r"y\[1\]\[0\] is inf, which JSON cannot hold; safetensors")


def test_concurrent_requests_share_batches_and_each_gets_its_own_rows(resident, expected):
    def call(number):
        if number % 8 == 0:
            return resident.post_tensors("/ffn", {"x": torch.ones(3, 95)}, module="wide").status_code
        x = random_rows(2000 if number % 8 == 1 else number % 13, 96, seed=number, dtype=[*DTYPES.values()][number % 3])
        assert_served_close(resident.compute("/ffn", {"x": x}, module="wide")["y"], expected("wide", x)[0])
        return 200

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, range(160))) == [422 if number % 8 == 0 else 200 for number in range(160)]


ROW = [0] * 8
TINY = {"x": [1], "w_up": [[1]], "w_down": [[1]]}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/ffn?module=wide", {"x": ROW}, 422, "x has 8 columns, but wide takes 96"),
        ("/ffn?module=wide", {"x": 1}, 422, "x is one number, but wide takes 96"),
        ("/ffn?module=wide", {}, 422, "x is missing"),
        ("/ffn?module=wdie", {"x": ROW}, 404, "no module is named 'wdie'; did you mean wide"),
        ("/ffn/swiglu", {"x": ROW}, 422, "module is missing.* 2 swiglu modules.*wide, biased"),
        ("/ffn/reglu", {"x": ROW}, 404, "no reglu module is resident"),
        ("/ffn/swigloo", {"x": ROW}, 404, "try swiglu"),
        ("/ffn/wide", {"x": ROW}, 404, "wide is a module, not a variant; send module=wide to /ffn"),
        ("/ffn/softmax", {"x": ROW}, 404, "not an FFN activation"),
        ("/ffn/silu?module=wide", {"x": ROW}, 422, "send it to /ffn/swiglu"),
        ("/ffn/geglu?module=square", {"x": ROW}, 422, "send it to /ffn/geglu_tanh"),
        ("/ffn/swish?beta=2", {"x": ROW}, 422, "beta came, but a resident module owns its parameters"),
        ("/ffn/swish", {"x": ROW, "alpha": 2}, 422, "alpha came, but a resident module owns its parameters"),
        ("/ffn/swish", {"x": ROW, "modul": "plain"}, 422, "'modul' is not a field; did you mean module"),
        ("/ffn/swish?limit=7", {"x": ROW}, 422, "limit came, but a resident module owns its parameters"),
        ("/ffn/relu?digest=0", TINY, 422, "digest came with posted weights"),
        ("/ffn/swish?hiden=true", {"x": ROW}, 422, "'hiden' is not an option; did you mean hidden"),
        ("/ffn/swish?derivative=true", {"x": ROW}, 422, "'derivative' is not an option"),
        ("/ffn/swish?hidden=maybe", {"x": ROW}, 422, "hidden is 'maybe'.*boolean"),
        ("/ffn/swish?dtype=int8", {"x": ROW}, 422, "dtype is 'int8'.*float32"),
        ("/ffn?module=plain&module=wide", {"x": ROW}, 422, "module is given twice"),
        ("/ffn?module=plain", {"x": ROW, "module": "wide"}, 422, "module is given twice"),
        ("/ffn", {"x": ROW, "module": ["plain"]}, 422, "module must be one short value"),
        ("/ffn", {"x": ROW, "module": 3}, 422, "module is '3'.*string"),
        ("/ffn", TINY, 422, "send them to /ffn/{variant}"),
        ("/ffn/swiglu", TINY, 422, "w_gate .* is missing"),
        ("/ffn/swish", {"w_up": [[1]]}, 422, "x is missing"),
        ("/ffn/swish", {"x": ROW, "b_up": [1]}, 422, "b_up was given without w_up"),
        ("/ffn/relu?module=plain", TINY, 422, "give one or the other"),
        ("/ffn/prelu", TINY, 422, "prelu needs alpha"),
        ("/ffn/prelu?alpha=1", TINY | {"alpha": 2}, 422, "alpha is given twice"),
        ("/ffn/relu", TINY | {"x": [1, 2]}, 422, "x has 2 columns, but the posted FFN takes 1"),
        ("/ffn/relu", TINY | {"w_up": [[1, 2]], "w_down": [[1, 2]]}, 422, "w_down has shape.*is it transposed"),
    ],
)
def test_a_bad_request_gets_a_clear_error(resident, path, body, status, message):
    assert_error(resident.http.post(path, json=body), status, message)


def test_an_option_may_be_repeated_with_one_value(resident):
    response = resident.http.post("/ffn?module=plain&hidden=1", json={"x": ROW, "module": "plain", "hidden": True})
    assert len(response.json()["hidden"]) == 20


def test_scales_beside_8_bit_weights_are_rejected_rather_than_dropped(demo):
    tensors = {name: torch.ones(1, 1, dtype=torch.int8) for name in ("up_proj.weight", "down_proj.weight")}
    response = demo.post_tensors("/ffn/relu", {"x": torch.ones(1), **tensors, "up_proj.weight_scale": torch.ones(1)})
    assert_error(response, 422, "'up_proj.weight_scale' is not a field")


def test_a_dtype_that_contradicts_a_binary_tensor_is_rejected(demo):
    response = demo.post_tensors("/ffn/swiglu", {"x": torch.ones(4)}, dtype="float16")
    assert_error(response, 422, "dtype is float16, but x is float32")
