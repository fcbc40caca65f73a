import json
import os
import pty
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from gatedffn.cli import app
from gatedffn.commands.loadtest.plan import Plan
from gatedffn.commands.loadtest.run import run
from gatedffn.errors import NotFoundError, SetupError, UnauthorizedError, UnreachableError
from support.server import COMMAND, run_command, serving

KEY = "loadtest-key"
ONLY = ("--only", "[ab].*", "--only", "c.*.[0-5]")  # half of the mixture


@pytest.fixture(scope="module")
def server():
    with serving(
        "a=random:swiglu:64x192:bfloat16",
        "b=random:gelu:48x96",
        "c=random:swiglu:32x48x12",
        *ONLY,
        "--backend",
        "torch",
        key=KEY,
    ) as server:
        yield server


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("GATEDFFN_API_KEY", KEY)


def test_the_command_agrees_with_the_servers_own_counts_and_never_imports_torch(server, tmp_path):
    served = server.metric("requests_total", route="/ffn", status="200")
    flags = ["--rows", 3, "--concurrency", "1,16", "--rate", 100, "--seconds", 0.3]
    files = ["--json", tmp_path / "out.json", "--report", tmp_path / "out.html"]
    done = run_command("loadtest", server.url, *flags, *files, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stdout
    assert "numpy" in done.stderr
    assert "torch" not in done.stderr

    results = json.loads((tmp_path / "out.json").read_text())
    alone, together, paced = stages = results["stages"]
    assert [(each["loop"], each["level"]) for each in stages] == [("closed", 1), ("closed", 16), ("open", 100)]
    sent = results["distinct_requests"] + sum(each["right"] for each in stages)
    assert server.metric("requests_total", route="/ffn", status="200") - served == sent
    assert (alone["mean_batch_requests"], alone["mean_batch_rows"]) == (1, 3)
    assert together["mean_batch_requests"] > 1
    assert paced["right"] + paced["unsent"] == 30
    assert "16 clients" in done.stdout
    assert KEY not in done.stdout + (tmp_path / "out.json").read_text() + (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("encoding", ["binary", "json"])
def test_a_sound_server_passes_in_each_encoding_and_dtype(server, encoding, dtype):
    name = server.http.get("/modules").json()["modules"][1]["name"]
    results = run(Plan(server.url, name, 2, encoding, dtype, concurrency=[16], seconds=0.2))
    assert (results.module["d_model"], results.faults) == (48, [])


@pytest.mark.parametrize("encoding", ["binary", "json"])
def test_a_walk_passes_through_dense_modules_and_a_part_of_a_mixture(server, encoding):
    results = run(Plan(server.url, rows=3, encoding=encoding, concurrency=[4], walk=True, top_k=2, seconds=0.2))
    assert (results.modules, results.top_k, results.faults) == (3, 2, [])


def test_a_missed_threshold_exits_with_1_and_a_terminal_shows_progress(server):
    screen, terminal = pty.openpty()
    line = [*COMMAND, "loadtest", server.url, "--concurrency", "2", "--seconds", "0.7", "--max-p99-ms", "0.001"]
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=terminal, text=True, check=False)
    os.write(terminal, b"\n")  # so that there is something to read in any case
    progress = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert done.returncode == 1
    assert "but --max-p99-ms is 0.001" in done.stdout
    assert "2 clients" in progress


def test_mistakes_are_named_before_any_load(server, tmp_path, monkeypatch):
    with pytest.raises(NotFoundError, match="nothing"):
        run(Plan(server.url, module="nothing"))
    with pytest.raises(SetupError, match="--rows is"):
        run(Plan(server.url, rows=10**9))
    with pytest.raises(SetupError, match="--module matches no module"):
        run(Plan(server.url, module="d.*", walk=True))
    with pytest.raises(SetupError, match=r"--top-k is 13, but .* has 12 experts"):
        run(Plan(server.url, walk=True, top_k=13))
    with pytest.raises(SetupError, match="cannot write"):
        run(Plan(server.url, report=tmp_path / "absent" / "out.html"))
    monkeypatch.delenv("GATEDFFN_API_KEY")
    with pytest.raises(UnauthorizedError):
        run(Plan(server.url))
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(UnreachableError):
            run(Plan(f"http://127.0.0.1:{bound.getsockname()[1]}"))


@pytest.mark.parametrize(
    "flag", ["--concurrency=1,,8", "--concurrency=0", "--concurrency=1.5", "--rate=nan", "--seconds=inf", "--rows=0"]
)
def test_a_bad_flag_is_named(server, flag):
    result = CliRunner().invoke(app, ["loadtest", server.url, flag])
    assert result.exit_code == 2
    assert flag.split("=")[0] in result.output


def test_there_is_no_default_target():
    result = CliRunner().invoke(app, ["loadtest"])
    assert (result.exit_code, "Missing argument" in result.output) == (2, True)
