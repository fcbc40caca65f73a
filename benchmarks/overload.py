"""A server on its default limits, offered more than it can take, on loopback.

python -m benchmarks.overload
"""

import asyncio
import io
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import numpy as np
import uvloop

from benchmarks.layers import Layer
from benchmarks.processes import Server, gatedffn
from benchmarks.timing import table
from gatedffn.codecs import binary

LAYER, D_MODEL = "576x1536", 576
HEADERS = {"content-type": binary.MEDIA_TYPE}
FLOOD_CLIENTS, FLOOD_ROWS = 64, 29_000  # 64 MiB each, 4 GiB in all
PROBE_SECONDS = 0.02
LOAD_ROWS, LOAD_SECONDS = 128, 8
MANY_MODULES = 2000
MIB = 1 << 20

Line = tuple[str, str]


def run() -> str:
    with tempfile.TemporaryDirectory() as folder, gatedffn(Layer.seeded(LAYER).save(folder)) as server:
        lines = [
            *uvloop.run(_flood(server)),
            *uvloop.run(_large_requests(server)),
            _oversized_body(server),
            _goodput(server, folder),
        ]
    sources = [f"model.layers.{number}.mlp=random:relu:4x4" for number in range(MANY_MODULES)]
    with gatedffn(*sources, "--workers=1") as server:
        lines += uvloop.run(_bad_requests(server))
    return table(("trial", "measured"), lines)


def _body(rows: int) -> bytes:
    return b"".join(binary.encode({"x": np.ones((rows, D_MODEL), np.float32)}))


async def _post(http: aiohttp.ClientSession, body: bytes, path: str = "/ffn") -> int:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), MIB):
            yield body[start : start + MIB]

    async with http.post(path, data=pieces(), headers=HEADERS | {"content-length": str(len(body))}) as response:
        async for _ in response.content.iter_any():
            pass
        return response.status


async def _slowest_while(work: asyncio.Future[Any], call: Callable[[], Awaitable[float]]) -> float:
    slowest = 0.0
    while not work.done():
        slowest = max(slowest, await call())
        await asyncio.sleep(PROBE_SECONDS)
    return slowest


async def _probe(server: Server) -> float:
    """The seconds that /health takes. curl asks, since this process is busy sending."""
    command = ["curl", "-sf", "--noproxy", "*", "-o", "/dev/null", "-w", "%{time_total}", server.url + "/health"]
    return float(await asyncio.to_thread(subprocess.check_output, command))


async def _flood(server: Server) -> list[Line]:
    body = _body(FLOOD_ROWS)
    async with aiohttp.ClientSession(server.url) as http:
        with server.sampling_memory() as samples:
            flood = asyncio.gather(*(_post(http, body) for _ in range(FLOOD_CLIENTS)))
            slowest = await _slowest_while(flood, partial(_probe, server))
    outcomes = ", ".join(f"{count} × {code}" for code, count in sorted(Counter(flood.result()).items()))
    offered = f"{FLOOD_CLIENTS * len(body) / MIB / 1024:.0f} GiB of bodies at once ({outcomes})"
    return [
        (f"{offered}: growth in memory", f"{(max(samples) - samples[0]) / MIB:,.0f} MiB"),
        ("the slowest `/health` meanwhile", f"{slowest * 1e3:.0f} ms"),
    ]


async def _bad_requests(server: Server) -> list[Line]:
    """On a server with one worker, so that no other worker can respond to the probes."""
    faulty_json = b'{"x": [' + b"[0.5, 0.25, 0.125, 1.5], " * 800_000 + b"[0, 0, 0, null]]}"
    absent = [{"x": [0], "module": f"model.layers.{number}.mlp.gate"} for number in range(160)]
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:

        async def post(status: int, **options: Any) -> None:
            async with http.post("/ffn", headers={"content-type": "application/json"}, **options) as response:
                if response.status != status:
                    raise RuntimeError(f"expected {status}, but got {await response.text()}")

        lines = []
        for title, requests in (
            ("20 MB of JSON rows whose last number is null", lambda: [post(422, data=io.BytesIO(faulty_json))]),
            (
                f"160 requests for absent modules, among {MANY_MODULES:,}",
                lambda: [post(404, json=each) for each in absent],
            ),
        ):
            slowest = await _slowest_while(asyncio.gather(*requests()), partial(_probe, server))
            lines.append((f"the slowest `/health` beside {title}", f"{slowest * 1e3:.0f} ms"))
        return lines


async def _large_requests(server: Server) -> list[Line]:
    row, seconds = _body(1), []
    async with aiohttp.ClientSession(server.url) as http:

        async def timed(body: bytes, path: str = "/ffn") -> float:
            began = time.perf_counter()
            await _post(http, body, path)
            return time.perf_counter() - began

        for body in (_body(4_000), _body(40_000)):
            large = asyncio.ensure_future(timed(body))
            slowest = await _slowest_while(large, lambda: timed(row))
            seconds.append(large.result())
        activation = asyncio.ensure_future(timed(_body(45_000), "/activations/mish"))
        beside_activation = await _slowest_while(activation, lambda: timed(row))
    return [
        ("time for 40,000 rows ÷ time for 4,000", f"{seconds[1] / seconds[0]:.1f}×"),
        ("the slowest one-row request meanwhile", f"{slowest * 1e3:.0f} ms"),
        ("the slowest one-row request beside a 99 MiB activation", f"{beside_activation * 1e3:.0f} ms"),
    ]


def _oversized_body(server: Server) -> Line:
    with httpx.Client(headers=HEADERS, trust_env=False) as http:
        began = time.perf_counter()
        status = http.post(server.url + "/ffn", content=iter([bytes(MIB)] * 300)).status_code
        seconds = time.perf_counter() - began
    return f"a {status} for 300 MiB in chunks, from a client that sends it all first", f"{seconds:.2f} s"


def _goodput(server: Server, folder: str) -> Line:
    def throughput(*flags: object) -> float:
        report = Path(folder, "load.json")
        command = ["loadtest", server.url, "--rows", LOAD_ROWS, "--seconds", LOAD_SECONDS, "--json", report, *flags]
        subprocess.run([sys.executable, "-m", "gatedffn", *map(str, command)], check=True, stdout=sys.stderr)
        return json.loads(report.read_text())["stages"][0]["requests_per_second"]

    peak = throughput("--concurrency", 8)
    return "responses/s at three times capacity ÷ peak", f"{throughput('--rate', round(3 * peak)) / peak:.0%}"


if __name__ == "__main__":
    print(run())
