import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from gatedffn_kernels import FusedExperts, FusedFFN, InputError, activate, gradients
from gatedffn_kernels.softmax import softmax, softmax_dx
from support.maths import assert_rows_close, expected_experts, expected_ffn, expected_gated, random_rows, random_tensors

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")

DENSE, STACKED = random_tensors(6, 10, 6, biases=True), random_tensors(6, 10, 6, experts=3)
CLAMPS = {"limit": 0.5, "up_offset": 1.0}


def routes(x):
    weights, ids = x[..., :3].topk(2)
    return ids, weights


def slope(function, x, grad):
    return torch.func.vjp(function, x)[1](grad)[0]


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ffn, self.experts = FusedFFN(**DENSE, activation="silu"), FusedExperts(**STACKED, activation="silu")

    def forward(self, x):
        found = gradients("swish", x, x + 1, beta=2.0)
        return (
            self.ffn(x),
            self.ffn.with_hidden(x)[1],
            self.experts(x, *routes(x)),
            activate("swish", x, x + 1, beta=2.0, **CLAMPS),
            found["dgate"],
            found["dbeta"].expand(1),
            softmax(x, 0),
            softmax_dx(x, x + 1),
        )


def assert_everything_is_right(outputs, x):
    x, beta = x.double(), torch.tensor(2.0, dtype=torch.float64)
    expected = (
        *expected_ffn(DENSE, "silu", x),
        expected_experts(STACKED, "silu", x, *routes(x)),
        expected_gated("swish", x, x + 1, beta, **CLAMPS),
        slope(lambda gate: expected_gated("swish", gate, x + 1, beta), x, torch.ones_like(x)),
        slope(lambda p: expected_gated("swish", x, x + 1, p), beta, torch.ones_like(x)).expand(1),
        x.softmax(0),
        slope(lambda each: each.softmax(-1), x, x + 1),
    )
    for got, wanted in zip(outputs, expected, strict=True):
        assert_rows_close(got, wanted)


def exported(module, x, **options):
    return torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},), **options).module()


TRACERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda module, x: make_fx(module)(x),
    "make_fx before dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "export": exported,
    "strict export": lambda module, x: exported(module, x, strict=True),
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_computes_on_new_rows_and_keeps_its_weights_alive(tracer):
    graph = TRACERS[tracer](Everything(), random_rows(4, 6))
    gc.collect()
    for x in (random_rows(4, 6, seed=2), random_rows(7, 6, seed=3)):
        assert_everything_is_right(graph(x), x)


def test_the_fake_results_match_the_real_ones():
    ffn, x = FusedFFN(**DENSE, activation="silu"), random_rows(6, 4).T
    torch.library.opcheck(torch.ops.gatedffn.ffn, (x, ffn._handle, 6), test_utils=("test_schema", "test_faketensor"))
    for operator, arguments in (
        (torch.ops.gatedffn.gradients, (x, x, None, "prelu", x[0], None, 0.5, None, None, "auto")),
        (torch.ops.gatedffn.activate, (x, None, None, "gelu", None, None, None, None, None, "torch")),
        (torch.ops.gatedffn.softmax, (x, 0, "auto")),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_modules_of_one_shape_share_compiled_code_but_not_weights():
    call, x = torch.compile(lambda ffn, x: ffn(x), fullgraph=True, backend="aot_eager"), random_rows(2, 6)
    for seed in range(12):  # more than torch.compile would recompile for
        tensors = random_tensors(6, 10, seed=seed)
        assert_rows_close(call(FusedFFN(**tensors, activation="silu"), x), expected_ffn(tensors, "silu", x)[0])


def test_a_compiled_call_names_a_mistake_as_an_eager_one_does():
    with pytest.raises(InputError, match="d_model = 6"):
        torch.compile(FusedFFN(**DENSE, activation="silu"), fullgraph=True, backend="aot_eager")(torch.ones(2, 5))


def test_a_saved_handle_whose_weights_are_gone_finds_no_others():
    ffn = FusedFFN(**DENSE, activation="silu")
    kernel, saved = weakref.ref(ffn.kernel), ffn._handle.clone()
    ffn = FusedFFN(**DENSE, activation="relu")
    assert kernel() is None
    with pytest.raises(RuntimeError, match="not in this process"):
        torch.ops.gatedffn.ffn(random_rows(2, 6), saved, 6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda ffn: pickle.loads(pickle.dumps(ffn))])
def test_a_copy_can_be_traced_once_the_original_is_gone(duplicate):
    ffn, x = duplicate(FusedFFN(**DENSE, activation="silu", backend="torch")), random_rows(2, 6)
    gc.collect()
    assert_rows_close(make_fx(ffn)(x * 0)(x), expected_ffn(DENSE, "silu", x)[0])


CALLS = {
    "ffn": lambda module, x: module.ffn(x),
    "hidden": lambda module, x: module.ffn.with_hidden(x)[1],
    "experts": lambda module, x: module.experts(x, routes(x)[0], torch.ones(*x.shape[:-1], 2)),
    "expert_weights": lambda module, x: module.experts(torch.ones(x.shape), *routes(x)),
    "activate": lambda module, x: activate("swiglu", torch.ones(x.shape), x),
    "alpha": lambda module, x: activate("prelu", -torch.ones(x.shape), alpha=x.flatten()[:6]),
    "gradients": lambda module, x: gradients("gelu", x)["dx"],
    "softmax": lambda module, x: softmax(x),
}


@pytest.mark.parametrize("call", CALLS)
def test_forward_mode_differentiation_raises_rather_than_drop_a_tangent(call):
    module, x = Everything(), random_rows(2, 6)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        CALLS[call](module, forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda each: CALLS[call](module, each), (x,), (torch.ones_like(x),))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("call", ["ffn", "experts", "expert_weights"])
def test_a_backward_pass_raises_only_once_it_runs(call, compiled):
    module, x = Everything(), random_rows(2, 6).requires_grad_()
    function = torch.compile(CALLS[call], fullgraph=True, backend="aot_eager") if compiled else CALLS[call]
    y = x + function(module, x)
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("call", sorted(CALLS.keys() - {"gradients"}))
def test_vmap_gives_each_slice_its_own_result(call):
    module, x = Everything(), random_rows(2, 3, 6)
    expected = torch.stack([CALLS[call](module, each) for each in x.unbind(1)])
    assert torch.equal(torch.vmap(lambda each: CALLS[call](module, each), in_dims=1)(x), expected)


def test_autocast_does_not_lower_the_precision(backend, device):
    ffn = FusedFFN(**{name: each.to(device) for name, each in DENSE.items()}, activation="silu", backend=backend)
    x = random_rows(2, 6)
    with torch.autocast(device, torch.bfloat16):
        assert_rows_close(ffn(x.to(device)), expected_ffn(DENSE, "silu", x)[0])
