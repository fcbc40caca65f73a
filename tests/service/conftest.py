"""The servers that many tests share, and one seed for every property-based test."""

import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

from support.maths import random_tensors
from support.server import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def demo():
    with serving() as server:
        yield server


@pytest.fixture(scope="session")
def module_contents():
    """The tensors and the metadata of each module that `resident` serves."""
    return {
        "wide": (random_tensors(96, 200, dtype=torch.bfloat16), {"activation": "silu"}),
        "biased": (random_tensors(33, 70, 9, biases=True, dtype=torch.float16, seed=1), {"activation": "swiglu"}),
        "square": (random_tensors(8, 8, biases=True, seed=2), {"activation": "gelu_new"}),
        "plain": (random_tensors(8, 20, gated=False, seed=3), {"activation": "swish", "beta": "1.5"}),
        "double": (random_tensors(8, 20, gated=False, dtype=torch.float64, seed=4), {"activation": "mish"}),
    }


@pytest.fixture(scope="session")
def module_files(module_contents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    for name, (tensors, metadata) in module_contents.items():
        save_file(tensors, folder / f"{name}.safetensors", metadata)
    return {name: folder / f"{name}.safetensors" for name in module_contents}


@pytest.fixture(scope="session")
def resident(module_files):
    with serving(*module_files.values(), "--workers=2") as server:
        yield server
