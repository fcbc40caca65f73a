"""Servers as child processes on loopback."""

import os
import re
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.environment import NO_TELEMETRY, ROOT

START_SECONDS = 300
STOP_SECONDS = 10
SAMPLE_SECONDS = 0.02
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

    def children(self, kind: str) -> list[psutil.Process]:
        """gatedffn's workers, for "server", or its engines."""
        found = []
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if f"gatedffn.{kind}" in child.cmdline() else []
        return found

    def cpu_seconds(self) -> float:
        """Of all its processes."""
        return cpu_seconds([self.process, *self.process.children(recursive=True)])

    def memory(self) -> int:
        """Resident in all of gatedffn's processes. Only a worker's own shared memory counts, so it counts once."""
        engines, total = self.children("engine"), 0
        for process in (self.process, *self.process.children()):
            with suppress(OSError, ValueError):  # it has just died
                total += status_bytes(process, "VmRSS") - (process in engines) * status_bytes(process, "RssShmem")
        return total

    @contextmanager
    def sampling_memory(self) -> Iterator[list[int]]:
        """Samples of `memory`, taken while the block runs."""
        samples, done = [self.memory()], threading.Event()

        def sample() -> None:
            while not done.wait(SAMPLE_SECONDS):
                samples.append(self.memory())

        with ThreadPoolExecutor(1) as pool:
            pool.submit(sample)
            try:
                yield samples
            finally:
                done.set()

    def metrics(self) -> Counter[str]:
        """gatedffn's, each summed over its labels."""
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(httpx.get(f"{self.url}/metrics", trust_env=False).text):
            for sample in family.samples:
                totals[sample.name.removeprefix("gatedffn_")] += sample.value
        return totals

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
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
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


def launch_gatedffn(
    *arguments: object, env: Mapping[str, str] | None = None, patch: str | None = None
) -> AbstractContextManager[Server]:
    """`gatedffn serve ARGUMENTS`, with one of the patches in `patched` if it is named."""
    program = ("benchmarks.patched", patch) if patch else ("gatedffn",)
    return launch([sys.executable, "-m", *program, "serve", *arguments], "/health/ready", env)


@contextmanager
def gatedffn(*arguments: object, env: Mapping[str, str] | None = None, patch: str | None = None) -> Iterator[Server]:
    """The same, once it is ready."""
    with launch_gatedffn(*arguments, env=env, patch=patch) as server:
        server.wait_until_ready()
        yield server


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def status_bytes(process: psutil.Process, field: str) -> int:
    """One of the sizes that Linux gives in /proc."""
    (kib,) = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(kib) << 10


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
