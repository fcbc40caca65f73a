import numpy as np
import pytest
import torch

from gatedffn.codecs import FLOAT16, FLOAT32
from gatedffn.engine.accuracy import Probe
from gatedffn.errors import SetupError
from gatedffn_kernels import Weights, formats
from gatedffn_kernels.arrays import to_tensor
from support.maths import expected_ffn, random_rows, random_tensors

TENSORS, ALPHA = random_tensors(6, 50, 4, biases=True), random_rows(50)


@pytest.fixture
def probe(monkeypatch):
    monkeypatch.setattr(formats, "SLICE_ELEMENTS", 6 * 16)
    return Probe(Weights.named(TENSORS, "prelu", ALPHA))


@pytest.fixture
def answer(probe):
    return expected_ffn(TENSORS, "prelu", to_tensor(probe.rows(FLOAT32, 40)), ALPHA)[0].float().numpy()


def test_a_right_answer_passes_though_the_reference_is_taken_in_slices(probe, answer):
    assert probe.error(answer) < 1e-7


@pytest.mark.parametrize("spoil", [lambda row: row * 1.001, lambda row: np.nan, lambda row: 0])
def test_one_wrong_row_fails(spoil, probe, answer):
    answer[37] = spoil(answer[37])
    with pytest.raises(SetupError, match="40 rows of float32 are off"):
        probe.verify(answer)


def test_a_dtype_that_cannot_hold_the_answer_is_not_judged():
    probe = Probe(Weights.named({"w_up": torch.full((1, 1), 1e3), "w_down": torch.full((1, 1), 1e3)}, "relu"))
    assert probe.error(np.zeros((1, 1), FLOAT16)) is None
    assert probe.error(np.zeros((13, 1), FLOAT32)) == 1
