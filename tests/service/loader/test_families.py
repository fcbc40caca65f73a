"""Every supported type of model, saved by transformers and compared with it."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_LMS
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from gatedffn.loader.architecture import Architecture
from gatedffn.loader.config import Config
from gatedffn.loader.families import ALIASES, FAMILIES, MULTIMODAL, OPEN_WRAPPERS, REFUSED, WITHOUT_FFN
from support.checkpoints import (
    D_MODEL,
    EXPERTS,
    HEADS,
    LAYERS,
    SETTINGS,
    TOP_K,
    assert_blocks_match,
    edit_config,
    edit_tensors,
    ffn_blocks,
    model_class,
    randomise,
    tiny_config,
)
from support.models_page import PAGE, updated

# A language model that transformers has no class for by itself is tested inside its wrapper.
WRAPPED_ONLY = set(MULTIMODAL.values()) - set(MODEL_MAPPING_NAMES) - set(CAUSAL_LMS)
# One of each layout, clamp and kind of config. The others run with the slow tests.
QUICK = (
    "bailing_hybrid bert bloom deepseek_v3 deepseek_v4 gemma4 gpt2 gpt_oss granitemoehybrid lfm2_moe llama llama4 "
    "mixtral nemotron_h phi3 qwen3_5_moe t5 vit whisper"
)
MODEL_TYPES = [
    pytest.param(each, marks=() if each in QUICK.split() else pytest.mark.slow)
    for each in sorted({*FAMILIES, *MULTIMODAL} - WRAPPED_ONLY)
]
OTHER_CAUSAL_HEADS = [
    each
    for each, causal in CAUSAL_LMS.items()
    if each in {*FAMILIES, *MULTIMODAL} and causal != next(heads[each] for heads in HEADS if each in heads)
]

# Each key that any family reads gets its own activation, so a row that reads the wrong key gives the wrong result.
ACTIVATIONS = {
    "hidden_act": "mish",
    "hidden_activation": "tanh",
    "activation_function": "sigmoid",
    "activation": "relu2",
    "mlp_hidden_act": "gelu",
    "ff_activation": "silu",
    "afn": "relu",
}
BIAS_KEYS = ("mlp_bias", "use_bias", "enable_bias", "bias")
# A config takes those that it has.
OTHER_MATHS = {
    "gelu_activation": False,
    "feed_forward_proj": "gated-silu",
    "use_swiglu_ffn": True,
    "weight_mode": "fused",
    "swiglu_alpha": 1.3,
    "swiglu_limit": 3.0,
    "expert_swiglu_limit_list": [0, 2],
    "share_expert_swiglu_limit_list": [0, 4],
    "moe_latent_size": 8,
    "output_gate_type": "sigmoid",  # else Qwen4 takes hidden_act for it, and refuses most
}
EVERY_BLOCK = {  # the first layer is dense and the second sparse, with a shared expert
    "mlp_layer_types": ["dense", "sparse"],
    "mlp_only_layers": [0],
    "moe_layers": [1],
    "num_shared_experts": 1,
    "enable_moe_block": True,
}
EXCEPTIONS = {
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "gemma4_assistant": {"enable_moe_block": False},
    "hrm_text": {"mlp_bias": False},  # transformers would save its biases apart and its weights fused
    "internlm3": {"attention_bias": True},
}


def skeleton(build, config):
    """A model with random weights, but small stand-ins for the large tensors, which are no FFN's."""
    with torch.device("meta"):
        model = build(config)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.numel() > 100_000:
                setattr(module, name, torch.nn.Parameter(torch.empty((6,) * tensor.ndim, device="meta")))
    return randomise(model.to_empty(device="cpu"))


def unusual_config(model_type):
    """With square weights, which hide a transposition, every kind of block, and no FFN setting at its default."""
    usual = tiny_config(model_type).get_text_config(decoder=True)
    settings = {key: value for key, value in (OTHER_MATHS | EVERY_BLOCK).items() if key in usual.__dataclass_fields__}
    biases = {key: not getattr(usual, key, False) for key in BIAS_KEYS}
    return tiny_config(model_type, D_MODEL, **ACTIVATIONS | biases | settings | EXCEPTIONS.get(model_type, {}))


