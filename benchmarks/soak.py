"""A million mixed requests on loopback, some bad and some hanging up, while workers are killed.

Every response is checked.

python -m benchmarks.soak [REQUESTS]
"""

import asyncio
import random
import sys
import time
from collections import Counter
from typing import NamedTuple

import aiohttp
import numpy as np
import orjson
import torch
import uvloop

from benchmarks.layers import Layer
from benchmarks.processes import Server
from benchmarks.timing import table
from gatedffn.codecs import Array, binary
from gatedffn_kernels import reference
from gatedffn_kernels.arrays import to_array

REQUESTS = 1_000_000
TIMEOUT_SECONDS = 900
CLIENTS = 48
CASES = 4000
BAD_SHARE, HANG_UP_SHARE = 0.05, 0.005
SAMPLES = 10  # of the server's memory; after each, a worker is killed
COUNTS = ("right", "expected errors", "hung up", "wrong", "cut off", "connections of killed workers")


class Case(NamedTuple):
    path: str
    media_type: str
    body: bytes
    status: int
    expected: Array | None = None  # float64
    tolerance: float = 0.0

    def accepts(self, status: int, body: bytes) -> bool:
        if status != self.status or self.expected is None:
            return status == self.status and b'"detail"' in body
        y = binary.decode(body)[0]["y"] if self.media_type == binary.MEDIA_TYPE else np.array(orjson.loads(body)["y"])
        if y.shape != self.expected.shape:
            return False
        error, size = (np.linalg.norm(each, axis=-1) for each in (y.astype(float) - self.expected, self.expected))
        return bool((error <= self.tolerance * size).all())


def run(requests: int = REQUESTS) -> str:
    resident, posted, rng = Layer.seeded("64x160"), Layer.seeded("6x10"), random.Random(0)
    torch.manual_seed(0)
    good = [_good_case(rng, resident, posted) for _ in range(CASES)]
    cases = [_bad_case(rng, case) if number < BAD_SHARE * CASES else case for number, case in enumerate(good)]
    with resident.served() as server:
        began = time.monotonic()
        tally, memory = uvloop.run(_soak(server, cases, requests))
        seconds = time.monotonic() - began
    if tally["wrong"] or tally["cut off"] > SAMPLES * CLIENTS:
        raise RuntimeError(f"the soak failed: {dict(tally)}")
    counts, sizes = [f"{tally[name]:,}" for name in COUNTS], " ".join(f"{each >> 20}" for each in memory)
    return table((*COUNTS, "seconds", "server's MiB after each tenth"), [[*counts, f"{seconds:.0f}", sizes]])


def _good_case(rng: random.Random, resident: Layer, posted: Layer) -> Case:
    is_json = rng.random() < 0.4
    dtype = torch.float32 if is_json else rng.choice([torch.float32, torch.bfloat16, torch.float16])
    kind = rng.choices(["resident", "posted", "activation"], [8, 1, 1])[0]
    rows = rng.choices([1, 3, 17, 300], [700, 250, 49, 1])[0]
    layer = posted if kind == "posted" else resident
    x = torch.randn(rows, len(layer.tensors["w_up"])).to(dtype)
    tensors = {"x": x, **(posted.tensors if kind == "posted" else {})}
    if kind == "activation":
        path, expected = "/activations/mish", reference.ACTIVATIONS["mish"](x.double(), x)
    else:
        path, expected = "/ffn/swiglu", layer.exact(x)[0]
    if is_json:
        media_type, body = "application/json", orjson.dumps({name: each.tolist() for name, each in tensors.items()})
    else:
        arrays = {name: to_array(each) for name, each in tensors.items()}
        media_type, body = binary.MEDIA_TYPE, b"".join(binary.encode(arrays))
    return Case(
        path,
        media_type,
        body,
        200,
        expected.numpy(),
        reference.tolerance(dtype, "cuda" if torch.cuda.is_available() else "cpu"),
    )


def _bad_case(rng: random.Random, case: Case) -> Case:
    return rng.choice(
        [
            Case(case.path, case.media_type, case.body[: rng.randrange(len(case.body))], 400),
            Case(case.path + "?colour=red", case.media_type, case.body, 422),
            Case(case.path + "x", case.media_type, case.body, 404),
            Case(case.path, "application/json", b'{"x": [[1, 2], [3, null]]}', 422),
            Case("/ffn/swiglu", "application/json", b'{"x": [1, 2, 3]}', 422),
        ]
    )


async def _soak(server: Server, cases: list[Case], requests: int) -> tuple[Counter[str], list[int]]:
    tally: Counter[str] = Counter()
    memory: list[int] = []
    numbers, rng = iter(range(1, requests + 1)), random.Random(1)

    async def client(http: aiohttp.ClientSession) -> None:
        for number in numbers:
            case = rng.choice(cases)
            hangs_up = rng.random() < HANG_UP_SHARE
            tally[await (_hang_up(server, case, rng.random() < 0.5) if hangs_up else _ask(http, case))] += 1
            if number % (requests // SAMPLES) == 0:
                memory.append(server.memory())
                victim = rng.choice(server.children("server"))
                tally["connections of killed workers"] += len(victim.net_connections())
                victim.kill()

    async with aiohttp.ClientSession(server.url) as http, asyncio.timeout(TIMEOUT_SECONDS):
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))
    return tally, memory


async def _ask(http: aiohttp.ClientSession, case: Case) -> str:
    try:
        async with http.post(case.path, data=case.body, headers={"content-type": case.media_type}) as response:
            is_right = case.accepts(response.status, await response.read())
    except aiohttp.ClientError:
        return "cut off"
    return "wrong" if not is_right else "right" if case.status == 200 else "expected errors"


async def _hang_up(server: Server, case: Case, midway: bool) -> str:
    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = f"POST {case.path} HTTP/1.1\r\nContent-Type: {case.media_type}\r\nContent-Length: {len(case.body)}\r\n\r\n"
    writer.write(head.encode() + case.body[: len(case.body) // (1 + midway)])
    writer.close()
    return "hung up"


if __name__ == "__main__":
    print(run(*map(int, sys.argv[1:])))
