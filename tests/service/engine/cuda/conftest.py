"""The same tests drive the real CUDA calls where there is a GPU, and a strict fake of them where there is none."""

import gc

import pytest
import torch


@pytest.fixture
def fake(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("reaches into the fake")
    from support.fake_cuda import FakeCuda

    return FakeCuda(monkeypatch)


@pytest.fixture
def device(request):
    if torch.cuda.is_available():
        gc.collect()  # destroying an earlier test's graph would invalidate a capture
        return torch.device("cuda:0")
    request.getfixturevalue("fake")
    return torch.device("cpu")
