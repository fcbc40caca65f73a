import asyncio
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from gatedffn import errors
from gatedffn.client import AsyncClient, Client
from gatedffn.loader import find_modules
from support.maths import assert_rows_close, exact, expected_experts, expected_ffn, random_rows, random_tensors
from support.server import serving

KEY = "client-key"
GATED = random_tensors(8, 24, biases=True)
PLAIN = random_tensors(8, 16, 3, gated=False, seed=2)
MIXTURE = "random:geglu:8x16x4"
ODD_NAME = "a b&c#d?é%41"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("modules"), tmp_path_factory.mktemp("store")
    files = [folder / "gated.safetensors", folder / f"{ODD_NAME}.safetensors"]
    safetensors.torch.save_file(GATED, files[0], {"activation": "silu"})
    safetensors.torch.save_file(PLAIN, files[1], {"activation": "relu"})
    with serving(*files, MIXTURE, "--store", store, "--backend", "torch", "--max-body", "2MiB", key=KEY) as server:
        yield server


@pytest.fixture
def client(server, connect):
    with connect(server.url, KEY) as client:
        yield client


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8)])
def test_a_tensor_gives_a_tensor_of_its_dtype(client, shape, dtype):
    x = random_rows(*shape, dtype=dtype).requires_grad_()
    y = client.ffn(x, module="gated")
    assert y.dtype == dtype
    assert_rows_close(y, expected_ffn(GATED, "silu", x)[0])


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e-4), (ml_dtypes.bfloat16, 2e-2), (np.float16, 4e-3)])
def test_an_array_gives_a_writable_array_of_its_dtype(client, dtype, bound):
    x = random_rows(5, 8).numpy().astype(dtype)
    x.flags.writeable = False
    y = client.ffn(x, module="gated")
    assert (type(y), y.dtype, y.flags.writeable) == (np.ndarray, dtype, True)
    expected, _ = expected_ffn(GATED, "silu", torch.from_numpy(x.astype(float)))
    assert_rows_close(torch.from_numpy(y.astype(float)), expected, bound)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_result_is_on_the_device_of_the_input(client):
    x = random_rows(2, 8).cuda()
    assert client.ffn(x, module="gated").device == x.device


@pytest.mark.parametrize("rows", [3, 60_000])
def test_strided_rows_arrive_in_order_however_many(client, rows):
    x = random_rows(16, rows).T[:, ::2]
    assert_rows_close(client.ffn(x, module="gated"), expected_ffn(GATED, "silu", x)[0])


def test_rows_past_the_servers_limit_are_split_and_the_size_that_fits_is_remembered(client, server):
    x = random_rows(7, 20_001, 8)
    for _ in range(2):
        refused = server.metric("requests_total", status="413")
        for got, expected in zip(client.ffn(x, "swiglu", hidden=True), expected_ffn(GATED, "silu", x), strict=True):
            assert_rows_close(got, expected)
    assert server.metric("requests_total", status="413") == refused > 0


def test_rows_are_split_beside_posted_weights_but_weights_past_the_limit_raise(client):
    x = random_rows(70_000, 8)
    assert_rows_close(client.ffn(x, "swiglu", weights=GATED), expected_ffn(GATED, "silu", x)[0])
    with pytest.raises(errors.TooLargeError, match="--max-body"):
        client.ffn(x[:3], "swiglu", weights=random_tensors(8, 1 << 15))


@pytest.mark.parametrize("rows", [3, 40_000])
def test_a_mixture_takes_strided_routes_and_they_are_split_with_the_rows(client, rows):
    (mixture,) = find_modules([MIXTURE])
    x, scores = random_rows(rows, 8), random_rows(2, rows, seed=2).abs().T
    ids = random_rows(rows, 4, seed=3).argsort()[:, ::2]
    y = client.ffn(x, module=mixture.name, expert_ids=ids, expert_weights=scores)
    stacked = {f"w_{role}": getattr(mixture.load(), role).weight for role in ("gate", "up", "down")}
    assert_rows_close(y, expected_experts(stacked, "gelu", x, ids, scores))


def test_the_clamps_go_with_posted_weights_stored_modules_and_activations(client):
    x, clamps = 4 * random_rows(5, 8), {"limit": 1.5, "clamp": "activation", "up_offset": 1}
    expected, _ = expected_ffn(GATED, "silu", x, **clamps)
    assert_rows_close(client.ffn(x, "swiglu", weights=GATED, **clamps), expected)
    client.put_module("clamped", GATED, "silu", **clamps)
    assert_rows_close(client.ffn(x, module="clamped"), expected)
    client.delete_module("clamped")
    assert client.activation("reglu", [9.0], [-9.0], **clamps).tolist() == [1.5 * (-1.5 + 1)]


def test_a_variant_finds_its_module_and_hidden_comes_second(client):
    x = random_rows(2, 8)
    for got, expected in zip(client.ffn(x, "swiglu", hidden=True), expected_ffn(GATED, "silu", x), strict=True):
        assert_rows_close(got, expected)


def test_posted_weights_keep_float64_and_their_parameter(client):
    x = random_rows(2, 8, dtype=torch.float64)
    y = client.ffn(x, "swish", weights=GATED, beta=1.702)
    assert_rows_close(y, expected_ffn(GATED, "swish", x, beta=1.702)[0])


def test_a_state_dict_is_posted_as_it_is(client):
    x = random_rows(2, 8)
    state = {"up_proj.weight": PLAIN["w_up"].T, "down_proj.weight": PLAIN["w_down"].T.numpy()}
    assert_rows_close(client.ffn(x, "gelu", weights=state), expected_ffn(PLAIN, "gelu", x)[0])


