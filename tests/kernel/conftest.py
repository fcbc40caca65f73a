import pytest
import torch


@pytest.fixture(params=["cpu", "triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
