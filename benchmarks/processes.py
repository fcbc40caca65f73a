"""Servers as child processes on loopback."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.environment import NO_TELEMETRY, ROOT

START_SECONDS = 300
STOP_SECONDS = 10
IDLE_SECONDS = 0.1  # ten ticks of the clock that counts a process's CPU time


@dataclass(frozen=True)
class Server:
    process: psutil.Popen
    port: int
    log: Path
    ready_path: str

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        with httpx.Client(trust_env=False) as http:
            while self.process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(self.url + self.ready_path).is_success:
                        return
                time.sleep(0.05)
        raise RuntimeError(f"{self.process.args} did not start:\n{self.log.read_text()}")

    def cpu_seconds(self) -> float:
        """Of the server and its workers."""
        return sum(sum(each.cpu_times()[:2]) for each in (self.process, *self.process.children(recursive=True)))

    def wait_until_idle(self) -> None:
        """A server may go on with what its clients left behind, and that must not slow the next contender."""
        for _ in range(int(STOP_SECONDS / IDLE_SECONDS)):
            used = self.cpu_seconds()
            time.sleep(IDLE_SECONDS)
            if self.cpu_seconds() - used < IDLE_SECONDS / 4:
                return


@contextmanager
def launch(command: Sequence[object], ready_path: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs `COMMAND --port N` until the block ends. It does not wait, so that several servers can start at once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GATEDFFN_")}
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        process = psutil.Popen(
            [*map(str, command), "--port", str(port)],
            env={**inherited, **NO_TELEMETRY, "TMPDIR": scratch, **(env or {})},
            cwd=ROOT,
            stdout=log,
            stderr=log,
        )
        try:
            yield Server(process, port, Path(log.name), ready_path)
        finally:
            _stop(process)


@contextmanager
def gatedffn(*arguments: object, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """`gatedffn serve ARGUMENTS`, once it is ready."""
    with launch([sys.executable, "-m", "gatedffn", "serve", *arguments], "/health/ready", env) as server:
        server.wait_until_ready()
        yield server


def _stop(process: psutil.Popen) -> None:
    if process.poll() is not None:
        return
    workers = process.children(recursive=True)
    process.terminate()
    psutil.wait_procs([process], STOP_SECONDS)
    for each in psutil.wait_procs([process, *workers], IDLE_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
