"""A mixture of experts in one call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tritonclient.http as triton

from support.maths import expected_experts, expected_ffn, random_routes, random_rows, random_tensors
from support.mixtures import write_mixture
from support.server import assert_error, assert_served_close, serving

EXPERTS, TOP_K, WIDTH = 6, 3, 24
TENSORS = random_tensors(WIDTH, 40, dtype=torch.bfloat16, experts=EXPERTS)
WHOLE, PART = (f"{alias}.model.layers.0.mlp.experts" for alias in ("whole", "part"))
HELD = (1, 4, 5)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_mixture(tmp_path_factory.mktemp("mixture"), TENSORS, TOP_K)
    with serving(f"whole={folder}", f"part={folder}", "--only=whole.*", "--only=part.*.[145]", "--workers=2") as server:
        yield server


def request(rows, k=TOP_K, dtype=torch.float32, seed=0):
    ids, weights = random_routes(rows, EXPERTS, k, seed)
    return {"x": random_rows(rows, WIDTH, dtype=dtype, seed=seed), "expert_ids": ids, "expert_weights": weights}


def expected(tensors):
    return expected_experts(TENSORS, "silu", *tensors.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "k"), [(1, TOP_K), (5, 1), (7, EXPERTS), (1500, TOP_K), (0, TOP_K)])
def test_a_row_is_the_weighted_sum_of_its_experts(server, rows, k, dtype):
    tensors = request(rows, k, dtype)
    y = server.compute("/ffn/swiglu", tensors, module=WHOLE)["y"]
    assert y.dtype == dtype
    assert_served_close(y, expected(tensors))


def test_with_more_experts_for_each_row_a_batch_takes_fewer_rows(server):
    tensors = {name: each.repeat(1, 1 if name == "x" else 40) for name, each in request(300, EXPERTS).items()}
    batches = server.metric("batch_rows_count")
    y = server.compute("/ffn", tensors, module=WHOLE)["y"]
    assert_served_close(y, 40 * expected(request(300, EXPERTS)))
    assert server.metric("batch_rows_count") > batches + 4


def test_json_takes_any_leading_shape_repeats_and_skips(server):
    ids = torch.tensor([[[2, 2], [-1, 5]], [[-1, -1], [0, 3]]])
    tensors = {"x": random_rows(2, 2, WIDTH), "expert_ids": ids, "expert_weights": random_rows(2, 2, 2, seed=5)}
    response = server.http.post(
        "/ffn", json={name: each.tolist() for name, each in tensors.items()} | {"module": WHOLE}
    )
    assert_served_close(torch.tensor(response.json()["y"]), expected(tensors))
    empty = server.http.post("/ffn", json={"x": [], "expert_ids": [], "expert_weights": [], "module": WHOLE})
    assert empty.json()["y"] == []


@pytest.mark.parametrize("ids_dtype", [torch.uint8, torch.int32], ids=str)
def test_ids_and_weights_may_come_in_any_dtype_of_their_kind(server, ids_dtype):
    tensors = request(4)
    tensors |= {
        "expert_ids": tensors["expert_ids"].to(ids_dtype),
        "expert_weights": tensors["expert_weights"].bfloat16(),
    }
    assert_served_close(server.compute("/ffn", tensors, module=WHOLE)["y"], expected(tensors))


def test_the_responses_for_parts_of_a_layer_add_up(server):
    tensors = request(9)
    is_held = torch.isin(tensors["expert_ids"], torch.tensor(HELD))
    parts = [
        server.compute("/ffn", tensors | {"expert_ids": tensors["expert_ids"].where(mask, -1)}, module=module)["y"]
        for module, mask in ((PART, is_held), (WHOLE, ~is_held))
    ]
    assert_served_close(sum(parts), expected(tensors))


def test_one_expert_is_a_dense_module_but_the_list_has_the_mixture_once(server):
    x, one = random_rows(3, WIDTH), {name: stacked[4] for name, stacked in TENSORS.items()}
    found = server.compute("/ffn/swiglu", {"x": x}, module=f"{PART}.4", hidden=True)
    for got, wanted in zip((found["y"], found["hidden"]), expected_ffn(one, "silu", x), strict=True):
        assert_served_close(got, wanted)
    listed = [
        (each["name"], each["experts"], each["expert_ids"]) for each in server.http.get("/modules").json()["modules"]
    ]
    assert listed == [(WHOLE, EXPERTS, list(range(EXPERTS))), (PART, EXPERTS, list(HELD))]
    assert server.http.get(f"/modules/{PART}.4").json()["experts"] is None
    assert_error(server.http.get(f"/modules/{PART}.3"), 404, "holds no expert '3'")


def test_concurrent_requests_keep_their_own_routes_and_bits(server):
    requests = [request(1 + seed % 5, 1 + seed % TOP_K, seed=seed) for seed in range(48)]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda each: server.compute("/ffn", each, module=WHOLE)["y"], requests))
    for y, tensors in zip(together, requests, strict=True):
        assert_served_close(y, expected(tensors))
        assert torch.cuda.is_available() or torch.equal(y, server.compute("/ffn", tensors, module=WHOLE)["y"])


@pytest.mark.parametrize("binary", [True, False])
def test_the_open_inference_protocol_takes_the_three_inputs(server, binary):
    tensors = request(5)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        inputs = [
            triton.InferInput(each["name"], list(tensor.shape), each["datatype"]).set_data_from_numpy(
                tensor.numpy(), binary
            )
            for each, tensor in zip(client.get_model_metadata(WHOLE)["inputs"], tensors.values(), strict=True)
        ]
        assert_served_close(torch.tensor(client.infer(WHOLE, inputs[::-1]).as_numpy("y")), expected(tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expert_ids": [1, 6]}, r"expert_ids\[1\] is 6, but .* holds the experts 0 to 5"),
        ({"expert_ids": [-2, 0]}, r"expert_ids\[0\] is -2"),
        ({"expert_ids": [1, 2**63]}, r"expert_ids\[1\] is 9.2"),
        ({"expert_ids": [1.5, 0]}, r"expert_ids\[0\] is 1.5"),
        ({"expert_ids": [1e-30, 0]}, r"expert_ids\[0\] is 1e-30"),
        ({"expert_ids": [1, 2], "module": PART}, "is 2, but .* holds the experts 1, 4, 5"),
        ({"expert_ids": [[1, 2]]}, r"expert_ids has shape \[1, 2\], but x needs \[k\]"),
        ({"expert_ids": 1, "expert_weights": 1}, r"expert_ids has shape \[\]"),
        ({"expert_weights": [1]}, r"expert_weights has shape \[1\], but expert_ids has \[2\]"),
        ({"expert_weights": [1, 1e39]}, r"expert_weights\[1\] is 1e\+39, but must be finite"),
        ({"expert_ids": [0] * 257, "expert_weights": [0] * 257}, "the most is 256"),
        ({"expert_weights": None}, "needs expert_weights"),
        ({"expert_ids": None, "expert_weights": None}, "needs expert_ids and expert_weights.*one expert alone is"),
        ({"hidden": True}, "no single hidden"),
        ({"module": f"{WHOLE}.1"}, "is not a mixture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_clear_error_before_it_queues(server, change, message):
    body = {"x": [0] * WIDTH, "expert_ids": [1, 4], "expert_weights": [0.5, 0.5], "module": WHOLE}
    batches = server.metric("batch_rows_count")
    assert_error(server.http.post("/ffn", json=body | change), 422, message)
    assert server.metric("batch_rows_count") == batches


def test_swapped_ids_and_weights_are_rejected(server):
    tensors = request(2)
    swapped = tensors | {"expert_ids": tensors["expert_weights"], "expert_weights": tensors["expert_ids"]}
    assert_error(server.post_tensors("/ffn", swapped, module=WHOLE), 422, "expert_ids is float32, but must be integers")


def test_a_request_that_names_other_weights_is_rejected(server):
    whole, part = (server.http.get(f"/modules/{name}").json()["digest"] for name in (WHOLE, PART))
    assert server.post_tensors("/ffn", request(1), module=WHOLE, digest=whole).status_code == 200
    assert_error(server.post_tensors("/ffn", request(1), module=WHOLE, digest=part), 412, "other weights")
