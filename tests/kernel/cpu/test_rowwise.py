from math import inf, nan

import pytest
import torch

from gatedffn_kernels.softmax import softmax, softmax_dx
from support.maths import random_rows


def in_float64(x, grad):
    x = x.double().requires_grad_()
    y = x.softmax(-1)
    return y.detach(), torch.autograd.grad(y, x, grad.double())[0]


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 5e-5), (torch.float16, 2**-10), (torch.bfloat16, 2**-7)], ids=str
)
@pytest.mark.parametrize("shape", [(1,), (3, 2, 7), (5, 64), (301, 131), (3, 9001)], ids=str)
def test_rows_of_any_length_are_right(shape, dtype, bound):
    x, grad = random_rows(*shape, dtype=dtype) * 3 - 200, random_rows(*shape, seed=2)
    y, dx = in_float64(x, grad)
    tiny = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    assert ((softmax(x) - y).abs() <= bound * y + tiny).all()
    beside_a_zero = 1e-6 * y * grad.abs().max()
    assert ((softmax_dx(x, grad) - dx).abs() <= bound * dx.abs() + beside_a_zero + tiny).all()


def test_the_sum_of_a_very_long_row_does_not_drift():
    x = torch.full((3_000_000,), -1.0)
    x[0] = 0
    torch.testing.assert_close(softmax(x).double(), x.double().softmax(-1), rtol=5e-6, atol=0)


def test_strided_operands_are_honoured():
    x, grad = random_rows(70, 6).T, random_rows(6, 140, seed=2)[:, ::2]
    torch.testing.assert_close(softmax_dx(x, grad).double(), in_float64(x, grad)[1], rtol=5e-5, atol=1e-8)


@pytest.mark.parametrize("columns", [1, 3, 200])
@pytest.mark.parametrize("rest", [0.0, -inf, inf])
@pytest.mark.parametrize("last", [0.0, -inf, inf, nan])
def test_infinities_and_nan_give_what_float64_gives(last, rest, columns):
    x, grad = torch.tensor([rest] * (columns - 1) + [last]), torch.arange(float(columns)) ** 2
    for got, expected in ((softmax(x), softmax(x.double())), (softmax_dx(x, grad), softmax_dx(x.double(), grad))):
        torch.testing.assert_close(got.double(), expected, rtol=5e-5, atol=1e-4 * bool(columns > 3), equal_nan=True)
