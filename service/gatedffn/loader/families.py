"""Where each type of model keeps its FFN blocks, and what they compute.

`model_type` decides. Tensor names cannot: several models use Llama's names for other maths, and GPT-2's names go with
either orientation of the weights. Each row restates transformers' modelling code, and the tests hold it to that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from gatedffn.loader.config import Config

T = TypeVar("T")


@dataclass(frozen=True)
class Key(Generic[T]):
    """A setting of the config, and the value that transformers gives it when it is absent."""

    name: str
    default: T


@dataclass(frozen=True)
class Layout:
    """The layers of a block, each with a `.weight` and perhaps a `.bias`."""

    gate: str | None
    up: str  # if it is `gate` too, the gate is the first half of its outputs
    down: str
    neighbours: tuple[str, ...] = ()  # what else may lie under the block's prefix, outside the FFN
    in_out: bool = False  # weights are [in, out], not nn.Linear's [out, in]
    stacked: bool = False  # the names are those of whole tensors, [experts, out, in]


@dataclass(frozen=True)
class Family:
    """In a block's prefix, `*` is any number, and `{key}` is a number below that setting of the config."""

    base: str  # comes before each prefix if the model was saved with a head
    blocks: dict[str, Layout]  # by prefix
    activation: Key[str] | str
    bias: Key[bool] | bool


GATED = Layout("gate_proj", "up_proj", "down_proj")
FC = Layout(None, "fc1", "fc2")
C_FC = Layout(None, "c_fc", "c_proj")
H_TO_4H = Layout(None, "dense_h_to_4h", "dense_4h_to_h")
STACKED = Layout("gate_up_proj", "gate_up_proj", "down_proj", stacked=True)
BERT_LAYER = Layout(None, "intermediate.dense", "output.dense", ("attention", "crossattention", "output.LayerNorm"))
VIT_LAYER = replace(BERT_LAYER, neighbours=("attention", "layernorm_before", "layernorm_after"))
BART_LAYER = replace(
    FC, neighbours=("self_attn", "self_attn_layer_norm", "encoder_attn", "encoder_attn_layer_norm", "final_layer_norm")
)

LAYER = "layers.{num_hidden_layers}"  # those past the count predict further tokens, and transformers drops them
MLP = f"{LAYER}.mlp"
EXPERTS = {
    MLP: replace(GATED, neighbours=("gate", "shared_expert_gate")),  # a dense layer, or else only its routers
    f"{MLP}.experts": STACKED,
    f"{MLP}.experts.*": GATED,
    f"{MLP}.shared_expert": GATED,
    f"{MLP}.shared_experts": GATED,
}
MIXTRAL_EXPERTS = {f"{LAYER}.block_sparse_moe.experts.*": Layout("w1", "w3", "w2"), f"{MLP}.experts": STACKED}

SILU, GELU = Key("hidden_act", "silu"), Key("hidden_act", "gelu")
GPT_GELU = Key("activation_function", "gelu_new")
MLP_BIAS = Key("mlp_bias", False)

LLAMA = Family("model", {MLP: GATED}, SILU, MLP_BIAS)
MISTRAL = replace(LLAMA, bias=False)
GEMMA2 = replace(MISTRAL, activation=Key("hidden_activation", "gelu_pytorch_tanh"))
PHI3 = Family("model", {MLP: Layout("gate_up_proj", "gate_up_proj", "down_proj")}, SILU, False)
NEMOTRON = Family("model", {MLP: replace(GATED, gate=None)}, Key("hidden_act", "relu2"), MLP_BIAS)
MIXTURE = Family("model", EXPERTS, SILU, False)
BERT = Family("bert", {"encoder.layer.*": BERT_LAYER}, GELU, True)
ROBERTA = replace(BERT, base="roberta")
BART = Family(
    "model", {"encoder.layers.*": BART_LAYER, "decoder.layers.*": BART_LAYER}, Key("activation_function", "gelu"), True
)


def _gemma(config: Config) -> Family:
    """The first Gemmas were trained with the tanh GELU, and released with configs that say "gelu"."""
    activation = config.get("hidden_act", "gelu")
    return replace(MISTRAL, activation="gelu_pytorch_tanh" if activation == "gelu" else activation)


def _t5(default: str, config: Config) -> Family:
    """transformers derives two settings from `feed_forward_proj`, but a config that holds them has the last word."""
    projection = config.get("feed_forward_proj", default)
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    gated = config.get("is_gated_act", projection.startswith("gated-"))
    layout = Layout("wi_0", "wi_1", "wo") if gated else Layout(None, "wi", "wo")
    blocks = {"encoder.block.*.layer.1.DenseReluDense": layout, "decoder.block.*.layer.2.DenseReluDense": layout}
    return Family("transformer", blocks, Key("dense_act_fn", activation), False)


