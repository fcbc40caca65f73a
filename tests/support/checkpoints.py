"""Tiny checkpoints written by transformers, and transformers' own result for each of their FFNs."""

import json
import re
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from gatedffn_kernels import FusedExperts, FusedFFN
from support.maths import assert_rows_close, random_rows

D_MODEL, D_FF, LAYERS, EXPERTS, TOP_K, VOCABULARY = 16, 24, 2, 4, 2, 32

HEADS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
)
# What some types need besides the sizes below.
SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": D_MODEL, "adapter_output_size": D_MODEL},
    "dots3_note_vision_encoder": {
        "pyramid_num_routed": [0] * LAYERS,
        "adapter_in_dim": D_MODEL,
        "adapter_out_dim": D_MODEL,
    },
    "emu3": {"vocabulary_map": {}},
    "gemma4_text": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"hybrid_override_pattern": "-E*"},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "zaya": {"num_experts_per_tok": 1},
}
LANGUAGE_SECTIONS = ("text_config", "decoder")
OTHER_TOWERS = re.compile(r"vis(ion|ual)|audio|image_e|whisper_enc|text_enc|depth_dec|vqmodel|projector|connector")


def _sizes(d_ff):
    """Every spelling of each size. A config takes those that it has."""
    spellings = {
        "hidden_size n_embd d_model dim emb_dim embedding_size pooler_hidden_size word_embed_proj_dim": D_MODEL,
        "intermediate_size moe_intermediate_size shared_expert_intermediate_size n_inner d_ff hidden_dim ffn_dim "
        "ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dff dim_ff d_inner feed_forward_size intermediate_size_mlp "
        "expert_ffn_hidden_size shared_intermediate_size dense_intermediate_size shared_experts_intermediate_size "
        "moe_shared_expert_intermediate_size": d_ff,
        "num_hidden_layers n_layer n_layers num_layers num_decoder_layers num_encoder_layers encoder_layers "
        "decoder_layers depth": LAYERS,
        "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
        "decoder_attention_heads mamba_n_heads": 2,
        "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERTS,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": TOP_K,
        "head_dim d_kv kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rotary_dim": 8,
        "n_group topk_group first_k_dense_replace num_dense_layers bos_token_id eos_token_id decoder_start_token_id": 1,
        "vocab_size max_position_embeddings n_positions image_size": VOCABULARY,
        "pad_token_id": 0,
        "mlp_ratio": 1 if d_ff == D_MODEL else 2,
        "attention_types": [[["global"], LAYERS]],
    }
    return {name: size for names, size in spellings.items() for name in names.split()}


def _tiny_settings(kind, d_ff):
    sizes = {name: size for name, size in _sizes(d_ff).items() if name in kind.__dataclass_fields__}
    return sizes | SETTINGS.get(kind.model_type, {})


def tiny_config(model_type, d_ff=D_FF, **settings):
    """The settings go to the language model, wherever it is."""
    kind = transformers.CONFIG_MAPPING[model_type]
    if not any(section in kind.sub_configs for section in LANGUAGE_SECTIONS):
        return kind(**_tiny_settings(kind, d_ff) | settings)
    sections = {}
    for section, spec in kind.sub_configs_defaults.items():
        part = transformers.CONFIG_MAPPING[spec.model_type] if spec.config_class is AutoConfig else spec.config_class
        own = settings if section in LANGUAGE_SECTIONS else {}
        sections[section] = part(**_tiny_settings(part, d_ff) | own)
    return kind(**sections, **SETTINGS.get(model_type, {}))


def model_class(config, head=True):
    """With a head or without one, where the type has both."""
    bare = modeling_auto.MODEL_MAPPING_NAMES
    mappings = (*HEADS, bare) if head or "musicgen" in config.model_type else (bare, *HEADS)  # its bare class is broken
    return getattr(transformers, next(each[config.model_type] for each in mappings if config.model_type in each))


def randomise(model):
    """Every parameter is random, biases included, and large enough to tell the two GELUs apart."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4, generator=generator)
    return model.eval()


def tiny_model(model_type, head=True, d_ff=D_FF, **settings):
    config = tiny_config(model_type, d_ff, **settings)
    return randomise(model_class(config, head)(config))


def write_checkpoint(folder, model_type, **options):
    tiny_model(model_type, **options).save_pretrained(folder)
    return folder


def load_model(source, dtype=torch.float32):
    """As the class that saved it, which must find every parameter."""
    (name,) = AutoConfig.from_pretrained(source).architectures
    model, report = getattr(transformers, name).from_pretrained(source, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def edit_config(folder, drop=(), **settings):
    """Changes the language model's settings, wherever they are."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    section = next((config[name] for name in LANGUAGE_SECTIONS if name in config), config)
    for name in drop:
        section.pop(name, None)
    section.update(settings)
    path.write_text(json.dumps(config))


