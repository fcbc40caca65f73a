"""What a config says about a checkpoint's FFN blocks, or why it cannot be served."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gatedffn.errors import SetupError, quote, suggest
from gatedffn.loader.config import Config
from gatedffn.loader.families import FAMILIES, LANGUAGE_MODEL_BASES, LOOKALIKES, MULTIMODAL, Family, Key, Layout
from gatedffn_kernels.activations import VARIANTS, normalise

# transformers' names that are not ours, or mean something else to us: as an activation and its beta.
RENAMED = {"swish": ("silu", None), "quick_gelu": ("swish", 1.702)}
QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")
# Settings by which other runtimes change an FFN's maths while its model type and tensors stay the same.
ALTERING_KEYS = re.compile(r"swiglu_(limit|alpha|beta|clamp)|activation_sparsity|mlp_multiplier")
WIDTH_KEYS = ("hidden_size", "n_embed", "n_embd", "d_model", "dim")
WAY_OUT = "an FFN that is only y = [f(x·w_gate) ⊙ (x·w_up)]·w_down can be served from a module file"


@dataclass(frozen=True)
class Site:
    """A place in the model where blocks are."""

    pattern: re.Pattern[str]  # matches a tensor's name as far as the dot after the block's prefix
    layers: int  # how many the model has, or 0 for all that are found
    layout: Layout


@dataclass(frozen=True)
class Architecture:
    model_type: str
    sites: tuple[Site, ...]  # innermost first, so that an expert's tensors do not go to its layer
    activation: str
    beta: float | None
    bias: bool
    d_model: int  # 0 if the config does not say
    example: str  # of a tensor's name

    @classmethod
    def of(cls, config: Config) -> "Architecture":
        model_type = config.get("model_type", "")
        _check_unaltered(config, model_type)
        wrapped = model_type in MULTIMODAL
        if wrapped:
            config = config.section("text_config")
            model_type = config.get("model_type", MULTIMODAL[model_type])
            _check_unaltered(config, model_type)
        family = _family(config, model_type)
        bases = LANGUAGE_MODEL_BASES if wrapped else (family.base, "")
        innermost_first = sorted(family.blocks, key=len, reverse=True)
        sites = tuple(_site(config, bases, prefix, family.blocks[prefix]) for prefix in innermost_first)
        prefix, layout = next(iter(family.blocks.items()))
        return cls(
            model_type,
            sites,
            *_activation(config, family),
            config.get(family.bias.name, family.bias.default) if isinstance(family.bias, Key) else family.bias,
            next(filter(None, (config.get(name, 0) for name in WIDTH_KEYS)), 0),
            re.sub(r"\*|{\w+}", "0", f"{bases[0]}.{prefix}.{layout.up}.weight"),
        )

    def locate(self, tensor: str) -> tuple[str, Layout] | None:
        """The prefix and the layout of the block that a tensor is part of, if it is part of one."""
        for site in self.sites:
            if match := site.pattern.match(tensor):
                dropped = site.layers and int(match["layer"]) >= site.layers
                rest = tensor[match.end() :]
                if dropped or any(rest.startswith(f"{each}.") for each in site.layout.neighbours):
                    return None
                return match[0][:-1], site.layout
        return None


def check_no_clamp(settings: Mapping[str, object], label: str) -> None:
    for name, value in settings.items():
        if ALTERING_KEYS.search(name) and value is not None:
            raise SetupError(
                f"{label} sets {quote(name)}, a clamp or scale inside the FFN that gatedffn does not compute; "
                "run this model in the runtime that it was made for"
            )


def _family(config: Config, model_type: str) -> Family:
    if not model_type:
        raise SetupError(f"{config.label} has no model_type, and tensor names do not settle the maths; {WAY_OUT}")
    if model_type in LOOKALIKES:
        raise SetupError(
            f"{config.label}: {model_type} {LOOKALIKES[model_type]}, which gatedffn does not compute; "
            "run this model in transformers"
        )
    if model_type not in FAMILIES:
        raise SetupError(
            f"{config.label}: model_type {quote(model_type)} is not among those in docs/models.md; {WAY_OUT}"
        )
    row = FAMILIES[model_type]
    return row if isinstance(row, Family) else row(config)


def _check_unaltered(config: Config, model_type: str) -> None:
    for name, value in config.values.items():
        if name in QUANTISATION_KEYS and value:
            method = value.get("quant_method") if isinstance(value, dict) else None
            raise SetupError(
                f"{config.label}: the checkpoint is quantised ({quote(method) if isinstance(method, str) else name}); "
                "give the original weights, and add --quantize int8 to halve their memory"
            )
    if model_type not in LOOKALIKES:
        check_no_clamp(config.values, config.label)
    # Many repositories keep a copy of their type's own code, such as Phi3ForCausalLM. Any other may compute anything.
    own_name = re.sub(r"[-_]", "", model_type)
    for auto_class, target in config.section("auto_map").values.items():
        name = str(target).rpartition(".")[2]
        if auto_class.startswith("AutoModel") and model_type in FAMILIES and not name.lower().startswith(own_name):
            raise SetupError(
                f"{config.label}: the model runs its own code, {quote(name)}, whose FFN may differ from "
                f"{model_type}'s; if it does not, remove auto_map from a copy of the config"
            )


def _activation(config: Config, family: Family) -> tuple[str, float | None]:
    given = family.activation
    if isinstance(given, Key):
        given = config.get(given.name, given.default)
    name = normalise(given)
    if name in RENAMED:
        return RENAMED[name]
    # A gated name would not say which half is the gate, and PReLU's alpha would be a tensor that no layout has.
    known = [key for key, (activation, gated) in VARIANTS.items() if not gated and activation.name != "prelu"]
    if name not in known:
        hint = suggest(name, known) or f"; it computes {', '.join(known)}"
        raise SetupError(f"{config.label}: gatedffn cannot serve the activation {quote(given)} from a checkpoint{hint}")
    return name, None


def _site(config: Config, bases: tuple[str, ...], prefix: str, layout: Layout) -> Site:
    layers = 0
    pattern = "(?:" + "|".join(re.escape(base and f"{base}.") for base in bases) + ")"
    for part in prefix.split("."):
        if part.startswith("{"):
            layers = config.get(part[1:-1], 0)
            pattern += r"(?P<layer>\d{1,9})\."
        else:
            pattern += r"\d+\." if part == "*" else rf"{part}\."
    return Site(re.compile(pattern), layers, layout)
