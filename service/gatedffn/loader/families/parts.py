"""The layouts, settings and blocks that several families share."""

from dataclasses import replace
from typing import Any

from gatedffn.loader.config import Key
from gatedffn.loader.families.blocks import Block, Clamp, Family, Layout

GATED = Layout("gate_proj", "up_proj", "down_proj")
UNGATED = Layout(None, "up_proj", "down_proj")
FUSED = Layout("gate_up_proj", "gate_up_proj", "down_proj")
W1_W3 = Layout("w1", "w3", "w2")
FC = Layout(None, "fc1", "fc2")
C_FC = Layout(None, "c_fc", "c_proj")
H_TO_4H = Layout(None, "dense_h_to_4h", "dense_4h_to_h")
LIN = Layout(None, "lin1", "lin2")
INTERMEDIATE = Layout(None, "intermediate.dense", "output.dense")
STACKED = replace(FUSED, stacked=True)
STACKED_IN_OUT = replace(STACKED, in_out=True)

MLP, FEED_FORWARD = "model.layers.#.mlp", "model.layers.#.feed_forward"
MOE, H_MLP = "model.layers.#.block_sparse_moe", "transformer.h.#.mlp"
ROUTERS = "gate router shared_expert_gate e_score_correction_bias expert_bias moe_statics post_mlp_layernorm"

GELU, RELU2 = Key("hidden_act", "gelu"), Key("hidden_act", "relu2")
GPT_GELU, BART_GELU = Key("activation_function", "gelu_new"), Key("activation_function", "gelu")
GEMMA_GELU = Key("hidden_activation", "gelu_pytorch_tanh")
MLP_BIAS, USE_BIAS = Key("mlp_bias", False), Key("use_bias", False)
SHARED_EXPERTS = Key("n_shared_experts num_shared_experts moe_num_shared_experts shared_expert_intermediate_size", 1)
LIMIT_10 = Clamp(Key("swiglu_limit", 10.0))
OSS_SWIGLU: dict[str, Any] = {
    "activation": "swish",
    "beta": Key("swiglu_alpha", 1.702),
    "clamp": Clamp(Key("swiglu_limit", 7.0), up_offset=1.0),
}


def ffn(prefixes: str = MLP, *layouts: Layout, **fields: Any) -> Family:
    return (Block(prefixes, layouts or (GATED,), **fields),)


def experts(parents: str = MLP, *layouts: Layout, **fields: Any) -> Family:
    """Whatever layouts a family has besides, transformers stacks its experts, and quantisers take them apart."""
    prefixes = " ".join(f"{parent}.experts" for parent in parents.split())
    layouts = tuple(dict.fromkeys((*layouts, GATED, STACKED)))
    return (Block(prefixes, layouts, routed=True, neighbours="e_score_correction_bias", **fields),)


def shared(prefixes: str = f"{MLP}.shared_experts", *layouts: Layout, **fields: Any) -> Family:
    return ffn(prefixes, *layouts, **{"present": SHARED_EXPERTS} | fields)


def either(dense: Family, sparse: Family) -> Family:
    """Each layer is a dense FFN, or has the blocks of a mixture in its place."""
    return (*changed(dense, layer_kind="dense", neighbours=ROUTERS), *changed(sparse, layer_kind="sparse"))


def changed(family: Family, **fields: Any) -> Family:
    return tuple(replace(block, **fields) for block in family)


def bert(base: str, norms: str = "output.LayerNorm", activation: Key[str] = GELU) -> Family:
    neighbours = f"attention crossattention {norms}"
    return ffn(f"{base}.encoder.layer.#", INTERMEDIATE, activation=activation, bias=True, neighbours=neighbours)


def bart_layer(prefixes: str = "model.decoder.layers.#", **fields: Any) -> Family:
    """A layer as BART has them, with the FFN's projections beside its other parts."""
    neighbours = "self_attn self_attn_layer_norm encoder_attn encoder_attn_layer_norm final_layer_norm"
    neighbours += " self_attn_prompt cross_attn_prompt"
    return ffn(prefixes, FC, **{"activation": BART_GELU, "bias": True, "neighbours": neighbours} | fields)


LLAMA, MISTRAL = ffn(bias=MLP_BIAS), ffn()
GPT2 = ffn(H_MLP, replace(C_FC, in_out=True), activation=GPT_GELU, bias=True)
