"""Published and unusual configs: each is read as transformers reads it, or refused."""

import json

import pytest
import torch
import transformers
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
    randomise,
    tiny_config,
    tiny_model,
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
    y = FusedFFN(find_modules([str(folder)])[0].load(), backend="torch")(torch.ones(D_MODEL))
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


@pytest.mark.parametrize("edits", [{"drop": ["model_type"]}, {"model_type": "llama"}])
def test_a_wrapper_of_one_type_of_language_model_takes_that_type_whatever_its_config_says(tmp_path, edits):
    folder = write_checkpoint(tmp_path, "gemma3")
    edit_config(folder, **edits)
    assert_blocks_match(find_modules([str(folder)]), load_model(folder))


def test_a_wrappers_config_may_hold_the_language_models_settings_at_its_top_level(tmp_path):
    path = write_checkpoint(tmp_path, "qwen2_5_vl", hidden_act="relu") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config.pop("text_config") | config))
    assert_blocks_match(find_modules([str(tmp_path)]), load_model(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 1}),
        ("bloom", {"slow_but_exact": False, "pretraining_tp": 2}),
        ("deepseek_v3", {"model_type": "kimi_k2", "auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}}),
        ("hunyuan_v1_moe", {"moe_topk": [2, 2], "auto_map": {"AutoModel": "hunyuan.HunYuanMoEV1Model"}}),
        ("nemotron_h", {"drop": ["layer_types", "layers_block_type"], "hybrid_override_pattern": "-E*"}),
        ("gpt_oss", {"swiglu_limit": 7}),
        ("gpt2", {"model_type": "gpt-sw3"}),
    ],
)
def test_configs_are_read_as_they_are_published(tmp_path, model_type, settings):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **settings)
    assert_blocks_match(find_modules([str(tmp_path)]), model)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit: limit is 0.0, but must be a positive number"),
        ("gpt_oss", {"swiglu_limit": float("inf")}, "swiglu_limit as Infinity, but it must be a number"),
        ("gpt_oss", {"swiglu_limit": "7"}, 'swiglu_limit as "7", but it must be a number'),
        ("gpt_oss", {"swiglu_alpha": float("nan")}, "swiglu_alpha as NaN, but it must be a number"),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [3]}, "for 1 layers, but not for layer 1"),
    ],
)
def test_a_clamp_that_cannot_be_followed_is_refused(tmp_path, model_type, settings, message):
    edit_config(write_checkpoint(tmp_path, model_type), **settings)
    with pytest.raises(SetupError, match=message):
        find_modules([str(tmp_path)])


@pytest.mark.parametrize(
    ("model_type", "name"), [("t5", "T5EncoderModel"), ("bart", "BartForCausalLM"), ("t5", "T5ForTokenClassification")]
)
def test_half_of_an_encoder_decoder_is_served_only_if_its_class_has_no_more(tmp_path, model_type, name):
    model = randomise(getattr(transformers, name)(tiny_config(model_type)))
    model.save_pretrained(tmp_path)
    assert_blocks_match(find_modules([str(tmp_path)]), model)
    edit_config(tmp_path, architectures=["SomeModel"])
    with pytest.raises(SetupError, match=r"has no tensors for .*coder"):
        find_modules([str(tmp_path)])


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
        ({"model_type": "mamba"}, "this mamba model has no FFN"),
        ({"model_type": "granitemoe", "num_local_experts": 0}, "this granitemoe model has no FFN"),
        ({"model_type": "qwen9"}, "model_type 'qwen9' is not among those in docs/models.md; .* module file"),
        ({"model_type": ""}, "has no model_type"),
        ({"model_type": "bitnet"}, "bitnet has a norm inside each FFN"),
        ({"model_type": "gemma3n"}, "gemma3n zeroes most"),
        ({"model_type": "bloom", "slow_but_exact": True, "pretraining_tp": 2}, "leaves out the bias of dense_4h_to_h"),
        ({"model_type": "doge", "is_moe": True}, "sets is_moe"),
        ({"model_type": "deepseek_v4", "swiglu_alpha": 1.7}, "sets 'swiglu_alpha', a clamp or scale"),
        ({"per_layer_config": {"1": {"hidden_act": "relu"}}}, "sets 'hidden_act' for one layer"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers as 1000000000000, but it must be from 0 to 9999"),
        ({"num_hidden_layers": -1}, "must be from 0 to 9999"),
        ({"swiglu_limit": 10}, "sets 'swiglu_limit', a clamp"),
        ({"hidden_act": "sliu"}, "activation 'sliu' .* did you mean silu"),
        ({"hidden_act": "swiglu"}, "activation 'swiglu'"),
        ({"hidden_act": None}, "hidden_act as null, but it must be a string"),
        ({"mlp_bias": "false"}, 'mlp_bias as "false", but it must be true or false'),
        ({"auto_map": {"AutoModel": "sparse.SparseLlamaModel"}}, "runs its own code, 'SparseLlamaModel'"),
        ({"model_type": "llava", "auto_map": {"AutoModel": "m.Mine"}}, "runs its own code, 'Mine'"),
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
