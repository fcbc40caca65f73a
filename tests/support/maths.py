"""Expected values: activations from mpmath, and FFNs from torch's own functions in float64."""

import mpmath
import torch
import torch.nn.functional as F

ROW_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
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


def random_tensors(d_model, d_ff, d_out=None, *, gated=True, biases=False, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"gate": (d_model, d_ff), "up": (d_model, d_ff), "down": (d_ff, d_out or d_model)}
    tensors = {}
    for role, (d_in, width) in shapes.items():
        if role == "gate" and not gated:
            continue
        tensors[f"w_{role}"] = (torch.randn(d_in, width, generator=generator) / d_in**0.5).to(dtype)
        if biases:
            tensors[f"b_{role}"] = torch.randn(width, generator=generator).to(dtype)
    return tensors


def random_rows(*shape, dtype=torch.float32, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def expected_ffn(tensors, activation, x, alpha=None, beta=None):
    """y and hidden in float64, for tensors named w_gate, b_gate and so on."""
    t = {name: tensor.double().cpu() for name, tensor in tensors.items()}
    f = FLOAT64[GATED_NAMES.get(activation, activation)]
    p = next((each for each in (alpha, beta) if each is not None), {"leaky_relu": 0.01, "swish": 1.0}.get(activation))
    x = x.double().cpu()
    up = x @ t["w_up"] + t.get("b_up", 0)
    hidden = f(x @ t["w_gate"] + t.get("b_gate", 0), p) * up if "w_gate" in t else f(up, p)
    return hidden @ t["w_down"] + t.get("b_down", 0), hidden


def assert_rows_close(got, expected, bound=None):
    """Every row is within the promised error for `got`'s dtype. GPUs are promised 1e-4 in float32."""
    if bound is None:
        bound = 1e-4 if got.dtype == torch.float32 and torch.cuda.is_available() else ROW_ERROR[got.dtype]
    assert got.shape == expected.shape
    error, size = (got.double().cpu() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= bound * size).all(), f"the worst row is off by {(error / size).max():.2e}, past {bound}"