def layer_of(name):
    return re.findall(r"\.(\d+)\b", name)[:1]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_headless_model_whose_config_leaves_out_the_ffn_settings_is_served(tmp_path, model_type):
    config = tiny_config(model_type)
    model = skeleton(model_class(config, head=False), config)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, drop=(*ACTIVATIONS, *BIAS_KEYS, *OTHER_MATHS, "dense_act_fn", "is_gated_act"))
    assert_blocks_match(find_modules([str(tmp_path)]), model)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_model_with_every_setting_changed_is_served_in_both_formats_unless_it_lacks_a_layer(tmp_path, model_type):
    config = unusual_config(model_type)
    model = skeleton(model_class(config), config)
    model.save_pretrained(published := tmp_path / "published")
    model.save_pretrained(in_memory := tmp_path / "in_memory", save_original_format=False)

    modules = find_modules([str(in_memory)])
    assert {module.name for module in modules} == set(ffn_blocks(model))
    assert_blocks_match(modules, model)
    modules = find_modules([str(published)])
    assert_blocks_match(modules, model)

    architecture = Architecture(Config.read(published / "config.json", model_type))
    assert {architecture.locate(f"{module.name}.x").block for module in modules} == set(architecture.blocks)
    top_k = SETTINGS.get(model_type, {}).get("num_experts_per_tok", TOP_K)
    routing = {(module.shapes.experts, module.shapes.top_k) for module in modules if module.name.endswith(".experts")}
    assert routing <= {(EXPERTS, top_k)}

    path, last = published / "model.safetensors", [str(LAYERS - 1)]
    edit_tensors(path, {name: None for name in load_file(path) if layer_of(name) == last})
    lost = [module.name for module in modules if layer_of(module.name) == last]
    assert lost
    for name in lost:
        with pytest.raises(SetupError, match=f"no tensors for {name}"):
            find_modules([str(published)], only=[name])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", OTHER_CAUSAL_HEADS)
def test_a_types_causal_model_is_served_where_its_usual_head_is_another(tmp_path, model_type):
    config = tiny_config(model_type, is_decoder=True)
    causal = getattr(transformers, CAUSAL_LMS[model_type])
    model = skeleton(
        causal, config if isinstance(config, causal.config_class) else config.get_text_config(decoder=True)
    )
    model.save_pretrained(tmp_path)
    assert_blocks_match(find_modules([str(tmp_path)]), model)


def test_four_in_five_of_transformers_causal_models_are_served_and_the_rest_have_a_cause():
    with_ffn = set(CAUSAL_LMS) - set(WITHOUT_FFN)
    served = with_ffn & {*FAMILIES, *MULTIMODAL, *ALIASES}
    assert with_ffn - served == set(REFUSED)
    assert len(served) >= 0.8 * len(with_ffn)


@pytest.mark.parametrize("wrapper", MULTIMODAL)
def test_a_wrappers_language_model_is_of_the_type_that_transformers_takes(wrapper):
    sections = CONFIG_MAPPING[wrapper].sub_configs_defaults
    section = sections.get("text_config") or sections["decoder"]
    assert (MULTIMODAL[wrapper], wrapper in OPEN_WRAPPERS) == (section.model_type, section.config_class is AutoConfig)


@pytest.mark.parametrize("model_type", REFUSED)
def test_the_error_for_an_unsupported_type_gives_the_cause(model_type):
    with pytest.raises(SetupError, match=f"{model_type} {REFUSED[model_type]}"):
        Architecture(Config("config.json", {"model_type": model_type}))


def test_the_tables_in_the_docs_are_up_to_date():
    page = PAGE.read_text()
    assert page == updated(page), "run tests/support/models_page.py"
