"""Imports `benchmarks` without leaving the root on the path, where kernels/ would pass for Hugging Face's package."""

import importlib

import pytest

from support.tools import ROOT

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    importlib.import_module("benchmarks")