def edit_tensors(path, changes):
    """Adds or replaces tensors, and removes those given as None."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


def _llama4_experts(experts, x, expert_ids, expert_weights):
    """As Llama4TextMoe calls them: every expert gets every row, times a score that is 0 unless it was picked."""
    scores = x.new_zeros(len(x), experts.num_experts).scatter(1, expert_ids, expert_weights)
    return experts((scores.T[..., None] * x).flatten(0, 1)).unflatten(0, (-1, len(x))).sum(0)


def _function(module):
    """What a submodule computes between its norm and its residual, if it is an FFN or holds one."""
    kind, children = type(module).__name__, dict(module.named_children())
    if kind == "Llama4TextExperts":
        return partial(_llama4_experts, module)
    if kind in ("BloomMLP", "MptMLP"):
        return lambda x: module(x, residual=torch.zeros_like(x))
    if kind == "MoshiGatingMLP":
        return lambda x: module(x[None])[0]
    if kind == "XLNetFeedForward":
        return lambda x: module.layer_2(module.activation_function(module.layer_1(x)))
    if kind == "ChunkReformerFeedForward":
        return lambda x: module.output(module.dense(x))
    if kind == "TransformerFFN":  # XLM's
        return module.ff_chunk
    if kind == "Sequential" and [type(each).__name__ for each in module] == ["Linear", "ReLU", "Linear"]:  # CTRL's
        return module
    if re.search("(MLP|Mlp|FFN|ActDense|FeedForward|Experts)$", kind):
        is_part = re.search("Router|GateMLP|ChunkReformer", kind) or "experts" in children
        return None if is_part else module
    if hasattr(first := children.get("intermediate"), "intermediate_act_fn"):
        return lambda x: module.output.dense(first.intermediate_act_fn(first.dense(x)))
    if "fc1" in children and hasattr(module, "activation_fn"):
        return lambda x: module.fc2(module.activation_fn(module.fc1(x)))
    return None


def ffn_blocks(model):
    """Each FFN of a transformers language model, by its submodule's name.

    A dense FFN is a function of rows, and a name that ends in `.experts` is one of rows, ids and weights.
    """
    functions = {name: _function(module) for name, module in model.named_modules() if not OTHER_TOWERS.search(name)}
    return {name: function for name, function in functions.items() if function is not None}


def random_inputs(spec):
    """Rows of many sizes, of which the largest pass any clamp, and for a mixture their routes."""
    x = random_rows(12, spec.d_model) * 2 ** torch.arange(-1, 5, 0.5)[:, None]
    if not spec.experts:
        return (x,)
    picks = random_rows(len(x), len(spec.expert_ids), seed=2).argsort()[:, :TOP_K]
    return x, torch.tensor(spec.expert_ids)[picks], random_rows(*picks.shape, seed=3).abs() + 0.1


def _position(name):
    """What is the same in a module's name on disk and in memory."""
    half = re.findall("encoder(?=.(?:layers|block))|decoder(?=.(?:layers|block))|[LH]_module", name)
    return half, re.findall(r"\.(\d+)", name), "shared" in name, name.endswith(".experts")


def assert_blocks_match(modules, model):
    """The modules are the model's FFNs, all of them, and compute what transformers does. The model becomes float64."""
    model.double().set_experts_implementation("eager")
    expected = sorted(ffn_blocks(model).items(), key=lambda each: _position(each[0]))
    modules = sorted(modules, key=lambda module: _position(module.name))
    assert [_position(module.name) for module in modules] == [_position(name) for name, _ in expected] != []
    for module, (_, function) in zip(modules, expected, strict=True):
        weights = module.load()
        assert (weights.spec, weights.nbytes) == (module.shapes.spec, module.shapes.nbytes)
        inputs = random_inputs(weights.spec)
        served = (FusedExperts if weights.experts else FusedFFN)(weights, backend="torch")
        with torch.no_grad():
            assert_rows_close(served(*inputs), function(*(t.double() if t.is_floating_point() else t for t in inputs)))
