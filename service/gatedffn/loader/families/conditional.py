"""The families whose blocks depend on the config in ways that a `Key` cannot say."""

import re
from dataclasses import replace

from gatedffn.errors import SetupError
from gatedffn.loader.config import Config, Key
from gatedffn.loader.families.blocks import WIDTH, Block, Family, Layout
from gatedffn.loader.families.parts import (
    BART_GELU,
    FC,
    GATED,
    GELU,
    GPT2,
    H_MLP,
    H_TO_4H,
    LIN,
    LLAMA,
    MLP_BIAS,
    UNGATED,
    USE_BIAS,
    bart_layer,
    changed,
    ffn,
)


def _seq2seq(encoder: Family, decoder: Family, config: Config) -> Family:
    """Some classes, such as T5EncoderModel and WhisperForCausalLM, have one half alone."""
    classes = str(config.get("architectures", []))
    if re.search("Encoder|For(Audio|Token)Classification", classes):
        return encoder
    return decoder if "ForCausalLM" in classes else encoder + decoder


def bart(config: Config, activation: Key[str] = BART_GELU) -> Family:
    encoder = bart_layer("model.encoder.layers.#", activation=activation, layers=Key("encoder_layers", 0))
    return _seq2seq(encoder, bart_layer(activation=activation, layers=Key("decoder_layers", 0)), config)


def bloom(config: Config) -> Family:
    if config.get("slow_but_exact", False) and config.get("pretraining_tp", 1) > 1:
        raise SetupError(
            f"{config.label} sets slow_but_exact and pretraining_tp, with which transformers leaves out the bias of "
            "dense_4h_to_h; set slow_but_exact to false in a copy of the config, and both compute the trained FFN"
        )
    return ffn(H_MLP, H_TO_4H, activation="gelu_tanh", bias=True)


def dinov2(config: Config) -> Family:
    """Its SwiGLU is always SiLU, whatever `hidden_act` says."""
    prefix, fused = "dinov2.encoder.layer.#.mlp", Layout("weights_in", "weights_in", "weights_out")
    if config.get("use_swiglu_ffn", False):
        return ffn(prefix, fused, GATED, activation="silu", bias=True)
    return ffn(prefix, FC, activation=GELU, bias=True)


def doge(config: Config) -> Family:
    if config.get("is_moe", False):
        raise SetupError(f"{config.label} sets is_moe, which adds experts of one neuron each inside doge's FFN")
    return LLAMA


def gemma(config: Config) -> Family:
    """The first Gemmas were trained with the tanh GELU, and released with configs that say "gelu"."""
    said_gelu = config.get("hidden_act", "") == "gelu"
    return ffn(activation="gelu_tanh" if said_gelu else Key("hidden_act", "gelu_pytorch_tanh"))


def nemotron_h(config: Config) -> Family:
    """A layer is attention, Mamba, a dense FFN or a mixture, whose experts may work at a width of their own."""
    kinds = config.resolve(Key[list[str]]("layers_block_type layer_types", []))
    pattern = config.get("hybrid_override_pattern", "ME*-") if not kinds else ""
    dense, sparse = (
        frozenset(layer for layer, kind in enumerate(kinds or pattern) if kind in names)
        for names in (("mlp", "-"), ("moe", "E"))
    )
    mixer, relu2 = "backbone.layers.#.mixer", Key("mlp_hidden_act", "relu2")
    width = Key("moe_latent_size", 0) if config.get("moe_latent_size", 0) else WIDTH
    experts = Block(f"{mixer}.experts", (UNGATED, replace(UNGATED, stacked=True)), relu2, routed=True, width=width)
    shared = ffn(f"{mixer}.shared_experts", UNGATED, activation=relu2, bias=MLP_BIAS)
    return (*changed(shared, prefixes=mixer, layers=dense), *changed((experts, *shared), layers=sparse))


def openai_gpt(config: Config) -> Family:
    """Its "gelu" is the tanh GELU."""
    name = config.get("afn", "gelu")
    return changed(GPT2, activation="gelu_tanh" if name == "gelu" else name)


def prophetnet(config: Config) -> Family:
    layout = Layout(None, "intermediate", "output")
    encoder, decoder = (
        ffn(f"prophetnet.{half}.layers.#.feed_forward", layout, layers=Key(f"num_{half}_layers", 0))
        for half in ("encoder", "decoder")
    )
    return changed(_seq2seq(encoder, decoder, config), activation=BART_GELU, bias=True)


def t5(default: str, config: Config) -> Family:
    """transformers derives two settings from `feed_forward_proj`, unless the config holds them."""
    projection = config.get("feed_forward_proj", default)
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    gated = config.get("is_gated_act", projection.startswith("gated-"))
    layout = Layout("wi_0", "wi_1", "wo") if gated else Layout(None, "wi", "wo")
    encoder = ffn("transformer.encoder.block.#.layer.1.DenseReluDense", layout, layers=Key("num_layers", 0))
    decoder_layers = Key("num_decoder_layers num_layers", 0)
    decoder = ffn("transformer.decoder.block.#.layer.2.DenseReluDense", layout, layers=decoder_layers)
    return changed(_seq2seq(encoder, decoder, config), activation=Key("dense_act_fn", activation))


def xlm(config: Config) -> Family:
    return ffn(
        "transformer.ffns.#", LIN, activation="gelu" if config.get("gelu_activation", True) else "relu", bias=True
    )


def xlstm(config: Config) -> Family:
    fused = config.get("weight_mode", "single") == "fused"
    layout = Layout(*(("proj_up_gate_z",) * 2 if fused else ("proj_up_gate", "proj_up")), "proj_down")
    return ffn("backbone.blocks.#.ffn", layout, activation="silu", bias=USE_BIAS, layers=Key("num_blocks", 0))
