"""Where the benchmarks run: the peers' own Python environments, and the hardware and versions to report."""

import platform
import site
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

ROOT = Path(__file__).parents[1]
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Environment(NamedTuple):
    """A virtual environment that also sees the project's packages."""

    folder: Path
    lists: tuple[str, ...]  # requirements files, in benchmarks/
    flags: tuple[str, ...] = ()

    @property
    def packages(self) -> str:
        return sysconfig.get_path("purelib", "venv", {"base": self.folder})

    def python(self) -> Path:
        """Its interpreter. The first call installs what it needs."""
        python, done = self.folder / "bin/python", self.folder / "installed"
        lists = [ROOT / "benchmarks" / name for name in self.lists]
        wanted = "".join(each.read_text() for each in lists)
        if not python.exists():
            venv.create(self.folder, with_pip=True, symlinks=True)
            project = site.getsitepackages()[0]
            Path(self.packages, "project.pth").write_text(f"import site; site.addsitedir({project!r})\n")
        if not done.exists() or done.read_text() != wanted:
            install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *self.flags]
            subprocess.run([*install, *(f"--requirement={each}" for each in lists)], check=True)
            done.write_text(wanted)
        return python


PEERS = Environment(ROOT / ".venv-peers", ("requirements-kernels.txt", "requirements-serving.txt"))
TRITON = Environment(ROOT / ".venv-triton", ("requirements-triton.txt",), ("--no-deps",))
CPU_PEERS = Environment(ROOT / ".venv-cpu-peers", ("requirements-cpu-peers.txt",), ("--no-deps",))


def describe(*packages: str) -> str:
    """A sentence with the hardware, and the versions of gatedffn, torch and whichever of `packages` are installed."""
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    cores, memory = len(psutil.Process().cpu_affinity()), psutil.virtual_memory().total / 2**30
    versions, path = (
        [f"Python {platform.python_version()}"],
        [*site.getsitepackages(), *(each.packages for each in (PEERS, TRITON, CPU_PEERS))],
    )
    for name in ("gatedffn", "torch", *packages):
        if found := next(iter(metadata.distributions(name=name, path=path)), None):
            versions.append(f"{name} {found.version}")
    hardware = f"{cpu} with {torch.backends.cpu.get_cpu_capability()}, {cores} cores and {memory:.0f} GiB"
    return f"Measured on {hardware}; {', '.join(versions)}."