def _dinov2(config: Config) -> Family:
    """Its SwiGLU is always SiLU, whatever `hidden_act` says."""
    if config.get("use_swiglu_ffn", False):
        return Family(
            "dinov2", {"encoder.layer.*.mlp": Layout("weights_in", "weights_in", "weights_out")}, "silu", True
        )
    return Family("dinov2", {"encoder.layer.*.mlp": FC}, GELU, True)


FAMILIES: dict[str, Family | Callable[[Config], Family]] = {
    "arcee": NEMOTRON,
    "bart": BART,
    "bert": BERT,
    "bloom": Family("transformer", {"h.*.mlp": H_TO_4H}, "gelu_tanh", True),
    "camembert": ROBERTA,
    "cohere": MISTRAL,
    "cohere2": MISTRAL,
    "deberta-v2": replace(BERT, base="deberta"),
    "deepseek_v3": MIXTURE,
    "dinov2": _dinov2,
    "distilbert": Family(
        "distilbert", {"transformer.layer.*.ffn": Layout(None, "lin1", "lin2")}, Key("activation", "gelu"), True
    ),
    "electra": replace(BERT, base="electra"),
    "falcon": Family("transformer", {"h.*.mlp": H_TO_4H}, Key("activation", "gelu"), Key("bias", False)),
    "gemma": _gemma,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2,
    "glm4": PHI3,
    "glm4_moe": MIXTURE,
    "gpt2": Family("transformer", {"h.*.mlp": replace(C_FC, in_out=True)}, GPT_GELU, True),
    "gpt_bigcode": Family("transformer", {"h.*.mlp": C_FC}, Key("activation_function", "gelu_pytorch_tanh"), True),
    "gpt_neo": Family("transformer", {"h.*.mlp": C_FC}, GPT_GELU, True),
    "gpt_neox": Family("gpt_neox", {MLP: H_TO_4H}, GELU, True),
    "gptj": Family("transformer", {"h.*.mlp": Layout(None, "fc_in", "fc_out")}, GPT_GELU, True),
    "granite": LLAMA,
    "llama": LLAMA,
    "ministral": MISTRAL,
    "mistral": MISTRAL,
    "mixtral": Family("model", MIXTRAL_EXPERTS, SILU, False),
    "modernbert": Family("model", {MLP: Layout("Wi", "Wi", "Wo")}, Key("hidden_activation", "gelu"), MLP_BIAS),
    "mpnet": replace(BERT, base="mpnet"),
    "mt5": partial(_t5, "gated-gelu"),
    "nemotron": NEMOTRON,
    "olmo": MISTRAL,
    "olmo2": MISTRAL,
    "olmoe": MIXTURE,
    "opt": Family(
        "model", {"decoder.layers.*": BART_LAYER}, Key("activation_function", "relu"), Key("enable_bias", True)
    ),
    "phi": Family("model", {MLP: FC}, Key("hidden_act", "gelu_new"), True),
    "phi3": PHI3,
    "qwen2": MISTRAL,
    "qwen2_moe": MIXTURE,
    "qwen3": MISTRAL,
    "qwen3_moe": MIXTURE,
    "roberta": ROBERTA,
    "smollm3": LLAMA,
    "stablelm": MISTRAL,
    "starcoder2": Family("model", {MLP: C_FC}, Key("hidden_act", "gelu_pytorch_tanh"), Key("use_bias", True)),
    "t5": partial(_t5, "relu"),
    "vit": Family("vit", {"encoder.layer.*": VIT_LAYER, "layers.*.mlp": FC}, GELU, True),
    "whisper": BART,
    "xlm-roberta": ROBERTA,
}

# Models that wrap a language model, described by their `text_config`, and its type where that does not say.
MULTIMODAL = {"gemma3": "gemma3_text", "llava": "llama", "mistral3": "mistral"}
LANGUAGE_MODEL_BASES = ("language_model.model", "model.language_model", "language_model")

# Models that look like one above, and what they do besides.
LOOKALIKES = {
    "bitnet": "has a norm inside each FFN",
    "falcon_h1": "scales the gate and the output of each FFN",
    "gemma3n": "zeroes most of each FFN's gate",
    "gemma3n_text": "zeroes most of each FFN's gate",
    "gpt_oss": "clamps and shifts its SwiGLU",
}
