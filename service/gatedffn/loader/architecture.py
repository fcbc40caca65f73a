"""What a config says about a checkpoint's FFN blocks, or why it cannot be served."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gatedffn.errors import SetupError, quote, suggest
from gatedffn.loader.config import Config, Key
from gatedffn.loader.families import ALIASES, FAMILIES, MULTIMODAL, OPEN_WRAPPERS, REFUSED, WITHOUT_FFN
from gatedffn.loader.families.blocks import Block, Family
from gatedffn.loader.metadata import ALTERING_KEYS
from gatedffn_kernels import InputError
from gatedffn_kernels.activations import VARIANTS, normalise
from gatedffn_kernels.spec import NO_CLAMPS, Clamps

# transformers' names that are not ours, or mean something else to us: as an activation and its beta.
RENAMED = {"swish": ("silu", None), "quick_gelu": ("swish", 1.702)}
EXPERTS = Key("num_local_experts num_experts n_routed_experts moe_num_experts", 0)  # 0: as many as the tensors show
TOP_K = Key("num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts", 0)
LARGEST_COUNT = 9999  # of layers or experts
INDEX = r"(?:0|[1-9]\d{0,3})"
# What may stand for a prefix's first word: the names under which heads and multimodal models hold the language model.
BASES = (
    "model transformer language_model language_model.model model.language_model model.language_model.model "
    "text_model text_model.model model.text_model decoder.model"
)
BOTH_KINDS = {"dense", "sparse"}
MODULE_FILE_HINT = "an FFN that is only y = [f(x·w_gate) ⊙ (x·w_up)]·w_down can be served from a module file"


@dataclass(frozen=True)
class Place:
    """One layer's instance of a block, as a checkpoint spells it."""

    block: Block
    layer: int
    base: str  # such as "model." or ""
    path: str  # such as "layers.#.mlp"

    @property
    def prefix(self) -> str:
        """What its tensors' names start with."""
        return self.base + self.path.replace("#", str(self.layer))

    @property
    def name(self) -> str:
        """Its module's name."""
        return f"{self.prefix.removesuffix('.experts')}.experts" if self.block.routed else self.prefix


class Architecture:
    def __init__(self, config: Config) -> None:
        self.config, self.model_type = _language_model(config)
        family = _family(self.config, self.model_type)
        _check_unaltered(config, family)
        _check_unaltered(self.config, family)
        self.blocks = [block for block in family if self.config.resolve(block.present)]
        if not self.blocks:
            raise SetupError(f"{config.label}: this {self.model_type} model has no FFN, so there is nothing to serve")
        self._layers = {block: self._declared_layers(block) for block in self.blocks}
        for block in self.blocks:  # report an error in the config before any in the tensors
            self.activation(block)
            self.config.resolve(block.bias)
        # Innermost first, so that a shared expert's tensors do not go to the dense FFN of its layer.
        self._patterns = [(_pattern(block, path), path, block) for block in family for path in block.paths]
        self._patterns.sort(key=lambda each: -each[1].count("."))

    @property
    def example(self) -> str:
        """A tensor's name, for messages."""
        block = self.blocks[0]
        layout = block.layouts[0]
        expert = ".0" if block.routed and not layout.stacked else ""
        return f"{block.base}.{block.paths[0].replace('#', '0')}{expert}.{layout.weight(layout.up)}"

    def locate(self, tensor: str) -> Place | None:
        """The block that a tensor is part of. Like transformers, this skips what the config does not have."""
        for pattern, path, block in self._patterns:
            if match := pattern.match(tensor):
                layers, layer = self._layers.get(block, ()), int(match["layer"])
                rest = f"{tensor[match.end() :]}."
                beside = any(rest.startswith(f"{neighbour}.") for neighbour in block.neighbours.split())
                skipped = beside or (layers is not None and layer not in layers)
                return None if skipped else Place(block, layer, match["base"], path)
        return None

    def missing(self, found: Collection[Place]) -> Iterator[Place]:
        """The blocks that the config has besides those found.

        Where the checkpoint does not show a block's spelling, or whether a layer is dense or sparse, this gives every
        possibility, so that no `--only` glob can overlook a missing module.
        """
        for base in {place.base for place in found}:
            held = {(place.block, place.layer) for place in found if place.base == base}
            for block, layers in self._layers.items():
                paths = {place.path for place in found if place.block is block} or block.paths
                if layers is None:
                    shown = (layer for other, layer in held if other.layers == block.layers)
                    layers = range(1 + max(shown, default=0))
                other_kind = {layer for other, layer in held if {other.layer_kind, block.layer_kind} == BOTH_KINDS}
                for layer in layers:
                    if (block, layer) not in held and layer not in other_kind:
                        yield from (Place(block, layer, base, path) for path in paths)

    def activation(self, block: Block) -> tuple[str, float | None]:
        """Our name for it, and its beta."""
        given = self.config.resolve(block.activation)
        name = normalise(given)
        if block.beta:
            return name, self.config.resolve(block.beta)
        if name in RENAMED:
            return RENAMED[name]
        # A gated name would not say which half is the gate, and PReLU's alpha would be a tensor that no layout has.
        known = [key for key, (activation, gated) in VARIANTS.items() if not gated and activation.name != "prelu"]
        if name not in known:
            hint = suggest(name, known) or f"; it computes {', '.join(known)}"
            raise SetupError(
                f"{self.config.label}: gatedffn cannot serve the activation {quote(given)} from a checkpoint{hint}"
            )
        return name, None

    def clamps(self, place: Place) -> Clamps:
        clamp = place.block.clamp
        if clamp is None:
            return NO_CLAMPS
        limit = self.config.resolve(clamp.limit, place.layer)
        try:
            return NO_CLAMPS if clamp.optional and not limit else Clamps(limit, clamp.of, clamp.up_offset)
        except InputError as error:
            raise SetupError(f"{self.config.label}, {clamp.limit.names[0]}: {error}") from None

    def experts(self, place: Place) -> int:
        """How many the layer has, or 0 if the config does not say."""
        return self._count(EXPERTS, place.layer)

    def top_k(self, place: Place) -> int | None:
        return self._count(TOP_K, place.layer) or None

    def _declared_layers(self, block: Block) -> Collection[int] | None:
        if isinstance(block.layers, Key):
            return range(self._count(block.layers)) or None
        return block.layers

    def _count(self, key: Key[int], layer: int | None = None) -> int:
        count = self.config.resolve(key, layer)
        if not 0 <= count <= LARGEST_COUNT:
            name = next(name for name in key.names if name in self.config.values)
            raise SetupError(f"{self.config.label} gives {name} as {count}, but it must be from 0 to {LARGEST_COUNT}")
        return count


