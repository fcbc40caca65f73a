"""Files that are still being written, or that change under the same name."""

import os
import shutil
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from safetensors.torch import save

from gatedffn.loader import find_modules, stamps
from gatedffn.loader.stamps import Stamp, Watch
from support.llama import assert_loads, save_llama
from support.maths import random_tensors

QUIET_SECONDS = 0.4
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is open for writing")


@pytest.fixture(autouse=True)
def _wait_as_a_server_does(monkeypatch):
    monkeypatch.setattr(stamps, "QUIET_SECONDS", QUIET_SECONDS)


def finish_later(*steps):
    """Takes each step after a pause that is too short for a file to count as complete."""

    def run():
        for step in steps:
            time.sleep(QUIET_SECONDS / 8)
            step()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def test_a_copy_that_keeps_the_size_and_the_mtime_has_another_stamp(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for path in (old, new):
        path.write_text(path.name)
        os.utime(path, ns=(0, 0))
    before = Stamp.of(old)
    time.sleep(0.02)  # past the tick of the file system's clock
    shutil.copy2(new, old)
    assert Stamp.of(old)[:3] == before[:3]
    assert Stamp.of(old) != before


def test_a_change_that_was_seen_is_waited_out_whatever_the_files_own_clock_says(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_text("old")
    monkeypatch.setattr(stamps.time, "time", lambda: path.stat().st_ctime + 3600)
    watch = Watch(path)
    assert watch.settled() == Stamp.of(path)
    path.write_text("newer")
    assert watch.settled() is None


@linux
def test_a_file_is_not_settled_while_a_writer_has_it_open(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "QUIET_SECONDS", 0)
    watch = Watch(tmp_path / "file")
    with watch.path.open("wb"):
        assert watch.settled() is None
        with monkeypatch.context() as later:
            later.setattr(stamps, "STALLED_WRITER_SECONDS", 0)
            assert watch.settled()
    with watch.path.open("rb"):
        assert watch.settled()


@linux
def test_a_refused_lease_means_nothing_on_a_network_volume(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")]
    monkeypatch.setattr(stamps.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(stamps, "QUIET_SECONDS", 0)
    with (tmp_path / "file").open("wb"):
        assert Watch(tmp_path / "file").settled()


@pytest.mark.parametrize("written", [0, 0.83])
def test_a_preallocated_module_file_is_loaded_only_once_it_is_complete(tmp_path, written):
    tensors, path = random_tensors(16, 64), tmp_path / "ffn.safetensors"
    content = save(tensors, {"activation": "swiglu"})
    path.write_bytes(content[: int(written * len(content))].ljust(len(content), b"\0"))
    writer = finish_later(lambda: path.write_bytes(content))
    weights = find_modules([str(path)])[0].load()
    writer.join()
    assert all(getattr(weights, name[2:]).weight.equal(tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize("over_an_older_save", [False, True])
def test_a_checkpoint_that_is_being_copied_is_loaded_whole(tmp_path, over_an_older_save):
    tensors, target = save_llama(tmp_path / "new", seed=1, sharded=True), tmp_path / "target"
    if over_an_older_save:
        save_llama(target, sharded=True)
    target.mkdir(exist_ok=True)
    first, *rest = sorted((tmp_path / "new").iterdir())
    shutil.copy(first, target)
    writer = finish_later(*(lambda path=path: shutil.copy(path, target) for path in rest))
    modules = find_modules([str(target)])
    writer.join()
    assert_loads(modules, tensors)
