import pytest
import torch

from gatedffn_kernels import activate, gradients
from support.maths import random_rows


@pytest.mark.parametrize("channels", [1, 2, 63, 64, 65, 20_011])
def test_each_channel_keeps_its_own_parameter_across_vectors_and_tasks(channels):
    x, alpha = -random_rows(70_000 // channels, channels).abs(), random_rows(2 * channels, seed=2).double()[::2]
    assert torch.equal(activate("prelu", x, alpha=alpha), x * alpha.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_times_a_factor_is_rounded_to_the_nearest(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    up = random_rows(2**16, dtype=dtype)
    expected = (x.float() * up.float()).to(dtype)
    torch.testing.assert_close(activate("leaky_relu", x, up, alpha=1), expected, rtol=0, atol=0, equal_nan=True)


def test_the_exponential_holds_its_accuracy_between_the_usual_test_points():
    x = torch.linspace(-69, 0, 1_000_003)
    e = x.double().exp()
    torch.testing.assert_close(activate("sigmoid", x).double(), e / (1 + e), rtol=5e-6, atol=0)


def test_a_result_large_enough_for_huge_pages_is_an_ordinary_tensor():
    x, grad = random_rows(2, 2**11 + 1, 2**12)
    assert torch.equal(gradients("relu", x, grad=grad)["dx"], (x > 0) * grad)
