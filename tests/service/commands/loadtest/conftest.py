import json
import time
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy

from gatedffn.commands.loadtest.plan import Plan
from gatedffn.commands.loadtest.run import run
from support.mock import mocking

MODULE = {
    "variant": "relu",
    "d_model": 4,
    "d_ff": 4,
    "d_out": 4,
    "dtype": "float32",
    "device": "cpu",
    "backend": "torch",
}


def send_y(request, y):
    if request.headers["content-type"] == "application/json":
        request.answer(200, json.dumps({"y": y.tolist(), "shape": y.shape}).encode())
    else:
        request.answer(200, safetensors.numpy.save({"y": y}))


@pytest.fixture
def against():
    """Load-tests a server whose module doubles its input.

    Under load it calls `fault(request, y, number)`, and responds with what that returns unless it is None.
    """

    def test(fault=lambda request, y, number: y, *, names=("twice",), described=None, delay=0, **flags):
        counts = Counter()

        def respond(request):
            counts[request.path] += 1
            if request.path == "/modules":
                modules = [MODULE | {"name": name} | (described or {}) for name in names]
                return request.answer(200, json.dumps({"modules": modules}).encode())
            if request.path == "/metrics":  # the tester reads them just before each stage
                return request.answer(404)
            if request.headers["content-type"] == "application/json":
                y = 2 * np.array(json.loads(request.body)["x"])
            else:
                y = 2 * safetensors.numpy.load(request.body)["x"]
            if counts["/metrics"]:
                counts["load"] += 1
                y = fault(request, y, counts["load"])
                time.sleep(delay)
            return None if y is None else send_y(request, y)

        loads = {} if "rate" in flags else {"concurrency": [1]}
        with mocking(respond) as url:
            return run(Plan(url, **{"seconds": 0.1, **loads, **flags}))

    return test
