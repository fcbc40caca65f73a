"""Reading safetensors files, compared with the safetensors library."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save

from gatedffn.errors import SetupError
from gatedffn.loader.tensor_file import TensorFile
from support.maths import random_rows

TENSORS = {
    "stack": random_rows(3, 2, 5, dtype=torch.bfloat16),
    "matrix": random_rows(2, 3),
    "odd": random_rows(3, dtype=torch.float16),
    "scalar": torch.tensor(0.25, dtype=torch.float64),
}
OTHER_DTYPES = (torch.bool, torch.complex64, torch.float4_e2m1fn_x2, torch.float8_e5m2, torch.uint16)
GOOD = save(TENSORS, {"note": "é"})
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights.safetensors"
    path.write_bytes(GOOD)
    return path


def test_tensors_and_their_slices_come_back_as_they_were_saved(path):
    file = TensorFile.open(path)
    assert file.metadata == {"note": "é"}
    torch.testing.assert_close({name: file.read(name) for name in file.entries}, TENSORS, rtol=0, atol=0)
    assert torch.equal(file.read("stack", [2, 0]), TENSORS["stack"][[2, 0]])


def test_tensors_are_found_among_others_of_any_dtype(path):
    others = {str(dtype): torch.ones(3, 8, dtype=torch.uint8).view(dtype) for dtype in OTHER_DTYPES}
    path.write_bytes(save(TENSORS | others))
    file = TensorFile.open(path)
    torch.testing.assert_close({name: file.read(name) for name in TENSORS}, TENSORS, rtol=0, atol=0)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counts of the bytes that are read")
def test_one_expert_is_read_without_the_rest_and_nothing_is_mapped(path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    path.write_bytes(save({"experts": torch.ones(64, 128, 128)}))
    file, before = TensorFile.open(path), bytes_read()
    expert = file.read("experts", [40])
    assert bytes_read() - before < 2 * expert.nbytes
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_tensor_outlives_its_file(path):
    tensor = TensorFile.open(path).read("matrix")
    os.truncate(path, 0)
    assert torch.equal(tensor, TENSORS["matrix"])


@pytest.mark.parametrize("change", ["replaced", "overwritten", "cut", "same size and mtime"])
def test_a_file_that_has_changed_is_not_read(path, change):
    os.utime(path, ns=(0, 0))
    file = TensorFile.open(path)
    other = GOOD[:-1] + b"\x01"
    if change == "replaced":
        path.with_name("new").write_bytes(other)
        os.utime(path.with_name("new"), ns=(0, 0))
        path.with_name("new").replace(path)
    elif change == "overwritten":
        path.write_bytes(other)
    elif change == "cut":
        os.truncate(path, len(GOOD) - 4)
    else:
        time.sleep(0.02)  # past the tick of the file system's clock
        path.write_bytes(other)
        os.utime(path, ns=(0, 0))
    with pytest.raises(SetupError, match="changed while it was being loaded"):
        file.read("matrix")


def test_a_file_cut_anywhere_is_said_to_be_cut(path):
    for size in reversed(range(len(GOOD))):
        os.truncate(path, size)
        with pytest.raises(SetupError, match="is cut short"):
            TensorFile.open(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"GGUF\x03\x00\x00\x00" + bytes(40), "GGUF"),
        (b"<!doctype html><title>Sign in</title>", "is not a safetensors file"),
        (GOOD + b"\n", "cut short or damaged .*not fully covered"),
        (with_header({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, bytes(4)), "damaged .*offset"),
        (with_header({"a": entry([-1], 0, 4)}, bytes(4)), "damaged .*invalid JSON"),
        (with_header({"__metadata__": {"alpha": 0.1}}), "damaged .*invalid JSON"),
        (with_header({"a": entry([2**40, 2**40], 0, 4)}, bytes(4)), "damaged .*overflow"),
        (with_header({"a": entry([0, 4], 0, 0)}), "cannot be a weight"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, content, message):
    path.write_bytes(content)
    with pytest.raises(SetupError, match=message):
        TensorFile.open(path).read("a")


def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SetupError, match="not a regular file"):
        TensorFile.open(tmp_path / "pipe")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "weights.safetensors"


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(GOOD) - 1), st.sampled_from(b'0123468,[]{}" -F\xff\x00'), max_size=3))
def test_a_damaged_file_is_refused_or_read_as_the_library_reads_it(scratch, damage):
    content = bytes(damage.get(offset, byte) for offset, byte in enumerate(GOOD))
    scratch.write_bytes(content)
    ours = theirs = None
    with suppress(SetupError):
        file = TensorFile.open(scratch)
        ours = {name: file.read(name) for name in file.entries}
    with suppress(SafetensorError):
        theirs = load(content)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
