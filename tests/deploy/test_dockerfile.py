"""The Dockerfile without a Docker engine: its instructions are carried out in a folder that stands for the image."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors
from support.server import serving
from support.tools import ROOT, run_tool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the image is Linux")

IS_ROOT = os.geteuid() == 0
# root's own Python may be in its home, which no other user can read.
BASE_PATH = f"{'/usr/bin' if IS_ROOT else Path(sys.executable).resolve().parent}:/usr/bin:/bin"
IMAGE_FOLDERS = re.compile(r"(?<![\w/])/(?=src\b|opt/|cache/|store\b)")

# In a mount namespace of its own, take away the folders that anyone may write to, but not the volumes inside them.
READ_ONLY = """
for volume in {volumes}; do mount --bind $volume $volume; done
for shared in /tmp /var/tmp; do mount --rbind $shared $shared; mount -o remount,bind,ro $shared; done
exec setpriv --reuid {uid} --regid {gid} --clear-groups --no-new-privs "$@"
"""


def instructions():
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
    return [line.split(maxsplit=1) for line in text.splitlines() if line]


class Image:
    def __init__(self, folder):
        self.root, self.previous_stage = folder / "image", folder / "previous"
        self.root.mkdir()
        self.env = {"PATH": BASE_PATH}
        self.config = {}
        for keyword, text in instructions():
            text = IMAGE_FOLDERS.sub(f"{self.root}/", text)
            if carry_out := getattr(self, f"_{keyword.lower()}", None):
                carry_out(text)
            else:
                self.config[keyword] = text

    def _from(self, _):
        self.root.replace(self.previous_stage)
        self.root.mkdir()
        self._workdir(self.root)

    def _workdir(self, path):
        self.cwd = Path(path)
        self.cwd.mkdir(exist_ok=True)

    def _copy(self, text):
        *sources, target = text.split()
        if sources[0].startswith("--from="):
            os.renames(self.previous_stage / Path(sources[1]).relative_to(self.root), target)
            return
        allowed = (ROOT / ".dockerignore").read_text().splitlines()
        for source in sources:
            assert f"!{source}" in allowed
            copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
            copy(ROOT / source, self.cwd / target)

    def _run(self, text):
        if not text.startswith("apt-get"):  # that step would change this machine
            script = re.sub(r"^--mount=\S+", "", text if IS_ROOT else re.sub(r"--(owner|group) \d+", "", text))
            run_tool("sh", "-c", script, cwd=self.cwd, env=self.env, umask=0o022)

    def _env(self, text):
        self.env |= dict(pair.split("=") for pair in text.replace("$PATH", self.env["PATH"]).split())

    def command(self, *line, **env):
        """`line` with the image's variables alone. Under root it is also the image's user's, on a read-only root."""
        uid, gid = self.config["USER"].split(":")
        confine = ["unshare", "--mount", "sh", "-ec", READ_ONLY.format(volumes=self.config["VOLUME"], uid=uid, gid=gid)]
        variables = [f"{name}={value}" for name, value in (self.env | env).items()]
        return [*([*confine, "sh"] if IS_ROOT else []), "env", "-i", *variables, *line]

    def is_healthy(self, port):
        line = json.loads(self.config["HEALTHCHECK"].partition(" CMD ")[2])
        probe = self.command(*line, GATEDFFN_PORT=port, http_proxy="http://127.0.0.1:1")
        return subprocess.run(probe, capture_output=True, check=False).returncode == 0


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are closed to other users
        Path(folder).chmod(0o755)
        yield Image(Path(folder))


def test_hadolint_finds_nothing():
    assert run_tool("hadolint", "--failure-threshold=style", "Dockerfile").stdout == ""


def test_the_command_serves_on_the_fused_kernel_until_it_is_stopped(image):
    assert json.loads(image.config["CMD"]) == ["serve"]  # which `serving` adds
    command = image.command(*json.loads(image.config["ENTRYPOINT"]), GATEDFFN_HOST="127.0.0.1", GATEDFFN_PORT=0)
    with serving(command=command, cwd=image.root) as server:
        assert Path(f"/proc/{server.process.pid}").stat().st_uid != 0
        assert server.http.get("/health").json()["backend"] in ("cpu", "triton")
        weights, x = random_tensors(8, 24), random_rows(3, 8)
        y = server.compute("/ffn/swiglu", {"x": x, **weights})["y"]
        assert_rows_close(y, expected_ffn(weights, "swiglu", x)[0])
        assert server.compute("/ffn/swiglu", {"x": torch.zeros(4)})["y"].tolist() == [0, 0, 0, 0]
        assert image.is_healthy(server.port)

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
        assert not image.is_healthy(server.port)
        assert [line.split()[1] for line in server.log.splitlines()] == ["Loading", "Ready"], server.log
    assert any(path.is_file() for path in Path(image.config["VOLUME"].split()[1]).rglob("*")), "no kernel was cached"


@pytest.mark.skipif(not IS_ROOT, reason="only root can become the image's user")
def test_only_the_volumes_can_be_written(image):
    def can_write(folder):
        return subprocess.run(image.command("mktemp", "-p", folder), capture_output=True, check=False).returncode == 0

    assert all(map(can_write, image.config["VOLUME"].split()))
    assert not any(map(can_write, ["/tmp", "/var/tmp", image.root, image.root / "opt/gatedffn"]))


def test_triton_can_compile_and_load_a_launcher(image):
    source = """
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
        PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
    """
    script = f"from triton.runtime.build import compile_module_from_src as f; print(f({source!r}, 'launcher').__file__)"
    loaded = subprocess.check_output(image.command("python3", "-c", script), cwd=image.root, text=True)
    assert loaded.startswith(image.env["TRITON_CACHE_DIR"])
