"""Load from wrk, on servers whose responses have been checked."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import httpx
import orjson
import safetensors.torch
import torch
from torch import Tensor

from benchmarks.processes import Server
from benchmarks.timing import check_output

SCRIPT = Path(__file__).with_suffix(".lua")
TIMEOUT_SECONDS = 20


class Request(NamedTuple):
    paths: Sequence[str]  # taken in turn
    headers: Mapping[str, str]
    body: bytes
    read: Callable[[httpx.Response], Tensor]  # the numbers in a response


class Rate(NamedTuple):
    per_second: float  # of successful responses
    p99_seconds: float
    failures: int
    cpu_seconds: float  # the server's, for each response

    def summary(self) -> str:
        failed = f", {self.failures} failed" if self.failures else ""
        return f"{self.per_second:,.0f} ({self.p99_seconds * 1e3:,.{2 if self.p99_seconds < 0.01 else 0}f}{failed})"


def safetensors_request(path: str, tensors: Mapping[str, Tensor], output: str = "y") -> Request:
    body = safetensors.torch.save(dict(tensors))
    headers = {"Content-Type": "application/x-safetensors"}
    return Request([path], headers, body, lambda response: safetensors.torch.load(response.content)[output])


def json_request(path: str, document: object, read: Callable[[httpx.Response], object]) -> Request:
    """Tensors are written with the fewest digits that keep their value."""
    body = orjson.dumps(document, default=Tensor.numpy, option=orjson.OPT_SERIALIZE_NUMPY)
    return Request([path], {"Content-Type": "application/json"}, body, lambda response: torch.tensor(read(response)))


def check(name: str, server: Server, request: Request, expected: Tensor) -> None:
    """`expected` is the response at the request's first path, in float64."""
    url = server.url + request.paths[0]
    response = httpx.post(url, headers=request.headers, content=request.body, timeout=120, trust_env=False)
    if response.status_code != 200:
        raise RuntimeError(f"{name} returned {response.status_code}: {response.text[:300]}\n{server.log.read_text()}")
    check_output(name, request.read(response), expected)


def measure(server: Server, request: Request, clients: int, seconds: int, threads: int = 1) -> Rate:
    command = [
        "wrk",
        f"-t{threads}",
        f"-c{clients}",
        f"-d{seconds}",
        f"--timeout={TIMEOUT_SECONDS}",
        f"--script={SCRIPT}",
    ]
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(request.body)
        command += [server.url, "--", body.name, " ".join(request.paths), *chain(*request.headers.items())]
        before = server.cpu_seconds()
        report = json.loads(subprocess.check_output(command).splitlines()[-1])
        used = server.cpu_seconds() - before
    server.wait_until_idle()
    good, failures = report["answered"] - report["refused"], report["refused"] + report["broken"]
    return Rate(good / report["microseconds"] * 1e6, report["p99"] / 1e6, failures, used / max(good, 1))


def compete(
    title: str, entries: Mapping[str, tuple[Server, Request]], clients: int, seconds: int, repeats: int
) -> dict[str, Rate]:
    """Each entry's best run. They take turns, so that noise on the machine affects them all alike."""
    runs = [{name: measure(*entry, clients, seconds) for name, entry in entries.items()} for _ in range(repeats)]
    best = {name: max(run[name] for run in runs) for name in entries}
    for name, rate in best.items():
        rates = " ".join(f"{run[name].per_second:,.0f}" for run in runs)
        print(
            f"{title}: {name}: {rates} requests/s, p99 {rate.p99_seconds * 1e3:.2f} ms, "
            f"{rate.cpu_seconds * 1e6:,.0f} µs of CPU each, {rate.failures} failed",
            file=sys.stderr,
        )
    return best