def test_activations_are_plain_gated_or_softmax(client):
    x = torch.tensor([[-6.0, 1.0]])
    torch.testing.assert_close(client.activation("gelu", x).double(), exact("gelu", x), rtol=5e-5, atol=0)
    assert client.activation("swiglu", 1.0, 2.0) == pytest.approx(2 / (1 + math.exp(-1)))
    assert client.activation("softmax", x, axis=0).tolist() == [[1, 1]]
    np.testing.assert_equal(client.activation("silu", np.array([-np.inf, np.inf, np.nan])), [0, np.inf, np.nan])


def test_a_derivative_comes_with_its_value_and_its_parameters_gradient(client):
    found = client.activation("prelu", np.array([-2.0, 3.0]), alpha=[0.5, 0.25], derivative=True, grad=[10.0, 1.0])
    assert {name: each.tolist() for name, each in found.items()} == {"y": [-1, 3], "dx": [5, 1], "dalpha": [-20, 0]}
    found = client.activation("reglu", torch.tensor([2.0]), torch.tensor([3.0]), derivative=True)
    assert {name: each.tolist() for name, each in found.items()} == {"y": [6], "dgate": [3], "dup": [2]}


def test_the_server_is_described(client):
    assert {"gelu", "softmax"} <= {each["name"] for each in client.activations()}
    assert client.module("gated") in client.modules()
    assert client.module("gated")["d_ff"] == 24
    assert client.health()["backend"] == "torch"
    assert client.is_live()
    assert client.is_ready()
    assert "gatedffn_requests_total" in client.metrics()


def test_a_name_stays_text_in_a_path_and_in_a_query(client):
    assert client.module(ODD_NAME)["name"] == ODD_NAME
    assert client.ffn(random_rows(8), module=ODD_NAME).shape == (3,)
    with pytest.raises(errors.NotFoundError):
        client.module("../health")


def test_a_module_is_stored_from_tensors_replaced_from_a_file_and_deleted(client, tmp_path):
    x = random_rows(2, 8)
    assert client.put_module("mine", {**PLAIN, "alpha": 0.3}, "leaky_relu")["d_out"] == 3
    assert_rows_close(client.ffn(x, module="mine"), expected_ffn(PLAIN, "leaky_relu", x, alpha=0.3)[0])

    wide = random_tensors(8, 8192)
    safetensors.torch.save_file(wide, tmp_path / "wide.safetensors", {"activation": "mish"})
    client.put_module("mine", tmp_path / "wide.safetensors")
    assert_rows_close(client.ffn(x, module="mine"), expected_ffn(wide, "mish", x)[0])

    client.delete_module("mine")
    with pytest.raises(errors.NotFoundError):
        client.delete_module("mine")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c: c.ffn(np.ones(3), module="gated"), errors.InvalidError, "x has 3 columns, but gated takes 8"),
        (lambda c: c.ffn(np.ones(8), module="gatd"), errors.NotFoundError, "did you mean gated"),
        (lambda c: c.activation("relu", np.zeros(5 << 20)), errors.TooLargeError, "--max-body"),
        (lambda c: c.ffn(np.ones(8), modul="gated"), TypeError, "modul"),
        (lambda c: c.ffn(np.ones(8), module="gated", digest="0" * 32), errors.WrongWeightsError, "digest"),
        (lambda c: c.delete_module("gated"), errors.ConflictError, "command line"),
        (lambda c: c.activation("relu", np.ones(2, bool)), errors.InvalidError, "x has dtype bool"),
        (lambda c: c.ffn(1, "prelu", weights={"alpha": 1}, alpha=2), errors.InvalidError, "alpha is given twice"),
    ],
)
def test_a_mistake_raises_its_own_kind_of_error_and_the_client_goes_on(client, call, kind, message):
    with pytest.raises(kind, match=message):
        call(client)
    assert client.activation("relu", [-1, 2]).tolist() == [0, 2]


def test_the_key_comes_from_the_environment_unless_one_is_given(server, monkeypatch):
    monkeypatch.setenv("GATEDFFN_API_KEY", KEY + "\n")
    with Client(server.url) as client:
        assert client.modules()
    with Client(server.url, "another") as client, pytest.raises(errors.UnauthorizedError, match="wrong"):
        client.modules()


def test_threads_that_share_a_client_get_their_own_rows(server):
    xs = [random_rows(1 + seed % 3, 8, seed=seed) for seed in range(100)]
    with Client(server.url, KEY) as client, ThreadPoolExecutor(8) as pool:
        ys = list(pool.map(lambda x: client.ffn(x, module="gated"), xs))
    assert_rows_close(torch.cat(ys), expected_ffn(GATED, "silu", torch.cat(xs))[0])


def test_tasks_that_share_a_client_get_their_own_rows(server):
    xs = [random_rows(1 + seed % 3, 8, seed=seed) for seed in range(300)]

    async def main():
        async with AsyncClient(server.url, KEY) as client:
            return await asyncio.gather(*(client.ffn(x, module="gated") for x in xs))

    assert_rows_close(torch.cat(asyncio.run(main())), expected_ffn(GATED, "silu", torch.cat(xs))[0])


def test_numpy_users_import_neither_torch_nor_fastapi(server):
    program = f"""
import sys
from gatedffn.client import Client
assert Client({server.url!r}, {KEY!r}).activation("relu", [-1, 2]).tolist() == [0, 2]
assert not {{"torch", "fastapi"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
