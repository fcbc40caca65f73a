"""Published checkpoints, served from the hub, on the hidden states that they really produce."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoTokenizer

from support.checkpoints import load_model
from support.maths import assert_rows_close
from support.server import serving

MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "flan": "google/flan-t5-small",
    "gpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "The ferry left at dawn, and by noon the passengers could see the island's white lighthouse."


@pytest.fixture(scope="module")
def server():
    with serving(*(f"{alias}={repo}" for alias, repo in MODELS.items())) as server:
        yield server


def trace(alias, first, last):
    """Each module's input and output in transformers' float64 pass, between its submodules `first` and `last`.

    The input is rounded to float32 on its way in, as a request's is.
    """
    model = load_model(MODELS[alias], torch.float64)
    tokens = AutoTokenizer.from_pretrained(MODELS[alias])(TEXT, return_tensors="pt").input_ids
    inputs, outputs = {}, {}
    for name, module in model.named_modules():
        if name.endswith(first):
            block = f"{alias}.{name.removesuffix(first) if first != last else name}"

            def before(_, arguments, block=block):
                inputs[block] = arguments[0].float()
                return inputs[block].double()

            def after(_, arguments, output, block=block):
                outputs[block] = output

            module.register_forward_pre_hook(before)
            model.get_submodule(name.removesuffix(first) + last).register_forward_hook(after)
    with torch.no_grad():
        model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    return {block: (x, outputs[block]) for block, x in inputs.items()}


def served(server, alias):
    modules = server.http.get("/modules").json()["modules"]
    return {module["name"]: module for module in modules if module["name"].startswith(f"{alias}.")}


def test_smollm2s_30_modules_are_within_1e_5_in_both_encodings(server):
    blocks = trace("smol", ".mlp", ".mlp")
    assert list(served(server, "smol")) == list(blocks) == [f"smol.model.layers.{n}.mlp" for n in range(30)]
    for name, (x, expected) in blocks.items():
        assert_rows_close(server.compute("/ffn/swiglu", {"x": x}, module=name)["y"], expected)
        response = server.http.post("/ffn/swiglu", json={"x": x.tolist(), "module": name}).json()
        assert_rows_close(torch.tensor(response["y"]), expected)


@pytest.mark.parametrize(
    ("alias", "first", "last", "variant"),
    [
        ("flan", ".DenseReluDense", ".DenseReluDense", "geglu_tanh"),
        ("gpt2", ".mlp", ".mlp", "gelu_tanh"),
        ("minilm", ".intermediate", ".output.dense", "gelu"),
    ],
)
def test_other_families_compute_what_transformers_does(server, alias, first, last, variant):
    blocks = trace(alias, first, last)
    assert set(served(server, alias)) == set(blocks) != set()
    for name, (x, expected) in blocks.items():
        assert_rows_close(server.compute(f"/ffn/{variant}", {"x": x}, module=name)["y"], expected)
    if alias == "flan":  # the case in which an unasked-for float16 would overflow
        assert max(y.abs().max() for _, y in blocks.values()) > torch.finfo(torch.float16).max


@pytest.mark.slow
def test_granites_24_mixtures_are_within_1e_5_of_float64_on_their_real_routes():
    model, calls = load_model(GRANITE), {}
    model.set_experts_implementation("eager")
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs, name=name: calls.update({name: inputs}))
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids)
        expected = {
            name: deepcopy(model.get_submodule(name)).double()(x.double(), ids, weights.double())
            for name, (x, ids, weights) in calls.items()
        }
    del model

    with serving(GRANITE) as server:
        modules = server.http.get("/modules").json()["modules"]
        assert [(each["name"], each["experts"], each["top_k"]) for each in modules] == [
            (f"model.layers.{layer}.block_sparse_moe.experts", 32, 8) for layer in range(24)
        ]
        for name, inputs in calls.items():
            tensors = dict(zip(("x", "expert_ids", "expert_weights"), inputs, strict=True))
            assert_rows_close(server.compute("/ffn", tensors, module=name)["y"], expected[name], 1e-5)
            response = server.http.post("/ffn", json={key: t.tolist() for key, t in tensors.items()} | {"module": name})
            assert_rows_close(torch.tensor(response.json()["y"]), expected[name], 1e-5)
