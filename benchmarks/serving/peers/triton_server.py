"""NVIDIA's Triton server on its plain Python backend. This file starts the server, and is also its model.py."""

import json
import os
import sys
import sysconfig
import tempfile
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.serving.peers import runtimes
from benchmarks.serving.peers.setting import Setting, read_command_line

CONFIG = """
    backend: "python"
    max_batch_size: {setting.batch}
    input {{ name: "x" data_type: TYPE_FP32 dims: [-1, {d_model}] }}
    output {{ name: "y" data_type: TYPE_FP32 dims: [-1, {d_model}] }}
    instance_group {{ kind: KIND_CPU count: {setting.workers} }}
"""
BATCHING = "dynamic_batching {{ max_queue_delay_microseconds: {microseconds} }}"


class TritonPythonModel:
    def initialize(self, _: object) -> None:
        import triton_python_backend_utils

        path, setting = json.loads(os.environ["LAYER_AND_SETTING"])
        self.backend = triton_python_backend_utils
        self.run = runtimes.load(path, Setting(*setting))

    def execute(self, requests: list[Any]) -> list[Any]:
        parts = [request.inputs()[0].as_numpy()[0] for request in requests]  # each is [1, rows, d_model]
        outputs = runtimes.run_batch(self.run, parts)
        return [self.backend.InferenceResponse([self.backend.Tensor("y", y[None])]) for y in outputs]


def serve(path: str, setting: Setting, port: int) -> None:
    home = Path(str(metadata.distribution("nvidia-pytriton").locate_file("pytriton/tritonserver")))
    scratch = Path(tempfile.mkdtemp())
    backend, model = scratch / "backends/python", scratch / "models/layer"
    backend.mkdir(parents=True)
    for file in chain(home.glob("backends/python/*"), home.glob(f"*_stubs/{sysconfig.get_python_version()}/*")):
        (backend / file.name).symlink_to(file)
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").symlink_to(__file__)
    (model / "1/benchmarks").symlink_to(Path(__file__).parents[2])  # for model.py to import
    batching = BATCHING.format(microseconds=1000 * setting.wait_ms) if setting.batch > 1 else ""
    (model / "config.pbtxt").write_text(CONFIG.format(setting=setting, d_model=runtimes.d_model(path)) + batching)
    os.environ.update(  # the stub embeds an interpreter, which must be this one
        LAYER_AND_SETTING=json.dumps([path, setting]),
        LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"),
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    flags = {
        "model-repository": model.parent,
        "backend-directory": backend.parent,
        "http-address": "127.0.0.1",
        "http-port": port,
        "http-thread-count": len(os.sched_getaffinity(0)),
        "allow-grpc": "false",
        "allow-metrics": "false",
        "exit-timeout-secs": 5,
    }
    server = str(home / "bin/tritonserver")
    os.execv(server, [server, "--disable-auto-complete-config", *(f"--{name}={flags[name]}" for name in flags)])


if __name__ == "__main__":
    serve(*read_command_line())
