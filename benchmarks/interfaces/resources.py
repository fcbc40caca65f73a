"""What a server takes: time to start, and memory. Memory is read from Linux's /proc."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.environment import NO_TELEMETRY
from benchmarks.interfaces import MODEL
from benchmarks.processes import gatedffn, status_bytes
from benchmarks.timing import table
from gatedffn.client import Client
from gatedffn.loader import find_modules

REPEATS = 2
LOAD_IN_TRANSFORMERS = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({MODEL!r})"
LARGE_ROWS = 45_000
MIB = 1 << 20


def start_up() -> str:
    _time_transformers()  # downloads the model, if need be
    with tempfile.TemporaryDirectory() as cache:
        cold = _time_server(cache)
        warm, peer = map(min, zip(*((_time_server(cache), _time_transformers()) for _ in range(REPEATS)), strict=True))
    lines = [
        (title, f"{ours:.1f}", f"{peer:.1f}", f"{peer / ours:.2f}×")
        for title, ours in (("first start, which compiles the kernels", cold), ("later starts", warm))
    ]
    header = ("SmolLM2, on disk", "until ready, s", "a process that loads it in transformers, s", "speed ratio")
    return f"### Start-up\n\n{table(header, lines)}"


def memory() -> str:
    shapes = [each.shapes for each in find_modules([MODEL])]
    stored = sum(each.nbytes for each in shapes)
    one_module = (MODEL, "--only", "*.0.mlp")
    with gatedffn(*one_module):  # so that neither of the others has to compile
        pass
    with gatedffn(*one_module) as bare:
        fixed = bare.memory() - shapes[0].nbytes
    with gatedffn(MODEL) as server, Client(server.url) as client:
        (engine,), resident = server.children("engine"), server.memory()
        peak = status_bytes(engine, "VmHWM") - status_bytes(engine, "VmRSS")
        lines = [
            ("SmolLM2, above the fixed amount", resident - fixed, "its stored FFN tensors", stored),
            ("peak while loading, above that", peak, "one module", max(each.nbytes for each in shapes)),
        ]
        x, module = np.ones((LARGE_ROWS, shapes[0].spec.d_model), np.float32), client.modules()[0]["name"]
        for route, call in (
            ("/ffn", partial(client.ffn, x, module=module)),
            ("/activations", partial(client.activation, "gelu", x)),
        ):
            with server.sampling_memory() as samples:
                call()
            lines.append((f"peak of a request to `{route}`", max(samples) - resident, "its body", x.nbytes))
    rows = ((what, f"{a / MIB:,.0f}", beside, f"{b / MIB:,.0f}", f"{a / b:.2f}×") for what, a, beside, b in lines)
    legend = f"The fixed amount is {fixed / MIB:,.0f} MiB: a server with one module, less that module."
    return f"### Memory\n\n{legend}\n\n{table(('resident memory', 'MiB', 'beside', 'MiB', 'ratio'), rows)}"


def _time_server(cache: str) -> float:
    began = time.perf_counter()
    with gatedffn(MODEL, env={"NUMBA_CACHE_DIR": cache}):
        return time.perf_counter() - began


def _time_transformers() -> float:
    began = time.perf_counter()
    command = [sys.executable, "-c", f"{LOAD_IN_TRANSFORMERS}; import os; os._exit(0)"]
    subprocess.run(command, env=os.environ | NO_TELEMETRY, capture_output=True, check=True)
    return time.perf_counter() - began
