"""Tiny checkpoints written by transformers, and transformers' own answer for each of their FFN blocks."""

import json
import re
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel
from transformers.models.auto import modeling_auto

from gatedffn_kernels import FusedFFN
from support.maths import assert_rows_close, random_rows

D_MODEL, D_FF, LAYERS, EXPERTS, VOCABULARY = 16, 24, 2, 4, 32

HEADS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
)
# Where transformers names a block in memory otherwise than in the files that it saves.
SAVED_AS = {
    "vit": (r"layers\.(\d+)\.mlp", r"encoder.layer.\1"),
    "mixtral": (r"\.mlp\.", ".block_sparse_moe."),
}
LANGUAGE_MODEL_SAVED_AS = (r"^(model\.)?language_model", "language_model.model")


def _sizes(d_ff):
    """Every spelling of each size. A config takes those that it has."""
    spellings = {
        "hidden_size n_embd d_model dim embedding_size pooler_hidden_size": D_MODEL,
        "intermediate_size moe_intermediate_size shared_expert_intermediate_size n_inner d_ff hidden_dim ffn_dim "
        "ffn_hidden_size encoder_ffn_dim decoder_ffn_dim": d_ff,
        "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": LAYERS,
        "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
        "decoder_attention_heads num_experts_per_tok": 2,
        "num_experts num_local_experts n_routed_experts": EXPERTS,
        "head_dim d_kv kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rotary_dim": 8,
        "n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id": 1,
        "vocab_size max_position_embeddings n_positions image_size": VOCABULARY,
        "word_embed_proj_dim": D_MODEL,
        "pad_token_id": 0,
        "mlp_ratio": 1 if d_ff == D_MODEL else 2,
        "attention_types": [[["global"], LAYERS]],
    }
    return {name: size for names, size in spellings.items() for name in names.split()}


def tiny_config(model_type, d_ff=D_FF, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    if "text_config" in kind.sub_configs:
        usual = kind()
        text = tiny_config(usual.text_config.model_type, d_ff, **settings)
        vision = tiny_config(usual.vision_config.model_type)
        return kind(text_config=text.to_dict(), vision_config=vision.to_dict())
    sizes = {name: size for name, size in _sizes(d_ff).items() if name in kind.__dataclass_fields__}
    return kind(**sizes | settings)


def tiny_model(model_type, head=True, d_ff=D_FF, **settings):
    """Every parameter is random, biases included, and large enough to tell the two GELUs apart."""
    config = tiny_config(model_type, d_ff, **settings)
    if head:
        names = next(mapping[model_type] for mapping in HEADS if model_type in mapping)
        model = getattr(transformers, names)(config)
    else:
        model = AutoModel.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4, generator=generator)
    return model.eval()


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
    section = config.get("text_config", config)
    for name in drop:
        section.pop(name, None)
    section.update(settings)
    path.write_text(json.dumps(config))


def edit_tensors(path, changes):
    """Adds or replaces tensors, and removes those given as None."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


def _expert(experts, index, x):
    return experts(x, torch.full((len(x), 1), index), torch.ones(len(x), 1, dtype=x.dtype))


def _functions(name, module):
    kind, children = type(module).__name__, dict(module.named_children())
    if kind.endswith("Experts"):
        return {f"{name}.{index}": partial(_expert, module, index) for index in range(module.num_experts)}
    if kind == "BloomMLP":
        return {name: lambda x: module(x, residual=torch.zeros_like(x))}
    if kind.endswith(("MLP", "FFN", "ActDense")):
        return {name: module}
    if "intermediate" in children:
        return {name: lambda x: module.output.dense(module.intermediate(x))}
    if "fc1" in children:
        return {name: lambda x: module.fc2(module.activation_fn(module.fc1(x)))}
    return {}


def ffn_blocks(model, in_memory_names=False):
    """Each FFN of a transformers model as a function of rows, by its name in the model's checkpoint."""
    pattern, replacement = SAVED_AS.get(model.config.model_type, LANGUAGE_MODEL_SAVED_AS)
    blocks = {}
    for name, module in model.named_modules():
        if "vision_tower" not in name:
            blocks |= _functions(name, module)
    return blocks if in_memory_names else {re.sub(pattern, replacement, name): ffn for name, ffn in blocks.items()}


def assert_blocks_match(blocks, model, in_memory_names=False):
    """The blocks are the model's FFNs, all of them, and compute what transformers does."""
    expected = ffn_blocks(model, in_memory_names)
    assert {block.name for block in blocks} == set(expected)
    x = random_rows(5, D_MODEL)
    for block in blocks:
        weights = block.load()
        assert (weights.spec, weights.nbytes) == (block.shapes.spec, block.shapes.nbytes)
        assert_rows_close(FusedFFN(weights)(x), expected[block.name](x).detach().double())
