"""The types that describe a family of models: its FFN blocks, their tensors and their maths."""

from dataclasses import dataclass
from typing import Any, Literal

from gatedffn.loader.config import Key
from gatedffn_kernels.spec import ClampMode

LAYERS = Key("num_hidden_layers n_layer n_layers num_layers", 0)  # 0: as many as the tensors show
WIDTH = Key("n_embed hidden_size n_embd d_model dim emb_dim", 0)  # 0: not checked
SILU = Key("hidden_act", "silu")


@dataclass(frozen=True)
class Layout:
    """One way to store a block's projections."""

    gate: str | None
    up: str  # if it is `gate` too, the gate is the first half of its outputs
    down: str
    in_out: bool = False  # weights are [in, out], not nn.Linear's [out, in]
    interleaved: bool = False  # the gate is the even outputs of `up`, not the first half
    stacked: bool = False  # each name is that of one tensor, with a leading axis of experts

    @property
    def projections(self) -> list[str]:
        return list(dict.fromkeys(name for name in (self.gate, self.up, self.down) if name))

    def weight(self, projection: str) -> str:
        return projection if self.stacked else f"{projection}.weight"

    def bias(self, projection: str) -> str:
        return f"{projection}_bias" if self.stacked else f"{projection}.bias"


@dataclass(frozen=True)
class Clamp:
    limit: Key[float]
    of: ClampMode = "gate"
    up_offset: float = 0.0
    optional: bool = False  # a layer whose limit is 0 or null has no clamp


@dataclass(frozen=True, eq=False)
class Block:
    """An FFN, or a mixture's routed experts, that a model has once in each layer.

    Any of the layouts may lie under any of the prefixes. The first of each is what published checkpoints use, and the
    others are transformers' names in memory, which it can save too, or those of quantised copies.
    """

    prefixes: str  # separated by spaces; `#` is the layer, and the first word is absent from a model without a head
    layouts: tuple[Layout, ...]
    activation: Key[str] | str = SILU
    bias: Key[bool] | bool = False
    beta: Key[float] | None = None
    clamp: Clamp | None = None
    routed: bool = False  # a mixture: unless its layout is stacked, expert 7 lies under `<prefix>.7`
    routing_on_input: bool = False  # a routing weight multiplies the expert's input, not its output
    neighbours: str = ""  # what else may lie under the prefix, outside the FFN; separated by spaces
    layers: Key[int] | frozenset[int] = LAYERS  # their count, or which they are
    layer_kind: Literal["dense", "sparse"] | None = None  # where a layer has the blocks of one kind or of the other
    present: Key[Any] | bool = True  # if this is 0 or false, the model lacks the block
    width: Key[int] = WIDTH

    @property
    def base(self) -> str:
        return self.prefixes.partition(".")[0]

    @property
    def paths(self) -> list[str]:
        """The prefixes without their first word."""
        return [prefix.partition(".")[2] for prefix in self.prefixes.split()]

    @property
    def keys(self) -> list[Key[Any]]:
        """The settings that its maths and shapes follow."""
        settings = self.activation, self.bias, self.beta, self.clamp and self.clamp.limit, self.present, self.width
        return [each for each in settings if isinstance(each, Key)]


Family = tuple[Block, ...]
