"""Configs as people have them: each is followed as transformers follows it, or refused."""

import json

import pytest
import torch
from transformers.activations import ACT2FN

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from gatedffn_kernels import FusedFFN
from support.checkpoints import (
    D_MODEL,
    assert_blocks_match,
    edit_config,
    edit_tensors,
    load_model,
    write_checkpoint,
)

UNSERVED = {"gelu_10", "hardswish", "laplace", "linear", "prelu", "relu6", "sqrtsoftplus", "xielu"}


@pytest.fixture
def llama(tmp_path):
    return write_checkpoint(tmp_path, "llama")


@pytest.mark.parametrize("name", sorted(ACT2FN))
def test_each_of_transformers_activations_is_computed_or_refused(llama, name):
    edit_config(llama, hidden_act=name)
    if name in UNSERVED:
        with pytest.raises(SetupError, match=f"cannot serve the activation '{name}'"):
            find_modules([str(llama)])
    else:
        assert_blocks_match(find_modules([str(llama)]), load_model(llama))


def test_swish_in_a_config_makes_a_swiglu(llama):
    edit_config(llama, hidden_act="swish")
    assert find_modules([str(llama)])[0].shapes.spec.variant == "swiglu"


def test_gelu_in_a_gemma_config_is_the_tanh_gelu(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma", d_ff=D_MODEL)
    edit_config(folder, hidden_act="gelu")
    identity = torch.eye(D_MODEL)
    layers = {"gate_proj": -3 * identity, "up_proj": identity.clone(), "down_proj": identity.clone()}
    edit_tensors(folder / "model.safetensors", {f"model.layers.0.mlp.{k}.weight": w for k, w in layers.items()})
    y = FusedFFN(find_modules([str(folder)])[0].load())(torch.ones(D_MODEL))
    assert y[0].item() == pytest.approx(-0.003637, abs=1e-6)  # the exact GELU gives −0.004050


@pytest.mark.parametrize(
    ("projection", "stored", "variant"),
    [
        ("relu", {}, "relu"),
        ("gelu", {}, "gelu"),
        ("gated-gelu", {}, "geglu_tanh"),
        ("gated-silu", {}, "swiglu"),
        ("gated-gelu", {"dense_act_fn": "gelu"}, "geglu"),
        ("gated-gelu", {"feed_forward_proj": "relu", "is_gated_act": True}, "reglu"),
    ],
)
def test_t5_follows_feed_forward_proj_unless_the_config_stores_what_is_derived(tmp_path, projection, stored, variant):
    folder = write_checkpoint(tmp_path, "t5", feed_forward_proj=projection)
    edit_config(folder, drop=("dense_act_fn", "is_gated_act"), **stored)
    blocks = find_modules([str(folder)])
    assert {block.shapes.spec.variant for block in blocks} == {variant}
    assert_blocks_match(blocks, load_model(folder))


def test_a_text_config_with_no_model_type_has_its_wrappers_usual_one(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma3")
    edit_config(folder, drop=("model_type",))
    assert_blocks_match(find_modules([str(folder)]), load_model(folder))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(llama, encoding):
    model, path = load_model(llama), llama / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_blocks_match(find_modules([str(llama)]), model)


def test_settings_that_change_nothing_are_accepted(llama):
    model = load_model(llama)
    own_code = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}
    edit_config(llama, quantization_config=None, swiglu_limit=None, mlp_bias=None, auto_map=own_code)
    assert_blocks_match(find_modules([str(llama)]), model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not among those in docs/models.md; .* module file"),
        ({"model_type": ""}, "has no model_type"),
        ({"model_type": "bitnet"}, "bitnet has a norm inside each FFN"),
        ({"model_type": "gpt_oss", "swiglu_limit": 7.0}, "gpt_oss clamps"),
        ({"swiglu_limit": 10}, "sets 'swiglu_limit', a clamp"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \('awq'\); give the original weights"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"hidden_act": "sliu"}, "activation 'sliu' .* did you mean silu"),
        ({"hidden_act": "swiglu"}, "activation 'swiglu'"),
        ({"hidden_act": None}, "hidden_act as null, but it must be a string"),
        ({"mlp_bias": "false"}, 'mlp_bias as "false", but it must be true or false'),
        ({"auto_map": {"AutoModel": "sparse.SparseLlamaModel"}}, "runs its own code, 'SparseLlamaModel'"),
        ({"model_type": "llava", "text_config": {"swiglu_limit": 10}}, r"\(text_config\) sets 'swiglu_limit'"),
        ({"model_type": "llava", "text_config": {"model_type": "bitnet"}}, "bitnet has a norm"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | settings))
    with pytest.raises(SetupError, match=message):
        find_modules([str(tmp_path)])


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not valid JSON"), ('{"model_type": "llama",\n}', "not valid JSON: .* line"), ("[]", "a JSON object")],
)
def test_a_config_that_is_not_a_json_object_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SetupError, match=message):
        find_modules([str(tmp_path)])
