"""Requests a second through the whole server, beside batched torch behind the same HTTP layer."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import processes, wrk
from benchmarks.layers import Layer
from benchmarks.timing import table
from gatedffn_kernels import reference

SERVERS = {
    "ours": ("gatedffn", "triton"),
    "--backend torch": ("gatedffn", "torch"),
    "eager torch": ("benchmarks.gpu.eager_server", "torch"),
}
CELLS = ((1, 1), (1, 64), (128, 64))  # rows and clients
SATURATED = 0.85


def report(device: torch.device, sizes: Sequence[str], seconds: int) -> str:
    header = ("layer", "rows", "clients", "server", "requests/s", "p99 ms", "failed", "GPU busy", "cores", "limit")
    lines = [line for size in dict.fromkeys((sizes[0], sizes[-1])) for line in _measure(device, size, seconds)]
    method = "Binary bfloat16 requests from wrk. The GPU counts as busy while it has a batch, copies included."
    return f"{method}\n\n{table(header, lines)}"


def _measure(device: torch.device, size: str, seconds: int) -> Iterator[tuple[object, ...]]:
    layer = Layer.seeded(size)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        arguments = ("serve", layer.save(folder), "--device", device, "--backend")
        servers = {
            name: running.enter_context(
                processes.launch([sys.executable, "-m", module, *arguments, backend], "/health/ready")
            )
            for name, (module, backend) in SERVERS.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        for (rows, clients), (name, server) in product(CELLS, servers.items()):
            x = layer.rows(rows).bfloat16()
            request = wrk.safetensors_request("/ffn/swiglu", {"x": x})
            answer = httpx.post(
                server.url + request.paths[0],
                headers=request.headers,
                content=request.body,
                timeout=60,
                trust_env=False,
            )
            error = reference.row_error(request.read(answer.raise_for_status())[:2], layer.exact(x[:2])[0])
            if not error <= reference.tolerance(x.dtype, device):
                raise RuntimeError(f"{name} is off by {error:.1e}")
            before = _busy_seconds(server)
            rate = wrk.measure(server, request, clients, seconds)
            busy, cores = min(1, (_busy_seconds(server) - before) / seconds), rate.cpu_seconds * rate.per_second
            limit = "the round trip" if clients == 1 else "the batches" if busy > SATURATED else "the event loop"
            figures = f"{rate.per_second:,.0f}", f"{rate.p99_seconds * 1e3:.2f}", rate.failures
            yield size, rows, clients, name, *figures, f"{busy:.0%}", f"{cores:.1f}", limit


def _busy_seconds(server: processes.Server) -> float:
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", trust_env=False).text)
    return next(each.samples[0].value for each in families if each.name == "gatedffn_engine_busy_seconds")
