import os

import pytest
import torch

from gatedffn.loader import stamps

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it defines a kernel, so it must precede any import


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _files_are_complete_once_written():
    """Tests in this process need not wait for their files to stop changing. Servers that they start do wait."""
    stamps.QUIET_SECONDS = 0
