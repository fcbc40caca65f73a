"""Quantised formats, against float64 on the weights that torch dequantises."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch

from gatedffn_kernels import InputError, Weights, cpu, reference
from gatedffn_kernels.cpu.codes import CODES
from gatedffn_kernels.formats import Groups, Projection
from support.maths import assert_rows_close, random_rows, random_tensors

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
DTYPES = [torch.float32, torch.bfloat16]
ROOT_MEAN_SQUARES = {"int8": 100, "fp8": 100, "int4": 6, "fp4": 3}  # of random codes, roughly
EXPANDED_ROWS = 1 + max(max(code.direct_rows) for code in CODES.values())
FORMATS = {
    "int8 by column": {"encoding": "int8"},
    "int8 with zero points": {"encoding": "int8", "size": 320, "dtype": torch.float32, "zeros": True},
    "fp8 in blocks": {"encoding": "fp8", "size": 128, "dtype": torch.float32, "width": 24},
    "int4": {"encoding": "int4", "size": 32, "dtype": torch.bfloat16},
    "int4 in one group": {"encoding": "int4", "size": 1100, "dtype": torch.bfloat16},
    "gptq": {"encoding": "int4", "size": 48, "dtype": torch.float16, "zeros": True, "shuffled": True},
    "mxfp4": {"encoding": "fp4", "size": 32, "dtype": E8M0},
    "nvfp4": {"encoding": "fp4", "size": 16, "dtype": E4M3},
}


def projection(*shape, encoding, size=None, dtype=None, width=1, zeros=False, shuffled=False, seed=0):
    """Random codes, so that each one occurs."""
    *first, d_in, d_out = shape
    generator, four_bit = torch.Generator().manual_seed(seed), encoding.endswith("4")

    def integers(low, high, *sizes, dtype=torch.uint8):
        return torch.randint(low, high, (*first, *sizes), generator=generator, dtype=dtype)

    weight = integers(0, 256, d_out, -(-d_in // 2) if four_bit else d_in).mT
    if encoding == "fp8":
        weight = weight.masked_fill(weight & 0x7F == 0x7F, 0).view(E4M3)
    groups = None
    if size:
        sizes = -(-d_in // size), -(-d_out // width)
        points = integers(*((0, 17) if four_bit else (-128, 128)), *sizes, dtype=torch.int8) if zeros else None
        groups = Groups(size, (integers(32, 256, *sizes) / 128).to(dtype), points, width)
    return Projection(
        weight.view(torch.int8) if encoding == "int8" else weight,
        integers(0, 100, d_out) / 100,
        integers(50, 150, d_out) / (100 * ROOT_MEAN_SQUARES[encoding] * d_in**0.5),
        encoding,
        groups,
        torch.rand(*first, d_in, generator=generator).argsort().int() if shuffled else None,
        odd=four_bit and d_in % 2 == 1,
    )


def weights_in(formats, d_model, d_ff, d_out, experts=()):
    shapes = {"gate": (d_model, d_ff), "up": (d_model, d_ff), "down": (d_ff, d_out)}
    projections = {
        role: projection(*experts, *shape, **FORMATS[format], seed=seed)
        if format in FORMATS
        else Projection((random_rows(*experts, *shape, seed=seed) / shape[0] ** 0.5).to(format))
        for seed, ((role, shape), format) in enumerate(zip(shapes.items(), formats, strict=True))
    }
    return Weights.of(projections, "silu")


def assert_right_in_any_batch(weights, x):
    ffn = cpu.FFN(weights)
    y, hidden = ffn(x, True)
    for got, expected in zip((y, hidden), reference.ffn(weights, x), strict=True):
        assert_rows_close(got, expected)
    for rows in range(1, 14):
        assert torch.equal(ffn(x[-rows:], False)[0], y[-rows:])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(256, 640, 64), (1061, 555, 77), (3, 9, 7)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_right_in_any_batch(format, sizes, dtype):
    assert_right_in_any_batch(weights_in([format] * 3, *sizes), random_rows(EXPANDED_ROWS, sizes[0], dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "formats",
    [
        ("int4", torch.bfloat16, "fp8 in blocks"),
        ("nvfp4", "mxfp4", torch.bfloat16),
        ("int4", "mxfp4", "gptq"),
        ("int4", "int4 in one group", "int8 by column"),
        (torch.float16, "gptq", "nvfp4"),
    ],
    ids=str,
)
def test_projections_may_mix_formats(formats, dtype):
    assert_right_in_any_batch(weights_in(formats, 200, 150, 70), random_rows(EXPANDED_ROWS, 200, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_each_expert_has_its_own_scales_and_order(format, dtype):
    weights, x = weights_in([format] * 3, 150, 170, 70, experts=[3]), random_rows(9, 150, dtype=dtype)
    slots, factors = torch.tensor([[2, 0]] * 8 + [[1, 2]], dtype=torch.int32), random_rows(9, 2, seed=2).abs()
    assert_rows_close(cpu.Experts(weights)(x, slots, factors), reference.experts(weights, x, slots, factors))


@pytest.mark.parametrize("format", ["fp8 in blocks", "int4"])
@pytest.mark.parametrize("spacing", [1, 2], ids=["by rows", "with gaps"])
def test_codes_are_packed_from_any_strides(format, spacing):
    def by_rows(each):
        wide = each.weight.view(torch.uint8).contiguous().repeat_interleave(spacing, dim=1)
        return replace(each, weight=wide[:, ::spacing].view(each.weight.dtype))

    weights, x = weights_in([format] * 3, 300, 270, 130), random_rows(3, 300)
    other = replace(weights, gate=by_rows(weights.gate), up=by_rows(weights.up), down=by_rows(weights.down))
    assert_rows_close(cpu.FFN(other)(x, False)[0], reference.ffn(weights, x)[0])


def sums_of(up, x):
    """x·w itself, as the hidden values of an FFN whose activation does nothing."""
    weights = Weights.of({"up": up, "down": Projection(torch.ones(up.d_out, 1))}, "leaky_relu", alpha=1)
    return cpu.FFN(weights)(x, True)[1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_fp8_code_is_exact_and_nan_stays_nan(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(E4M3)[None]
    up = Projection(codes, encoding="fp8", groups=Groups(128, torch.ones(1, 256)))
    torch.testing.assert_close(
        sums_of(up, torch.ones(1, 1, dtype=dtype)), codes.to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("dtype", "count"), [(E4M3, 256), (E8M0, 254)], ids=str)
def test_every_8_bit_scale_is_exact(dtype, count):
    scales, ones = (
        torch.arange(count, dtype=torch.uint8).view(dtype)[None],
        torch.full((1, count), 2, dtype=torch.uint8),
    )
    up = Projection(ones, encoding="fp4", groups=Groups(32, scales), odd=True)
    torch.testing.assert_close(sums_of(up, torch.ones(1, 1)), scales.float(), rtol=0, atol=0, equal_nan=True)


def test_the_largest_integer_sums_do_not_overflow():
    groups = Groups(512, torch.ones(1, 1), torch.full((1, 1), 127, dtype=torch.int8))
    up = Projection(torch.full((512, 1), -128, dtype=torch.int8), encoding="int8", groups=groups)
    assert sums_of(up, torch.ones(1, 512, dtype=torch.bfloat16)).item() == -255 * 512


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
@pytest.mark.parametrize("every", [16, 512], ids=["in each group", "in one group"])
def test_an_outlier_that_its_weights_cancel_takes_no_precision_from_the_other_inputs(every, format, dtype):
    tensors, x = random_tensors(512, 96), random_rows(26, 512)
    tensors["w_gate"][5::every] = tensors["w_up"][5::every] = 0
    x[:, 5::every] = 2.0 ** torch.arange(26)[:, None]
    assert_right_in_any_batch(Weights.named(tensors, "silu").quantized(format), x.to(dtype))


@pytest.mark.parametrize("size", [0, 1e-35, 1e-20, 1e30])
def test_bfloat16_rows_of_any_magnitude_are_right(size):
    up, x = replace(projection(96, 40, **FORMATS["int4"]), bias=None), (random_rows(5, 96) * size).bfloat16()
    assert_rows_close(sums_of(up, x), x.double() @ up.dequantize())


@pytest.mark.parametrize("value", [inf, nan])
def test_infinity_and_nan_in_bfloat16_rows_give_what_float64_gives(value):
    up, x = projection(96, 40, **FORMATS["int4"]), random_rows(1, 96).bfloat16()
    x[0, 50] = value
    torch.testing.assert_close(sums_of(up, x).double(), x.double() @ up.dequantize(), equal_nan=True)


@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "mxfp4", "nvfp4"])
def test_packed_weights_are_hardly_larger_than_stored_ones(format):
    weights = Weights.named(random_tensors(1024, 512), "silu").quantized(format)
    assert cpu.FFN(weights).nbytes < 1.1 * weights.nbytes


def test_groups_that_no_kernel_takes_are_named():
    up = projection(64, 64, encoding="int4", size=8, dtype=torch.bfloat16)
    with pytest.raises(InputError, match="multiples of 16 inputs, and these have 8"):
        cpu.FFN(Weights.of({"up": up, "down": up}, "relu"))


def test_an_order_that_points_outside_a_row_raises():
    up = replace(projection(2, 2, **FORMATS["int4"]), order=torch.tensor([0, 2], dtype=torch.int32))
    with pytest.raises(InputError, match="indices from 0 to 1"):
        cpu.FFN(Weights.of({"up": up, "down": up}, "relu"))
