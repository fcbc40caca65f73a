"""A server on its default limits, offered more than it can take, on loopback.

python -m benchmarks.overload
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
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
MIB = 1 << 20


def run() -> str:
    with tempfile.TemporaryDirectory() as folder, gatedffn(Layer.seeded(LAYER).save(folder)) as server:
        rows = [*uvloop.run(_flood(server)), *uvloop.run(_growth(server)), _refusal(server), _goodput(server, folder)]
    return table(("trial", "measured", "target"), rows)


def _body(rows: int) -> bytes:
    return b"".join(binary.encode({"x": np.ones((rows, D_MODEL), np.float32)}))


async def _post(http: aiohttp.ClientSession, body: bytes) -> int:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), MIB):
            yield body[start : start + MIB]

    async with http.post("/ffn", data=pieces(), headers=HEADERS | {"content-length": str(len(body))}) as response:
        async for _ in response.content.iter_any():
            pass
        return response.status


async def _slowest_while(work: asyncio.Future[Any], call: Callable[[], Awaitable[float]]) -> float:
    slowest = 0.0
    while not work.done():
        slowest = max(slowest, await call())
        await asyncio.sleep(PROBE_SECONDS)
    return slowest


async def _flood(server: Server) -> list[tuple[str, ...]]:
    body, before = _body(FLOOD_ROWS), server.process.memory_info().rss

    async def probe() -> float:
        """By another process, as this one is busy sending."""
        command = ["curl", "-sf", "--noproxy", "*", "-o", "/dev/null", "-w", "%{time_total}", server.url + "/health"]
        return float(await asyncio.to_thread(subprocess.check_output, command))

    async with aiohttp.ClientSession(server.url) as http:
        flood = asyncio.gather(*(_post(http, body) for _ in range(FLOOD_CLIENTS)))
        slowest = await _slowest_while(flood, probe)
    status = dict(line.split(":", 1) for line in Path(f"/proc/{server.process.pid}/status").read_text().splitlines())
    growth = 1024 * int(status["VmHWM"].split()[0]) - before
    outcomes = ", ".join(f"{count} × {code}" for code, count in sorted(Counter(flood.result()).items()))
    offered = f"{FLOOD_CLIENTS * len(body) / MIB / 1024:.0f} GiB of bodies at once ({outcomes})"
    return [
        (f"{offered}: growth in memory", f"{growth / MIB:,.0f} MiB", "under 1,536 MiB"),
        ("the slowest `/health` meanwhile", f"{slowest * 1e3:.0f} ms", "under 250 ms"),
    ]


async def _growth(server: Server) -> list[tuple[str, ...]]:
    row, seconds = _body(1), []
    async with aiohttp.ClientSession(server.url) as http:

        async def timed(body: bytes) -> float:
            began = time.perf_counter()
            await _post(http, body)
            return time.perf_counter() - began

        for body in (_body(4_000), _body(40_000)):
            large = asyncio.ensure_future(timed(body))
            slowest = await _slowest_while(large, lambda: timed(row))
            seconds.append(large.result())
    return [
        ("time for 40,000 rows ÷ time for 4,000", f"{seconds[1] / seconds[0]:.1f}×", "about 10×"),
        ("the slowest one-row request meanwhile", f"{slowest * 1e3:.0f} ms", "not starved"),
    ]


def _refusal(server: Server) -> tuple[str, ...]:
    with httpx.Client(headers=HEADERS, trust_env=False) as http:
        began = time.perf_counter()
        status = http.post(server.url + "/ffn", content=iter([bytes(MIB)] * 300)).status_code
        seconds = time.perf_counter() - began
    return f"a {status} for 300 MiB in chunks, from a client that sends it all first", f"{seconds:.2f} s", "under 1 s"


def _goodput(server: Server, folder: str) -> tuple[str, ...]:
    def answered(*flags: object) -> float:
        report = Path(folder, "load.json")
        command = ["loadtest", server.url, "--rows", LOAD_ROWS, "--seconds", LOAD_SECONDS, "--json", report, *flags]
        subprocess.run([sys.executable, "-m", "gatedffn", *map(str, command)], check=True, stdout=sys.stderr)
        return json.loads(report.read_text())["stages"][0]["requests_per_second"]

    peak = answered("--concurrency", 8)
    return "answers/s at three times capacity ÷ peak", f"{answered('--rate', round(3 * peak)) / peak:.0%}", "over 80%"


if __name__ == "__main__":
    print(run())
