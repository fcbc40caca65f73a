"""The other HTTP routes, under wrk."""

import json
from collections.abc import Iterable, Iterator
from itertools import cycle, product
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import wrk
from benchmarks.interfaces import FEW_ROWS, LAYER, MANY_ROWS, MODEL
from benchmarks.layers import Layer
from benchmarks.processes import Server, gatedffn
from benchmarks.serving.contenders import BODIES, OCTETS, US, inference_request, read_floats, request_for
from benchmarks.timing import microseconds, race, table
from gatedffn.client import Client
from gatedffn.loader import find_modules
from gatedffn_kernels import FusedExperts, reference

SECONDS, REPEATS = 1, 2
SMALL_LAYER = "88x232"
ELEMENTS = (300, 3_000_000)
PLAIN_TORCH = ("--backend", "torch")


class Entry(NamedTuple):
    server: Server
    request: wrk.Request
    expected: Tensor


class Trial(NamedTuple):
    title: str
    clients: int
    ours: Entry
    peer: Entry


def posted_weights() -> str:
    def cases() -> Iterator[tuple[str, wrk.Request, Tensor]]:
        for size, rows, dtype in (
            (SMALL_LAYER, FEW_ROWS, "float32"),
            (LAYER, FEW_ROWS, "float32"),
            (LAYER, FEW_ROWS, "bfloat16"),
            (LAYER, MANY_ROWS, "bfloat16"),
        ):
            layer = Layer.seeded(size)
            x, weights = layer.rows(rows), {name: w.to(getattr(torch, dtype)) for name, w in layer.tensors.items()}
            request = wrk.safetensors_request("/ffn/swiglu", {"x": x, **weights})
            yield f"{size.replace('x', '×')} in {dtype}, {rows} rows", request, layer.exact(x)[0]

    return _beside_plain_torch("Posted weights", cases())


def activations() -> str:
    def cases() -> Iterator[tuple[str, wrk.Request, Tensor]]:
        for size in ELEMENTS:
            x, up = torch.randn(2, size // 100, 100, generator=torch.Generator().manual_seed(0))
            exact = x.double().requires_grad_()
            gelu, silu, mish = (reference.ACTIVATIONS[name](exact, torch.empty(0)) for name in ("gelu", "silu", "mish"))
            for path, tensors, output, expected in (
                ("gelu", {"x": x}, "y", gelu),
                ("swiglu", {"gate": x, "up": up}, "y", silu * up),
                ("mish?derivative=true", {"x": x}, "dx", torch.autograd.grad(mish.sum(), exact)[0]),
            ):
                request = wrk.safetensors_request(f"/activations/{path}", tensors, output)
                yield f"`{path}`, {size:,} elements", request, expected.detach()

    return _beside_plain_torch("`/activations`", cases())


def hidden() -> str:
    layer = Layer.seeded(LAYER)

    def trials(server: Server) -> Iterator[Trial]:
        for rows in (FEW_ROWS, MANY_ROWS):
            x = layer.rows(rows)
            y, inner = layer.exact(x)
            both = wrk.safetensors_request("/ffn/swiglu?hidden=true", {"x": x}, "hidden")
            yield Trial(f"{rows} rows", 1, Entry(server, both, inner), Entry(server, request_for(US, "binary", x), y))

    with layer.served() as server:
        return _section("`hidden=true`", ("with it", "without"), trials(server))


def inference_protocol() -> str:
    layer = Layer.seeded(LAYER)

    def trials(server: Server) -> Iterator[Trial]:
        for (rows, clients), body in product(((1, 48), (FEW_ROWS, 1), (MANY_ROWS, 4)), BODIES):
            x = layer.rows(rows)
            v2, y = inference_request(x) if body == "JSON" else _binary_inference(x), layer.exact(x)[0]
            yield Trial(f"{rows}, {body}", clients, Entry(server, v2, y), Entry(server, request_for(US, body, x), y))

    with layer.served() as server:
        return _section("The Open Inference Protocol", ("`/v2`", "`/ffn`"), trials(server), "rows, body")


def many_modules() -> str:
    modules = find_modules([MODEL])
    paths, first = [f"/ffn?module={each.name}" for each in modules], modules[0].load()

    def trials(server: Server) -> Iterator[Trial]:
        for rows, clients in ((1, 1), (1, 48), (MANY_ROWS, 4)):
            x = torch.randn(rows, first.spec.d_model, generator=torch.Generator().manual_seed(0))
            request, y = request_for(US, "binary", x), reference.ffn(first, x)[0]
            spread, one = (request._replace(paths=each) for each in (paths, paths[:1] * len(paths)))
            yield Trial(str(rows), clients, Entry(server, spread, y), Entry(server, one, y))

    with gatedffn(MODEL) as server:
        return _section("Traffic spread over SmolLM2", (f"{len(paths)} modules", "one"), trials(server), "rows")


def mixture() -> str:
    """Through the Python client, since wrk would send the same ids each time."""
    source = "random:swiglu:1536x640x96:bfloat16"
    experts, lines = FusedExperts(find_modules([source])[0].load()), []
    with gatedffn(source) as server, Client(server.url) as client:
        for rows in (1, 4, 24, 300):
            x = torch.randn(rows, experts.spec.d_model).bfloat16()
            routes = cycle([torch.rand(rows, experts.spec.experts).topk(8) for _ in range(32)])

            def served(x: Tensor = x, routes: Iterator[tuple[Tensor, Tensor]] = routes) -> object:
                weights, ids = next(routes)
                return client.ffn(x, expert_ids=ids, expert_weights=weights)

            def alone(x: Tensor = x, routes: Iterator[tuple[Tensor, Tensor]] = routes) -> object:
                weights, ids = next(routes)
                return experts(x, ids, weights)

            times = race({"served": served, "alone": alone}, seconds=1.5)
            lines.append((rows, *map(microseconds, times.values()), f"{times['served'] / times['alone']:.2f}×"))
    legend = f"`{source}`, top 8, with bfloat16 rows and new ids at each call."
    return f"### A mixture\n\n{legend}\n\n{table(('rows', 'served, µs', 'the kernel alone, µs', 'ratio'), lines)}"


def _binary_inference(x: Tensor) -> wrk.Request:
    """As tritonclient sends it."""
    described = {"name": "x", "shape": x.shape, "datatype": "FP32", "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
    headers = OCTETS | {"Inference-Header-Content-Length": str(len(head))}
    return wrk.Request(["/v2/models/layer/infer"], headers, head + x.numpy().tobytes(), read_floats)


def _beside_plain_torch(title: str, cases: Iterable[tuple[str, wrk.Request, Tensor]]) -> str:
    with gatedffn() as fused, gatedffn(*PLAIN_TORCH) as plain:
        trials = (Trial(name, 1, Entry(fused, request, y), Entry(plain, request, y)) for name, request, y in cases)
        return _section(title, ("defaults", "`--backend torch`"), trials)


def _section(title: str, names: tuple[str, str], trials: Iterable[Trial], subject: str = "request") -> str:
    lines = []
    for trial in trials:
        entries = dict(zip(names, (trial.ours, trial.peer), strict=True))
        for name, entry in entries.items():
            wrk.check(name, *entry)
        loads = {name: (entry.server, entry.request) for name, entry in entries.items()}
        ours, peer = wrk.compete(trial.title, loads, trial.clients, SECONDS, REPEATS).values()
        ratio = f"{ours.per_second / peer.per_second:.2f}×"
        lines.append((trial.title, trial.clients, ours.summary(), peer.summary(), ratio))
    return f"### {title}\n\n{table((subject, 'clients', *names, 'ratio'), lines)}"
