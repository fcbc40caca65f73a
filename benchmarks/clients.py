"""What a call costs in Python, with gatedffn's clients and with others."""

import asyncio
import statistics
import time
from collections.abc import Callable
from functools import partial

import httpx
import numpy as np
import safetensors.numpy
import torch
import tritonclient.http

from benchmarks.interfaces import FEW_ROWS, LAYER, MANY_ROWS
from benchmarks.layers import Layer
from benchmarks.timing import check_output, microseconds, table
from gatedffn.client import AsyncClient, Client
from gatedffn.codecs import Array, binary

ROUNDS = 5
CALLS = {FEW_ROWS: 200, MANY_ROWS: 8}  # in a round, one after another

Calls = Callable[[Array, int], Array]  # makes this many calls, and returns the last result


def python_client() -> str:
    layer, lines = Layer.seeded(LAYER), []
    with (
        layer.served() as server,
        Client(server.url) as client,
        asyncio.Runner() as runner,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as triton,
    ):
        async_client = AsyncClient(server.url)
        contenders: dict[str, Calls] = {
            "`Client`": partial(_repeat, client.ffn),
            "`AsyncClient`": lambda x, count: runner.run(_repeat_async(async_client, x, count)),
            "httpx": partial(_repeat, partial(_by_httpx, http)),
            "tritonclient": partial(_repeat, partial(_by_triton, triton)),
        }
        for rows, count in CALLS.items():
            x = layer.rows(rows)
            for name, calls in contenders.items():
                check_output(name, torch.tensor(calls(x.numpy(), 1)), layer.exact(x)[0])
            rounds = [{name: _time(each, x.numpy(), count) for name, each in contenders.items()} for _ in range(ROUNDS)]
            cpu, wall = ({name: statistics.median(r[name][i] for r in rounds) for name in contenders} for i in (0, 1))
            for name in contenders:
                share = f"{cpu[name] / cpu['tritonclient']:.2f}×"
                lines.append((rows, name, microseconds(cpu[name]), share, microseconds(wall[name])))
        runner.run(async_client.close())
    header = ("rows", "client", "the caller's CPU, µs", "÷ tritonclient's", "latency, µs")
    return f"One request at a time, of float32 rows, to a {LAYER} SwiGLU module.\n\n{table(header, lines)}"


def _time(calls: Calls, x: Array, count: int) -> tuple[float, float]:
    """A call's CPU time in this thread, the system's included, and its wall time."""
    cpu, wall = time.thread_time(), time.perf_counter()
    calls(x, count)
    return (time.thread_time() - cpu) / count, (time.perf_counter() - wall) / count


def _repeat(call: Callable[[Array], Array], x: Array, count: int) -> Array:
    for _ in range(count):
        y = call(x)
    return y


async def _repeat_async(client: AsyncClient, x: Array, count: int) -> Array:
    for _ in range(count):
        y = await client.ffn(x)
    return y


def _by_httpx(http: httpx.Client, x: Array) -> Array:
    response = http.post("/ffn", content=safetensors.numpy.save({"x": x}), headers={"content-type": binary.MEDIA_TYPE})
    return safetensors.numpy.load(response.raise_for_status().content)["y"]


def _by_triton(triton: tritonclient.http.InferenceServerClient, x: Array) -> Array:
    given = tritonclient.http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    return np.asarray(triton.infer("layer", [given]).as_numpy("y"))


if __name__ == "__main__":
    print(python_client())
