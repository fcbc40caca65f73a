"""Outside programs that tests drive. `.ci/install-tools` installs them."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SEARCHED = (str(ROOT / ".tools/bin"), sysconfig.get_path("scripts"), *os.get_exec_path())


def unavailable(reason):
    """Skips the test, or in CI fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_tool(name):
    path = shutil.which(name, path=os.pathsep.join(SEARCHED))
    if path is None:
        unavailable(f"{name} is not installed; see .ci/install-tools")
    return path


def run_tool(name, *arguments, env=None, succeeds=True, cwd=ROOT, **options):
    """The finished process, whose exit status is checked against `succeeds`."""
    line = [find_tool(name), *map(str, arguments)]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GATEDFFN_")} | (env or {})
    done = subprocess.run(line, env=environment, cwd=cwd, capture_output=True, text=True, check=False, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done
