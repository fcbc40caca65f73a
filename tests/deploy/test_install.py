"""The package as users install it, away from the checkout."""

import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from support.server import serving
from support.tools import ROOT, run_tool

pytestmark = pytest.mark.slow


def built_wheel(folder):
    """It is built from the source distribution, and so tests both."""
    run_tool("pyproject-build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_an_installed_package_serves_with_all_its_files(package, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    run_tool("pip", "--python", home / "bin/python", "install", "--no-deps", package(tmp_path))
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # This lends the dependencies, but not the checkout: .pth files in a folder that is added so are not read.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    tracked = run_tool("git", "ls-tree", "-r", "--name-only", "HEAD", "service", "kernels").stdout.splitlines()
    missing = [path for path in tracked if (ROOT / path).exists() and not (site / path.partition("/")[2]).exists()]
    assert missing == []
    where = [home / "bin/python", "-c", "import gatedffn; print(gatedffn.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(site))

    # The image's test pays for compiling the fused kernel in a new installation.
    with serving("--backend", "torch", command=[home / "bin/gatedffn"], cwd=tmp_path) as server:
        response = server.http.post("/activations/swiglu", json={"gate": 1, "up": 2})
        assert response.json()["y"] == pytest.approx(1.4621172)
        assert server.http.post("/ffn/swiglu", json={"x": [1, 2, 3, 4]}).json()["shape"] == [4]
        for page in ("/", "/static/explorer.js", "/docs", "/swagger/swagger-ui-bundle.js"):
            assert server.http.get(page).status_code == 200
