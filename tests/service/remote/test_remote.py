import weakref

import pytest
import torch
from transformers import AutoTokenizer

from gatedffn.client import Client
from gatedffn.remote import OffloadError, RemoteFFN, offload
from support.checkpoints import edit_config, load_model, tiny_model, write_checkpoint
from support.maths import assert_rows_close
from support.server import serving

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(2, 12).view(2, 5)
WITH_SUBMODULES = ("llama", "gpt2", "t5", "distilbert", "gemma3", "modernbert")
WITHOUT_SUBMODULES = {"bert": "BertLayer", "opt": "OPTDecoderLayer", "bloom": "BloomMLP", "olmoe": "OlmoeExperts"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """No two have the same FFN weights, though several have the same names and shapes."""
    root = tmp_path_factory.mktemp("models")
    for d_ff, model_type in enumerate((*WITH_SUBMODULES, *WITHOUT_SUBMODULES), 24):
        write_checkpoint(root / model_type, model_type, d_ff=d_ff)
    write_checkpoint(root / "headless", "gpt_neox", head=False)
    write_checkpoint(root / "part", "qwen2", d_ff=40, num_hidden_layers=3)
    tuned = tiny_model("llama")
    tuned.model.layers[1].mlp.up_proj.weight.data *= 1.001
    tuned.save_pretrained(root / "fine.tuned")
    loud = tiny_model("t5", d_ff=41)
    loud.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    loud.save_pretrained(root / "loud")
    return root


@pytest.fixture(scope="module")
def client(folders):
    sources = [f"{folder.name}={folder}" for folder in sorted(folders.iterdir())]
    only = ("--only", "[!p]*", "--only", "part.*.[02].mlp")  # all but one block of "part"
    with serving(SMOLLM2, *sources, *only) as server, Client(server.url) as client:
        yield client


def offloaded(model):
    return {name: each.module for name, each in model.named_modules() if isinstance(each, RemoteFFN)}


def output(model):
    with torch.no_grad():
        return model(TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})[0]


def test_smollm2_generates_the_same_tokens_without_its_ffn_weights(client):
    model = load_model(SMOLLM2)
    prompt = AutoTokenizer.from_pretrained(SMOLLM2)("The three primary colours are", return_tensors="pt")
    before = model.generate(**prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False)
    weights = [weakref.ref(each) for name, each in model.named_parameters() if ".mlp." in name]
    offload(model, client)
    assert [each() for each in weights] == [None] * 90
    assert model.generate(**prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False).equal(before)


@pytest.mark.parametrize("alias", [*WITH_SUBMODULES, "fine.tuned"])
def test_a_model_finds_its_own_blocks_among_those_of_others(client, folders, alias):
    model = load_model(folders / alias)
    before = output(model)
    names = offloaded(offload(model, client)).values()
    assert sorted(names) == sorted(each["name"] for each in client.modules() if each["name"].startswith(f"{alias}."))
    assert_rows_close(output(model), before.double(), 1e-4)


def test_names_may_differ_by_the_base_models_prefix(client, folders):
    base = load_model(folders / "gpt2").transformer
    assert offloaded(offload(base, client))["h.1.mlp"] == "gpt2.transformer.h.1.mlp"
    headed = tiny_model("gpt_neox")
    headed.gpt_neox = load_model(folders / "headless")
    assert offloaded(offload(headed, client))["gpt_neox.layers.1.mlp"] == "headless.layers.1.mlp"


def test_blocks_that_the_server_lacks_stay_local(client, folders):
    model = load_model(folders / "part")
    before = output(model)
    assert list(offloaded(offload(model, client))) == ["model.layers.0.mlp", "model.layers.2.mlp"]
    assert_rows_close(output(model), before.double(), 1e-4)


def test_a_second_server_may_hold_the_rest_in_int8(client, folders):
    model = offload(load_model(folders / "part"), client)
    before = output(model)
    with serving(folders / "part", "--quantize", "int8") as server, Client(server.url) as second:
        names = list(offloaded(offload(model, second)).values())
        assert names == ["part.model.layers.0.mlp", "model.layers.1.mlp", "part.model.layers.2.mlp"]
        assert_rows_close(output(model), before.double(), 0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_loaded_in_another_dtype_keeps_it(client, folders, dtype):
    model = offload(load_model(folders / "gpt2", dtype), client)
    assert len(offloaded(model)) == 2
    assert output(model).dtype == dtype


def test_a_t5_in_float16_still_has_float32_outputs_that_do_not_overflow(client, folders):
    model = load_model(folders / "loud", torch.float16)
    layer, x = model.encoder.block[0].layer[1], torch.ones(1, 16, dtype=torch.float16)
    with torch.no_grad():
        before = layer.DenseReluDense(x)
        assert before.abs().max() > torch.finfo(torch.float16).max
        offload(model, client)
        assert_rows_close(layer.DenseReluDense(x), before.double(), 4e-3)


def test_one_block_that_differs_leaves_the_whole_model_as_it_was(client, folders):
    model = load_model(folders / "distilbert")
    model.distilbert.transformer.layer[1].ffn.lin2.bias.data[3] += 0.01
    with pytest.raises(OffloadError, match=r"layer\.1\.ffn is not the server's .* on a probe input they differ by"):
        offload(model, client)
    assert not offloaded(model)


def test_the_other_gelu_is_noticed(client, tmp_path):
    edit_config(write_checkpoint(tmp_path, "gpt2", d_ff=25), activation_function="gelu")
    model = load_model(tmp_path)
    with pytest.raises(OffloadError):
        offload(model, client)
    for layer in model.transformer.h:
        layer.mlp.act = torch.nn.GELU("tanh")
    assert len(offloaded(offload(model, client))) == 2


def test_a_model_of_another_width_or_with_nan_weights_is_refused(client, folders):
    with pytest.raises(OffloadError, match="it fails on 16 columns"):
        offload(tiny_model("distilbert", dim=8), client)
    model = load_model(folders / "distilbert")
    model.distilbert.transformer.layer[0].ffn.lin2.bias.data[0] = torch.nan
    with pytest.raises(OffloadError, match="differ by nan"):
        offload(model, client)


@pytest.mark.parametrize(("model_type", "kind"), WITHOUT_SUBMODULES.items())
def test_ffns_that_are_not_submodules_of_their_own_are_refused(client, folders, model_type, kind):
    model = load_model(folders / model_type)
    with pytest.raises(OffloadError, match=f"is a {kind}, .* submodules of their own"):
        offload(model, client)
    assert not offloaded(model)


def test_a_model_that_the_server_does_not_hold_is_refused(client):
    with pytest.raises(OffloadError, match="none is named after a local submodule of this TransformerEncoderLayer"):
        offload(torch.nn.TransformerEncoderLayer(16, 2), client)


def test_a_backward_pass_raises(client, folders):
    model = offload(load_model(folders / "gpt2").train(), client)
    loss = model(TOKENS, labels=TOKENS).loss
    with pytest.raises(RuntimeError, match="an offloaded FFN, is for inference and has no backward pass"):
        loss.backward()
