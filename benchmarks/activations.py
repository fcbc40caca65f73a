"""Each activation, its derivative and its gated form on the CPU kernel, beside torch's own operators.

python -m benchmarks.activations [--names silu softmax] [--sizes 10000] [--dtypes float32]
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import check_output, race, table
from gatedffn_kernels import ACTIVATIONS, cpu, reference
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.softmax import softmax, softmax_dx

NAMES = (*(each.name for each in ACTIVATIONS), "softmax")
SIZES = (10**4, 10**5, 10**6, 10**7)
DTYPES = ("float32", "bfloat16")
COLUMNS = 1000
CHECKED_ROWS = 10
P = 0.25  # every α and β

aten = torch.ops.aten

# f(x, p) and grad·f′(x, p), each in as few of torch's operators as it has for them
TORCH: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (lambda x, p: torch.relu(x), lambda x, p, grad: aten.threshold_backward.default(grad, x, 0)),
    "relu2": (lambda x, p: torch.relu(x).square_(), lambda x, p, grad: torch.relu(x).mul_(grad).mul_(2)),
    "leaky_relu": (
        lambda x, p: F.leaky_relu(x, P),
        lambda x, p, grad: aten.leaky_relu_backward.default(grad, x, P, False),
    ),
    "prelu": (torch.prelu, lambda x, p, grad: aten._prelu_kernel_backward.default(grad, x, p)[0]),
    "sigmoid": (lambda x, p: x.sigmoid(), lambda x, p, grad: aten.sigmoid_backward.default(grad, x.sigmoid())),
    "tanh": (lambda x, p: x.tanh(), lambda x, p, grad: aten.tanh_backward.default(grad, x.tanh())),
    "gelu": (lambda x, p: F.gelu(x), lambda x, p, grad: aten.gelu_backward.default(grad, x)),
    "gelu_tanh": (
        lambda x, p: F.gelu(x, approximate="tanh"),
        lambda x, p, grad: aten.gelu_backward.default(grad, x, approximate="tanh"),
    ),
    "silu": (lambda x, p: F.silu(x), lambda x, p, grad: aten.silu_backward.default(grad, x)),
    "swish": (lambda x, p: (x * P).sigmoid_().mul_(x), lambda x, p, grad: aten.silu_backward.default(grad, x * P)),
    "mish": (lambda x, p: F.mish(x), lambda x, p, grad: aten.mish_backward.default(grad, x)),
}

Case = tuple[str, Callable[[], Tensor], Callable[[], Tensor], Tensor]  # form, ours, torch's, the first rows in float64


def run(names: Sequence[str] = NAMES, sizes: Sequence[int] = SIZES, dtypes: Sequence[str] = DTYPES) -> str:
    sections = [f"torch's time ÷ ours, by the number of elements, on {torch.get_num_threads()} threads."]
    generator = torch.Generator().manual_seed(0)
    for dtype in dtypes:
        ratios: dict[tuple[str, str], list[str]] = {}
        for size in sizes:
            x, other = torch.randn(2, size // COLUMNS, COLUMNS, generator=generator).to(getattr(torch, dtype))
            for name in names:
                for form, ours, theirs, expected in _cases(name, x, other):
                    for who, call in (("ours", ours), ("torch", theirs)):
                        check_output(f"{name}, {form}: {who}", call()[:CHECKED_ROWS], expected, x.dtype)
                    times = race({"ours": ours, "torch": theirs}, seconds=0.045)
                    ratios.setdefault((name, form), []).append(f"{times['torch'] / times['ours']:.1f}×")
        header = ["activation", "form", *(f"{size:,}" for size in sizes)]
        sections.append(f"### {dtype}\n\n{table(header, ([*key, *cells] for key, cells in ratios.items()))}")
    return "\n\n".join(sections)


def _cases(name: str, x: Tensor, other: Tensor) -> Iterator[Case]:
    """`other` is the upstream gradient, or `up`."""
    p = torch.full((COLUMNS if name == "prelu" else 1,), P, dtype=torch.float64)
    exact_x, exact_other = x[:CHECKED_ROWS].double().requires_grad_(), other[:CHECKED_ROWS].double()
    y = exact_x.softmax(-1) if name == "softmax" else reference.ACTIVATIONS[name](exact_x, p)
    (dx,), y = torch.autograd.grad(y, exact_x, exact_other), y.detach()
    if name == "softmax":
        backward = aten._softmax_backward_data.default
        yield "value", partial(softmax, x), partial(torch.softmax, x, -1), y
        yield "derivative", partial(softmax_dx, x, other), lambda: backward(other, x.softmax(-1), -1, x.dtype), dx
        return
    activation, (value, derivative), torch_p = find_variant(name)[0], TORCH[name], p.to(x.dtype)
    ours, ours_dx = (partial(cpu.elementwise, each, x, p) for each in (activation.value, activation.derivative))
    yield "value", partial(ours, ()), partial(value, x, torch_p), y
    yield "derivative", partial(ours_dx, (other,)), partial(derivative, x, torch_p, other), dx
    yield "gated", partial(ours, (other,)), lambda: value(x, torch_p).mul_(other), y * exact_other


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help=f"multiples of {COLUMNS}")
    parser.add_argument("--dtypes", nargs="+", choices=(*DTYPES, "float16"), default=DTYPES)
    print(run(**vars(parser.parse_args())))
