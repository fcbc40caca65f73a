import numpy as np
import pytest
import torch

from gatedffn.codecs import FLOAT16, FLOAT32
from gatedffn.engine.accuracy import Reference
from gatedffn.errors import SetupError
from gatedffn_kernels import Weights, formats
from gatedffn_kernels.arrays import to_tensor
from support.maths import expected_ffn, random_rows, random_tensors

TENSORS, ALPHA = random_tensors(6, 50, 4, biases=True), random_rows(50)


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setattr(formats, "SLICE_ELEMENTS", 6 * 16)
    return Reference(Weights.named(TENSORS, "prelu", ALPHA))


@pytest.fixture
def output(reference):
    return expected_ffn(TENSORS, "prelu", to_tensor(reference.inputs(FLOAT32, 40)[0]), ALPHA)[0].float().numpy()


def test_a_right_output_passes_though_the_reference_is_taken_in_slices(reference, output):
    assert reference.error(output) < 1e-7


@pytest.mark.parametrize("corrupt", [lambda row: row * 1.001, lambda row: np.nan, lambda row: 0])
def test_one_wrong_row_fails(corrupt, reference, output):
    output[37] = corrupt(output[37])
    with pytest.raises(SetupError, match="40 rows of float32 are off"):
        reference.verify(output)


def test_a_dtype_that_cannot_hold_the_output_is_not_judged():
    reference = Reference(Weights.named({"w_up": torch.full((1, 1), 1e3), "w_down": torch.full((1, 1), 1e3)}, "relu"))
    assert reference.error(np.zeros((1, 1), FLOAT16)) is None
    assert reference.error(np.zeros((13, 1), FLOAT32)) == 1
