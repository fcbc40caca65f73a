import hashlib

import pytest
import torch

from gatedffn.errors import SetupError
from gatedffn.loader import demo_modules, find_modules
from gatedffn_kernels import FusedFFN
from gatedffn_kernels.spec import QUANTIZED_FORMATS
from support.maths import EXACT, GATED_NAMES, random_rows


def test_there_is_one_demo_module_for_each_variant():
    specs = [(block.name, block.load().spec) for block in demo_modules()]
    assert [(name, each.variant) for name, each in specs] == [(f"demo.{v}", v) for v in sorted(EXACT | GATED_NAMES)]
    assert {(each.d_model, each.d_out, each.format) for _, each in specs} == {(4, 4, "float32")}


def test_the_demo_weights_never_change():
    """The docs quote outputs that depend on them."""
    digest = hashlib.sha256()
    for weights in (block.load() for block in demo_modules()):
        for projection in filter(None, (weights.gate, weights.up, weights.down)):
            digest.update(projection.weight.numpy().tobytes())
    assert digest.hexdigest()[:16] == "7fdd4d270306236f"


@pytest.mark.parametrize(
    ("source", "name", "spec"),
    [
        ("random:swiglu:6x10", "random.swiglu.6x10", ("swiglu", 6, 10, torch.float32)),
        ("random:GELU-new:7X1:bfloat16", "random.gelu_tanh.7x1.bfloat16", ("gelu_tanh", 7, 1, torch.bfloat16)),
        ("a=random:prelu:3×5:float16", "a.random.prelu.3x5.float16", ("prelu", 3, 5, torch.float16)),
    ],
)
def test_a_random_module_has_the_variant_sizes_and_dtype_asked_for(source, name, spec):
    (block,) = find_modules([source])
    got = block.load().spec
    assert (block.name, got) == (name, block.shapes.spec)
    assert (got.variant, got.d_model, got.d_ff, getattr(torch, got.format)) == spec


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_random_module_is_seeded_and_keeps_its_outputs_near_the_size_of_its_input(dtype):
    first, second = (find_modules([f"{alias}random:swiglu:256x512:{dtype}"])[0].load() for alias in ("", "a="))
    assert first.up.weight.equal(second.up.weight)
    assert not first.up.weight.equal(first.gate.weight)
    assert 0.3 < FusedFFN(first)(random_rows(8, 256)).std() < 1


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_a_random_module_in_a_quantised_format_has_weights_of_the_usual_size(format):
    (module,) = find_modules([f"random:swiglu:300x257:{format}"])
    weights = module.load()
    assert (module.name, weights.spec.format) == (f"random.swiglu.300x257.{format}", format)
    assert (weights.spec, weights.nbytes) == (module.shapes.spec, module.shapes.nbytes)
    for projection in weights.projections:
        w = projection.dequantize() * projection.d_in**0.5
        assert abs(w.mean()) < 0.03
        assert 0.7 < w.std() < 1.4


@pytest.mark.parametrize("format", ["bfloat16", "fp8", "nvfp4"])
def test_an_expert_of_a_random_mixture_is_the_same_whichever_others_are_held(format):
    source = f"random:swiglu:32x48x12:{format}"
    (whole,), (part,) = find_modules([source]), find_modules([source], only=["*.experts.[37]", "*.experts.11"])
    assert whole.name == part.name == f"random.swiglu.32x48x12.{format}.experts"
    assert (part.shapes.spec.experts, part.shapes.spec.expert_ids) == (12, (3, 7, 11))
    all_experts, some = whole.load(), part.load()
    assert (some.spec, some.nbytes) == (part.shapes.spec, part.shapes.nbytes)
    assert some.down.dequantize().equal(all_experts.down.dequantize()[[3, 7, 11]])
    assert not some.down.dequantize()[0].equal(some.down.dequantize()[1])


def test_a_vast_random_module_is_described_without_being_made():
    assert find_modules(["random:swiglu:10000000x10000000"])[0].shapes.nbytes == 3 * 4 * 10**14


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("random:swiglu", "must be random:VARIANT:D_MODELxD_FF"),
        ("random:swiglu:4x8x0", "must be random:"),
        ("random:swiglu:0x8", "must be random:"),
        ("random:swiglu:4x8:int3", "FORMAT is one of float32, bfloat16, float16"),
        ("random:swigul:4x8", "try swiglu"),
        ("random:softmax:4x8", "not an FFN activation"),
    ],
)
def test_a_malformed_random_source_is_refused(source, message):
    with pytest.raises(SetupError, match=message):
        find_modules([source])
