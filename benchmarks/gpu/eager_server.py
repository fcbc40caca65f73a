"""`gatedffn` with a model's own eager torch as its torch back end.

`--backend torch` widens the weights to float32 for accuracy, so alone it would be too easy to beat.
"""

from torch import Tensor

from gatedffn import cli
from gatedffn.commands.measure import TorchFFN
from gatedffn_kernels import Weights, eager


class ModelFFN:
    def __init__(self, weights: Weights) -> None:
        self.nbytes, self.dtype = weights.nbytes, weights.up.weight.dtype
        self.ffn = TorchFFN(weights, self.dtype)

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        return (self.ffn(x.to(self.dtype)).to(x.dtype),)


if __name__ == "__main__":
    eager.FFN = ModelFFN
    cli.main()
