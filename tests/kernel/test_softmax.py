from math import inf, nan

import pytest
import torch

from gatedffn_kernels import InputError
from gatedffn_kernels.softmax import softmax, softmax_dx
from support.maths import mp, random_rows


def exact_softmax(row):
    weights = [mp.exp(x) for x in row]
    return [weight / sum(weights) for weight in weights]


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float64, 1e-12), (torch.float32, 5e-5), (torch.bfloat16, 2**-7)], ids=str
)
@pytest.mark.parametrize("axis", [0, -1])
def test_values_and_gradients_are_right_where_one_entry_dominates(dtype, bound, axis):
    x, grad = (random_rows(6, 5) * 12).to(dtype), random_rows(6, 5, dtype=dtype, seed=2)
    ys, dxs = [], []
    for row, upstream in zip(x.movedim(axis, -1).tolist(), grad.movedim(axis, -1).tolist(), strict=True):
        y = exact_softmax(row)
        mean = mp.fdot(y, upstream)
        ys.append([float(each) for each in y])
        dxs.append([float(each * (g - mean)) for each, g in zip(y, upstream, strict=True)])
    for got, expected in ((softmax(x, axis), ys), (softmax_dx(x, grad, axis), dxs)):
        assert got.dtype == dtype
        expected = torch.tensor(expected, dtype=torch.float64)
        torch.testing.assert_close(got.movedim(axis, -1).double(), expected, rtol=bound, atol=1e-30)


def test_infinities_mask_or_win_and_rows_with_no_limit_are_nan():
    x = torch.tensor([[0, -inf, 0], [1, inf, -inf], [-inf, -inf, -inf], [inf, inf, 0], [inf, nan, 0], [1e30, 0, 1e30]])
    expected = torch.tensor([[0.5, 0, 0.5], [0, 1, 0], [nan] * 3, [nan] * 3, [nan] * 3, [0.5, 0, 0.5]])
    torch.testing.assert_close(softmax(x), expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_axis_keeps_its_small_terms(axis, backend):
    x = torch.zeros(50_257, 2)
    x[0] = 17
    y = softmax(x.movedim(0, axis).contiguous(), axis, backend=backend)
    assert y[0, 0].item() == pytest.approx(float(1 / (1 + 50_256 * mp.exp(-17))), rel=5e-6)


@pytest.mark.parametrize(
    ("x", "grad", "message"),
    [
        (torch.ones(2).long(), torch.ones(2), "x is int64"),
        (torch.ones(2), torch.ones(2).long(), "grad is int64"),
        (torch.ones(2), torch.ones(3), r"grad has shape \[3\], but x has \[2\]"),
        (torch.ones(2), torch.ones(2, device="meta"), "grad is on meta, but x is on cpu"),
    ],
)
def test_operands_that_do_not_fit_are_named(x, grad, message):
    with pytest.raises(InputError, match=message):
        softmax_dx(x, grad)


def test_an_axis_out_of_range_is_named():
    with pytest.raises(InputError, match="axis is 2, but x has 2 axes"):
        softmax(torch.ones(2, 2), 2)