def _language_model(config: Config) -> tuple[Config, str]:
    """Its settings and its type. Older configs of a multimodal model have those settings at their top level."""
    model_type = config.get("model_type", "")
    if model_type in MULTIMODAL:
        _check_own_code(config, model_type)
        sections = (config.section(name) for name in ("text_config", "decoder"))
        section = next((each for each in sections if each.values), None)
        if section is None:
            return config, MULTIMODAL[model_type]
        usual = MULTIMODAL[model_type]
        config, model_type = section, section.get("model_type", usual) if model_type in OPEN_WRAPPERS else usual
    model_type = ALIASES.get(model_type, model_type)
    if model_type in FAMILIES:
        _check_own_code(config, model_type)
    return config, model_type


def _family(config: Config, model_type: str) -> Family:
    if not model_type:
        raise SetupError(
            f"{config.label} has no model_type, and tensor names do not determine the maths; {MODULE_FILE_HINT}"
        )
    if model_type in WITHOUT_FFN:
        return ()
    if model_type in REFUSED:
        raise SetupError(
            f"{config.label}: {model_type} {REFUSED[model_type]}, which gatedffn does not support; "
            "run this model in transformers"
        )
    if model_type not in FAMILIES:
        raise SetupError(
            f"{config.label}: model_type {quote(model_type)} is not among those in docs/models.md; {MODULE_FILE_HINT}"
        )
    row = FAMILIES[model_type]
    return row(config) if callable(row) else row


def _check_own_code(config: Config, model_type: str) -> None:
    """Many repositories keep a copy of their type's own code, such as Phi3ForCausalLM. Any other may do anything."""
    words = re.split(r"[-_]", re.sub("_text|_vl", "", model_type))
    for auto_class, target in config.section("auto_map").values.items():
        name = str(target).rpartition(".")[2]
        own = name.lower().startswith(words[0]) and all(word in name.lower() for word in words)
        if auto_class.startswith("AutoModel") and not own:
            raise SetupError(
                f"{config.label}: the model runs its own code, {quote(name)}, whose FFN may differ from "
                f"{model_type}'s; if it does not, remove auto_map from a copy of the config"
            )


def _check_unaltered(config: Config, family: Family) -> None:
    """No setting may change the FFNs in a way that the family's row does not follow."""
    followed = {name for block in family for key in block.keys for name in key.names}
    for name, value in config.values.items():
        if ALTERING_KEYS.search(name) and name not in followed and value is not None:
            raise SetupError(
                f"{config.label} sets {quote(name)}, a clamp or scale inside the FFN that transformers does not apply "
                "to this type of model; run it in the runtime that it was made for"
            )
    overrides = config.section("per_layer_config")
    for layer in overrides.values:
        for name in overrides.section(layer).values:
            if name in followed or name in EXPERTS.names or ALTERING_KEYS.search(name):
                raise SetupError(
                    f"{config.label} sets {quote(name)} for one layer, in per_layer_config; give one value"
                )


def _pattern(block: Block, path: str) -> re.Pattern[str]:
    """Matches a tensor's name as far as the dot after the block's prefix."""
    bases = "|".join(re.escape(f"{base}.") for base in (block.base, *BASES.split()))
    return re.compile(f"(?P<base>{bases}|)" + re.escape(f"{path}.").replace(r"\#", f"(?P<layer>{INDEX})"))
