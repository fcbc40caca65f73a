from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch

from gatedffn_kernels import FusedExperts, FusedFFN, InputError, Weights, formats, quantization
from gatedffn_kernels.arrays import to_array
from gatedffn_kernels.formats import Groups, Projection
from gatedffn_kernels.spec import QUANTIZE, QUANTIZED_FORMATS, ROLES
from support.maths import assert_rows_close, expected_experts, expected_ffn, random_routes, random_rows, random_tensors

# encoding; the groups' size, width and dtype; whether there are zero points, a scale for each output and an order
LAYOUTS = {
    "block fp8": ("fp8", (128, 128, torch.float32), False, False, False),
    "fp8 with ue8m0 scales": ("fp8", (32, 1, torch.float8_e8m0fnu), False, False, False),
    "fp8 by channel": ("fp8", None, False, True, False),
    "int8 with zero points": ("int8", (64, 1, torch.bfloat16), True, False, False),
    "int4 by channel": ("int4", None, False, True, False),
    "gptq": ("int4", (32, 1, torch.float16), True, False, True),
    "mxfp4": ("fp4", (32, 1, torch.float8_e8m0fnu), False, False, False),
    "nvfp4": ("fp4", (16, 1, torch.float8_e4m3fn), False, True, False),
}


def drawn(layout, d_in, d_out, seed=0):
    """A projection of random codes, and its weights as NumPy and ml_dtypes work them out from the definition."""
    encoding, grouping, has_zeros, has_scale, has_order = LAYOUTS[layout]
    random, (k, n) = np.random.default_rng(seed), np.indices((d_in, d_out))
    is_4_bit = encoding.endswith("4")
    stored = random.integers(0, 256, ((d_in + 1) // 2 if is_4_bit else d_in, d_out), np.uint8)
    if encoding == "fp8":
        stored[stored & 127 == 127] = 0  # NaN
    codes = (stored[k // 2, n] >> 4 * (k % 2) & 15).astype(np.uint8) if is_4_bit else stored
    meaning = {"fp8": ml_dtypes.float8_e4m3fn, "fp4": ml_dtypes.float4_e2m1fn}.get(encoding, np.int8)
    w = codes.view(meaning).astype(np.float64) - (8 if encoding == "int4" and not has_zeros else 0)

    unit, groups, scale, order = 1 / w.std() / d_in**0.5, None, None, None
    if grouping:
        size, width, dtype = grouping
        shape = (-(-d_in // size), -(-d_out // width))
        scales = torch.from_numpy(random.uniform(0.5, 2, shape) * (1 if has_scale else unit)).float().to(dtype)
        zeros = random.integers(0, 17, shape, np.int8) if has_zeros else None
        w = (w - (zeros[k // size, n] if has_zeros else 0)) * to_array(scales).astype(np.float64)[k // size, n // width]
        groups = Groups(size, scales, torch.from_numpy(zeros) if has_zeros else None, width)
    if has_scale:
        scale = torch.from_numpy(random.uniform(0.5, 2, d_out) * unit).float()
        w *= scale.numpy()
    if has_order:
        order = torch.from_numpy(random.permutation(d_in)).int()
        w = w[order.argsort()]
    weight = torch.from_numpy(stored).view(formats.STORAGE[encoding][0])
    return Projection(weight, None, scale, encoding, groups, order, is_4_bit and d_in % 2 == 1), torch.from_numpy(w)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_dequantises_exactly_whole_cut_and_stacked(layout):
    (first, w), (second, other) = (drawn(layout, 131, 260, seed) for seed in range(2))
    assert torch.equal(first.dequantize(), w)
    stacked = Projection.stack(iter([first, second]), 2)
    for outputs in (slice(None), slice(130, None), slice(1, None, 2)):
        assert torch.equal(stacked.outputs(outputs).dequantize(), torch.stack([w, other])[..., outputs])
    assert stacked.nbytes == 2 * first.nbytes == stacked.map(lambda each: each.to("meta")).nbytes


@pytest.mark.parametrize("layouts", [("gptq", "gptq", "block fp8"), ("nvfp4", "int8 with zero points", "mxfp4")])
def test_the_projections_of_a_module_may_differ_in_format(layouts, backend, device, monkeypatch):
    monkeypatch.setattr(formats, "SLICE_ELEMENTS", 2000)
    sizes = ((67, 131), (67, 131), (131, 35))
    pairs = [drawn(layout, *size, seed) for seed, (layout, size) in enumerate(zip(layouts, sizes, strict=True))]
    weights = Weights.of({role: each for role, (each, _) in zip(ROLES, pairs, strict=True)}, "swiglu")
    tensors, x = {f"w_{role}": w for role, (_, w) in zip(ROLES, pairs, strict=True)}, random_rows(3, 67)
    assert_rows_close(FusedFFN(weights.to(device), backend=backend)(x.to(device)), expected_ffn(tensors, "silu", x)[0])


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [("int8", 8, 0.01), ("fp8", 8, 0.03), ("int4", 4.5, 0.09), ("mxfp4", 4.25, 0.125), ("nvfp4", 4.5, 0.1)],
)
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_quantising_costs_what_a_grid_of_that_many_bits_should(format, bits, error, size, monkeypatch):
    monkeypatch.setattr(quantization, "SLICE_ELEMENTS", 30_000)
    tensors = {name: size * each for name, each in random_tensors(256, 384, dtype=torch.bfloat16, experts=2).items()}
    tensors["w_up"][0, :, :128] = 0
    weights = Weights.named(tensors, "swiglu", stacked=True).quantized(format)
    assert weights.spec.format == format
    assert 8 * weights.nbytes / (6 * 256 * 384) == pytest.approx(bits, abs=0.15)
    assert (weights.up.dequantize() - tensors["w_up"]).norm() < error * tensors["w_up"].double().norm()


@pytest.mark.parametrize("format", QUANTIZE)
def test_quantising_never_widens_a_whole_large_weight(format):
    weight = torch.ones(4096, 2049, dtype=torch.bfloat16).mT
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        rounded = quantization.quantize(Projection(weight), format)
    assert max(each.self_cpu_memory_usage for each in profile.events()) < weight.nbytes
    assert torch.equal(rounded.dequantize(torch.bfloat16), weight)


@pytest.mark.parametrize(("format", "experts"), list(product(QUANTIZED_FORMATS, [None, 3])))
def test_unloaded_weights_know_their_quantised_size(format, experts):
    weights = Weights.named(random_tensors(131, 37, biases=True, experts=experts), "swiglu", stacked=bool(experts))
    loaded, unloaded = weights.quantized(format), weights.to("meta").quantized(format)
    assert (unloaded.spec, unloaded.nbytes) == (loaded.spec, loaded.nbytes)


def test_int4_weights_that_need_no_rounding_give_the_exact_result(backend, device):
    tensors, generator = random_tensors(67, 131, 35, biases=True, experts=3), torch.Generator().manual_seed(0)
    for name in ("w_gate", "w_up", "w_down"):
        experts, d_in, d_out = tensors[name].shape
        steps = torch.randint(-7, 8, (experts, d_in, d_out), generator=generator)
        steps[:, ::32] = -8
        tensors[name] = steps * (-2.0) ** -(5 + (torch.arange(d_in)[:, None] // 32 + torch.arange(d_out)) % 3)
    on_device = {name: tensor.to(device) for name, tensor in tensors.items()}
    mixture = FusedExperts(**on_device, activation="silu", quantize="int4", backend=backend)
    x, routes = random_rows(5, 67), random_routes(5, 3, 2)
    y = mixture(*(each.to(device) for each in (x, *routes)))
    assert_rows_close(y, expected_experts(tensors, "silu", x, *routes))


def test_parts_that_do_not_fit_are_named():
    codes = torch.zeros(20, 8, dtype=torch.uint8)
    with pytest.raises(InputError, match=r"group scale has shape \[1, 8\], but the weight needs \[2, 8\]"):
        Projection(codes, encoding="int4", groups=Groups(32, torch.ones(1, 8)))
    with pytest.raises(InputError, match="weight is uint8, but must be int8"):
        Projection(codes, encoding="int8")
    with pytest.raises(InputError, match=r"one is mxfp4 \[32, 8\] in groups of 32 and another is nvfp4"):
        Projection.stack([drawn(layout, 32, 8)[0] for layout in ("mxfp4", "nvfp4")], 2)
