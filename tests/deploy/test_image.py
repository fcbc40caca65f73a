"""The Dockerfile, built and run by buildah, which needs no container engine."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import psutil
import pytest

from support.maths import expected_ffn, random_rows, random_tensors
from support.server import assert_served_close, serving
from support.tools import ROOT, find_tool, run_tool, unavailable

BASE = ROOT / ".tools/base-image.tar"
DRIVER_FOLDER = "/usr/local/nvidia/lib64"  # where GKE mounts it

# As `docker run --read-only`. buildah writes to /run, and passes no signal on: a PID namespace ends what it leaves.
UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
READ_ONLY = """
mount --bind -o ro "$0" "$0"
mount -t tmpfs -o mode=755 run "$0/run"
mount -t tmpfs -o size=64m shm /dev/shm
exec "$@"
"""


class Container:
    """A container of the Dockerfile's image. All of buildah's storage is in `folder`."""

    def __init__(self, folder):
        self.options = [f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"]
        base = self.buildah("from", "scratch")
        self.buildah("add", base, BASE, "/")
        self.buildah("commit", "--rm", "--format=docker", base, "stand-in")

        volumes = [f"--volume={download_wheels(folder)}:/wheels:ro", f"--volume={folder}/pip.conf:/etc/pip.conf:ro"]
        (folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        options = ["--isolation=chroot", "--format=docker", "--pull-never", "--from=stand-in", "--tag=gatedffn"]
        self.buildah("bud", *options, *volumes, ROOT)

        self.config = json.loads(self.buildah("inspect", "--type=image", "gatedffn"))["Docker"]["config"]
        self.name = self.buildah("from", "--pull-never", "gatedffn")
        self.root = self.buildah("mount", self.name)
        self.buildah("run", "--isolation=chroot", self.name, "true")  # makes the mount points, while it can
        Path(self.root + DRIVER_FOLDER).mkdir(parents=True)

    def buildah(self, *arguments):
        return run_tool("buildah", *self.options, *arguments).stdout.strip()

    def command(self, *line, volumes=(), **env):
        flags = [*(f"--volume={each}" for each in volumes), *(f"--env={name}={value}" for name, value in env.items())]
        run = [find_tool("buildah"), *self.options, "run", "--isolation=chroot", *flags, self.name, "--", *line]
        return [*UNSHARE, "sh", "-ec", READ_ONLY, self.root, *run]

    def output(self, *line, **options):
        return subprocess.check_output(self.command(*line, **options), text=True)

    def is_healthy(self, port):
        _, *line = self.config["Healthcheck"]["Test"]
        check = self.command(*line, GATEDFFN_PORT=port, http_proxy="http://127.0.0.1:1")
        return subprocess.run(check, capture_output=True, check=False).returncode == 0


def download_wheels(folder):
    """This machine's pip fetches what the build installs, so that its index and certificates stay out of the build."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    options = ["--python-version=3.11", "--only-binary=:all:", "--constraint=constraints.txt"]
    run_tool("pip", "download", f"--dest={folder}/wheels", *options, *wanted)
    return folder / "wheels"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    if os.geteuid() != 0 or not BASE.exists():
        unavailable("building the image needs root, and the base that .ci/install-tools makes")
    folder = tmp_path_factory.mktemp("image")
    try:
        yield Container(folder)
    finally:
        run_tool("rm", "-r", "--one-file-system", folder)  # gigabytes


def test_hadolint_finds_nothing():
    assert run_tool("hadolint", "--failure-threshold=style", "Dockerfile").stdout == ""


@pytest.mark.slow
def test_the_image_serves_on_the_fused_kernel_until_it_is_stopped(container):
    assert container.config["Cmd"] == ["serve"]  # which `serving` adds
    command = container.command(*container.config["Entrypoint"], GATEDFFN_HOST="127.0.0.1", GATEDFFN_PORT=0)
    with serving(command=command) as server:
        assert server.http.get("/health").json()["backend"] in ("cpu", "triton")
        weights, x = random_tensors(8, 24), random_rows(3, 8)
        y = server.compute("/ffn/swiglu", {"x": x, **weights})["y"]
        assert_served_close(y, expected_ffn(weights, "swiglu", x)[0])
        large = random_rows(5 << 20, 4)  # more than /dev/shm holds
        assert server.compute("/activations/relu", {"x": large})["y"].equal(large.relu())
        assert container.is_healthy(server.port)

        processes = psutil.Process(server.process.pid).children(recursive=True)
        first = next(each for each in processes if "/opt/gatedffn/bin/python3" in each.cmdline()[0])
        assert first.uids().real == 10001
        first.terminate()
        assert server.process.wait(30) == 0
        assert not container.is_healthy(server.port)
        assert not any(word in server.log for word in ("Warning", "Traceback")), server.log
    assert container.output("find", "/cache/kernels/numba", "-name", "*.nbc"), "no kernel was cached"


@pytest.mark.slow
def test_the_user_can_write_to_the_volumes_and_not_to_the_root(container):
    script = 'for folder; do test -w "$folder" && echo "$folder"; done; true'
    volumes = list(container.config["Volumes"])
    assert container.output("sh", "-c", script, "sh", "/tmp", "/opt/gatedffn", *volumes).split() == volumes


@pytest.mark.slow
def test_triton_finds_a_driver_where_gke_mounts_it_and_links_a_launcher_to_it(container, tmp_path):
    run_tool("gcc", "-shared", "-xc", "-o", tmp_path / "libcuda.so.1", "-", input="int cuInit() { return 0; }")
    tmp_path.chmod(0o755)
    source = """
        #include <Python.h>
        int cuInit();
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
        PyMODINIT_FUNC PyInit_launcher(void) { cuInit(); return PyModule_Create(&module); }
    """
    script = f"""
from triton.backends.nvidia import driver
from triton.runtime.build import compile_module_from_src
print(compile_module_from_src({source!r}, "launcher", driver.library_dirs(), libraries=driver.libraries).__file__)
"""
    loaded = container.output("python3", "-c", script, volumes=[f"{tmp_path}:{DRIVER_FOLDER}:ro"])
    assert loaded.startswith("/cache/kernels/triton/")
