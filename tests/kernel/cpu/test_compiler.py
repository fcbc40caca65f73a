"""The cache on disk, tried on a copy of the package by new processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gatedffn_kernels

PROGRAM = """
import torch
from numba.core import event
from gatedffn_kernels import activate
with event.install_recorder("numba:run_pass") as passes:
    print(activate("relu2", torch.tensor(3.0), backend="cpu").item(), "compiled" if passes.buffer else "loaded")
"""


@pytest.fixture
def package(tmp_path):
    """Nothing can be written beside its code, even by root, since a file is in the way."""
    source = Path(gatedffn_kernels.__file__).parent
    copied = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in (copied, copied / "cpu"):
        (folder / "__pycache__").touch()
    return copied


def start(package, cache):
    unwritable = str(package / "__pycache__")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "HOME": unwritable, "XDG_CACHE_HOME": unwritable}
    command = [sys.executable, "-W", "error", "-c", PROGRAM]
    return subprocess.Popen(command, cwd=package.parent, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate(timeout=120)[0].split()


def test_processes_share_a_cache_until_a_formula_changes(package, tmp_path):
    cache = tmp_path / "cache"
    together = [start(package, cache), start(package, cache)]
    assert [output(each)[0] for each in together] == ["9.0", "9.0"]
    assert output(start(package, cache)) == ["9.0", "loaded"]

    formulas = package / "formulas.py"
    formulas.write_text(formulas.read_text().replace("positive * positive", "positive + positive"))
    assert output(start(package, cache)) == ["6.0", "compiled"]


def test_it_runs_with_nowhere_to_write(package):
    assert output(start(package, package / "__pycache__")) == ["9.0", "compiled"]
