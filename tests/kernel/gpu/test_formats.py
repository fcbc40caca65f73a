"""Quantised weights through the Triton kernels, against float64 on the weights that they stand for."""

from dataclasses import replace

import pytest
import torch

from gatedffn_kernels import FusedFFN, Weights, reference
from gatedffn_kernels.formats import Groups, Projection, pack_nibbles
from gatedffn_kernels.gpu import FFN, Experts, unsupported
from gatedffn_kernels.spec import QUANTIZED_FORMATS
from support.maths import assert_rows_close, random_rows
from support.tiles import DEVICE, random_weights

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def stored(codes, encoding):
    if encoding in ("int4", "fp4"):
        return pack_nibbles(codes % 16)
    if encoding == "fp8":
        return codes.masked_fill(codes % 128 == 127, 0).to(torch.uint8).view(E4M3)  # but for its NaN
    return codes.to(torch.uint8).view(torch.int8)


def projection(d_in, d_out, encoding, size, dtype, *, zeros=False, width=1, order=False, seed=0):
    """Random codes, under scales of both signs that span two orders of magnitude."""
    torch.manual_seed(seed)
    shape = (-(-d_in // size), -(-d_out // width))
    scales = 10 ** (-2 * torch.rand(shape)) * (1 if dtype == E8M0 else torch.randn(shape).sign())
    points = torch.randint(*((-128, 128) if encoding == "int8" else (0, 17)), shape, dtype=torch.int8)
    groups = Groups(size, scales.to(dtype), points if zeros else None, width)
    inputs = torch.randperm(d_in, dtype=torch.int32) if order else None
    codes = stored(torch.randint(256, (d_in, d_out)), encoding)
    odd = encoding.endswith("4") and d_in % 2 == 1
    unscaled = Projection(codes, torch.randn(d_out), None, encoding, groups, inputs, odd)
    return replace(unscaled, scale=1 / unscaled.dequantize(torch.float32).norm(dim=0))


def assert_right(weights, x):
    weights, x = weights.to(DEVICE), x.to(DEVICE)
    for got, expected in zip(FFN(weights)(x, True), reference.ffn(weights, x), strict=True):
        assert_rows_close(got, expected.cpu())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("encoding", ["int8", "fp8", "int4", "fp4"])
def test_every_code_is_decoded_exactly_and_stays_in_its_place(encoding, dtype):
    up = Projection(stored(torch.arange(64 * 257).view(64, 257) % 256, encoding)[:, :256], encoding=encoding)
    weights = Weights.of({"up": up, "down": Projection(torch.zeros(256, 1, dtype=dtype))}, "leaky_relu", 1.0)
    _, hidden = FFN(weights.to(DEVICE))(torch.eye(64, dtype=dtype, device=DEVICE), True)
    assert torch.equal(hidden.cpu().double(), up.dequantize())


LAYOUTS = {
    "block fp8": ("fp8", 128, torch.bfloat16, {"width": 128}),
    "fp8 in odd blocks": ("fp8", 48, E8M0, {"width": 12}),
    "mxfp4": ("fp4", 32, E8M0, {}),
    "nvfp4": ("fp4", 16, E4M3, {}),
    "int4": ("int4", 32, torch.bfloat16, {}),
    "gptq": ("int4", 128, torch.float16, {"zeros": True, "order": True}),
    "int8 in one group": ("int8", 1000, torch.float32, {"zeros": True}),
}


def layer(layout, seed=0):
    """The sigmoid makes hidden values in the padding, which the down projection must ignore."""
    *arguments, options = LAYOUTS[layout]
    sizes = {"up": (139, 133), "down": (133, 20)}
    return {role: projection(*each, *arguments, **options, seed=seed) for role, each in sizes.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_right_at_widths_that_are_no_multiple_of_its_groups(layout, dtype):
    assert_right(Weights.of(layer(layout), "sigmoid"), random_rows(3, 139, dtype=dtype))


@pytest.mark.parametrize("layout", ["block fp8", "nvfp4", "gptq"])
def test_each_expert_has_its_own_scales_zero_points_and_order(layout):
    experts = [layer(layout, seed) for seed in range(3)]
    stacked = {role: Projection.stack([each[role] for each in experts], 3) for role in experts[0]}
    weights, x = Weights.of(stacked, "sigmoid").to(DEVICE), random_rows(2, 139).half().to(DEVICE)
    slots, routing = torch.tensor([[2, -1], [1, 2]], dtype=torch.int32, device=DEVICE), x[:, :2].float()
    assert_rows_close(Experts(weights)(x, slots, routing), reference.experts(weights, x, slots, routing).cpu())


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_gate_and_up_keep_their_own_scales_and_the_stored_size(format):
    assert_right(random_weights(130, 140, 8, format=format), random_rows(2, 130))
    weights = random_weights(512, 512, format=format)
    assert FFN(weights).nbytes < 1.04 * weights.nbytes


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_float16_rows_are_right_on_weights_beyond_float16s_range(size):
    up = projection(64, 64, "fp4", 32, torch.float32)
    up = replace(up, scale=up.scale / size, groups=replace(up.groups, scales=up.groups.scales * size))
    assert_right(Weights.of({"up": up, "down": up}, "silu"), random_rows(2, 64).half())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_projections_may_differ_in_format(dtype):
    plain, quantised = (random_weights(20, 30, format=each) for each in ("bfloat16", "int4"))
    for up, down in ((plain, quantised), (quantised, plain)):
        assert_right(replace(up, down=down.down), random_rows(2, 20, dtype=dtype))


def test_a_nan_among_fp8_weights_is_not_read_as_a_number():
    weights = random_weights(8, 8, format="fp8")
    weights.down.weight.view(torch.uint8)[3, 5] = 0xFF
    (y,) = FFN(weights)(torch.ones(1, 8, device=DEVICE), False)
    assert y[0].isnan().tolist() == [column == 5 for column in range(8)]


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        (projection(64, 8, "int4", 8, torch.float16, order=True), "multiple of 16"),
        (projection(64, 8, "int8", 32, torch.float16, order=True), "gate is int8"),
        (projection(64, 8, "int4", 32, torch.float16, order=True, seed=1), "order their inputs"),
    ],
)
def test_weights_that_no_kernel_reads_fall_back_to_torch(gate, reason):
    up = projection(64, 8, "int4", 32, torch.float16, order=True)
    weights = Weights.of({"gate": gate, "up": up, "down": Projection(torch.ones(8, 8))}, "silu").to(DEVICE)
    assert reason in unsupported(weights)
    assert FusedFFN(weights, backend="triton").backend == "torch"
