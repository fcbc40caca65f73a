"""Expected values: activations from mpmath, and FFNs from torch's own functions in float64."""

from math import inf

import mpmath
import torch
import torch.nn.functional as F

from gatedffn_kernels.tolerances import tolerance

GATED_NAMES = {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu"}

mp = mpmath.mp.clone()
mp.dps = 120  # enough for the textbook forms to cancel 50 digits and still be exact


def _leaky(x, alpha):
    return x if x > 0 else alpha * x


EXACT = {
    "relu": lambda x, p: _leaky(x, 0),
    "relu2": lambda x, p: _leaky(x, 0) ** 2,
    "leaky_relu": _leaky,
    "prelu": _leaky,
    "sigmoid": lambda x, p: 1 / (1 + mp.exp(-x)),
    "tanh": lambda x, p: mp.tanh(x),
    "gelu": lambda x, p: x * mp.ncdf(x),
    "gelu_tanh": lambda x, p: x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2,
    "silu": lambda x, p: x / (1 + mp.exp(-x)),
    "swish": lambda x, p: x / (1 + mp.exp(-p * x)),
    "mish": lambda x, p: x * mp.tanh(mp.log(1 + mp.exp(x))),
}

FLOAT64 = {
    "relu": lambda x, p: F.relu(x),
    "relu2": lambda x, p: F.relu(x).square(),
    "leaky_relu": lambda x, p: F.leaky_relu(x, p),
    "prelu": lambda x, p: torch.where(x > 0, x, p * x),
    "sigmoid": lambda x, p: x.sigmoid(),
    "tanh": lambda x, p: x.tanh(),
    "gelu": lambda x, p: F.gelu(x),
    "gelu_tanh": lambda x, p: F.gelu(x, approximate="tanh"),
    "silu": lambda x, p: F.silu(x),
    "swish": lambda x, p: x * (p * x).sigmoid(),
    "mish": lambda x, p: F.mish(x),
}

PARAMETERS = {"leaky_relu": {"alpha": 0.2}, "prelu": {"alpha": 0.25}, "swish": {"beta": 1.702}}

# f(−∞), f(+∞), f′(−∞), f′(+∞), with those parameters
LIMITS = dict.fromkeys(EXACT, (0, inf, 0, 1)) | {
    "relu2": (0, inf, 0, inf),
    "leaky_relu": (-inf, inf, 0.2, 1),
    "prelu": (-inf, inf, 0.25, 1),
    "sigmoid": (0, 1, 0, 0),
    "tanh": (-1, 1, 0, 0),
}

CLAMPS = [{"limit": 2.0}, {"limit": 2.0, "up_offset": 1.0}, {"limit": 0.75, "clamp": "activation"}, {"up_offset": -0.5}]


def slope(function, at):
    """A difference from the left, so that ReLU's slope at 0 is 0."""
    step = mp.mpf(10) ** -50
    return (function(at) - function(at - step)) / step


def exact(name, xs, p=0.0, derivative=False):
    """The activation or its derivative at each of a tensor's values, as float64."""

    def function(x):
        return EXACT[name](x, mp.mpf(p))

    points = (mp.mpf(x) for x in xs.double().flatten().tolist())
    values = [float(slope(function, x) if derivative else function(x)) for x in points]
    return torch.tensor(values, dtype=torch.float64).reshape(xs.shape)


def random_tensors(d_model, d_ff, d_out=None, *, gated=True, biases=False, dtype=torch.float32, seed=0, experts=None):
    generator, first = torch.Generator().manual_seed(seed), [experts] if experts else []
    shapes = {"gate": (d_model, d_ff), "up": (d_model, d_ff), "down": (d_ff, d_out or d_model)}
    tensors = {}
    for role, (d_in, width) in shapes.items():
        if role == "gate" and not gated:
            continue
        tensors[f"w_{role}"] = (torch.randn(*first, d_in, width, generator=generator) / d_in**0.5).to(dtype)
        if biases:
            tensors[f"b_{role}"] = torch.randn(*first, width, generator=generator).to(dtype)
    return tensors


def random_rows(*shape, dtype=torch.float32, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def random_routes(rows, experts, k, seed=2):
    """Distinct ids and positive weights, [rows, k] each."""
    weights, ids = torch.rand(rows, experts, generator=torch.Generator().manual_seed(seed)).topk(k)
    return ids, weights


def expected_gated(activation, gate, up, p=None, limit=None, clamp="gate", up_offset=0):
    f = FLOAT64[GATED_NAMES.get(activation, activation)]
    if limit is None:
        return f(gate, p) * (up + up_offset)
    activated = f(gate.clamp(max=limit), p) if clamp == "gate" else f(gate, p).clamp(max=limit)
    return activated * (up.clamp(-limit, limit) + up_offset)


def expected_ffn(tensors, activation, x, alpha=None, beta=None, **clamps):
    """y and hidden in float64, for tensors named w_gate, b_gate and so on."""
    t = {name: tensor.double().cpu() for name, tensor in tensors.items()}
    p = next((each for each in (alpha, beta) if each is not None), {"leaky_relu": 0.01, "swish": 1.0}.get(activation))
    x = x.double().cpu()
    up = x @ t["w_up"] + t.get("b_up", 0)
    if "w_gate" in t:
        hidden = expected_gated(activation, x @ t["w_gate"] + t.get("b_gate", 0), up, p, **clamps)
    else:
        hidden = FLOAT64[activation](up, p)
    return hidden @ t["w_down"] + t.get("b_down", 0), hidden


def expected_experts(tensors, activation, x, ids, weights, *, routing_on_input=False, **options):
    """y in float64, for stacked tensors. Every expert runs on every row, and the ids pick among the results."""
    x, ids, weights = x.double().cpu(), ids.cpu(), weights.double().cpu()
    y = x.new_zeros(*x.shape[:-1], tensors["w_down"].shape[-1])
    for expert in range(len(tensors["w_down"])):
        one = {name: tensor[expert] for name, tensor in tensors.items()}
        for j in range(ids.shape[-1]):
            picked, weight = ids[..., j, None] == expert, weights[..., j, None]
            before, after = (weight, 1) if routing_on_input else (1, weight)
            y += torch.where(picked, after * expected_ffn(one, activation, before * x, **options)[0], 0)
    return y


def assert_rows_close(got, expected, bound=None, *, device=None):
    """Every row is within the error promised for `got`'s dtype on the `device` that computed it, by default its own."""
    if bound is None:
        bound = tolerance(got.dtype, device or got.device)
    assert got.shape == expected.shape
    error, size = (got.double().cpu() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= bound * size).all(), f"the worst row is off by {(error / size).max():.2e}, past {bound}"
