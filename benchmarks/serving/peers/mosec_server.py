"""mosec, with the fastest codecs that we know and no checks: simdjson in, orjson out, or bare float32 bytes."""

import multiprocessing
import os
from typing import Any

import mosec
import numpy as np
import orjson
import simdjson

from benchmarks.serving.peers import runtimes
from benchmarks.serving.peers.setting import read_command_line


class Layer(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        path, setting, _ = read_command_line()
        self.run = runtimes.load(path, setting)
        self.d_model = runtimes.d_model(path)
        self.parser: Any = simdjson.Parser()
        self.is_json = False  # a worker sees no headers; a run sends one encoding

    def deserialize(self, data: bytes) -> runtimes.Array:
        self.is_json = data[:5] == b'{"x":'
        if self.is_json:
            numbers = np.frombuffer(self.parser.parse(data)["x"].as_buffer(of_type="d"))
            return numbers.astype(np.float32).reshape(-1, self.d_model)
        return np.frombuffer(data, np.float32).reshape(-1, self.d_model)

    def forward(self, data: Any) -> Any:
        return runtimes.run_batch(self.run, data) if self.max_batch_size > 1 else self.run(data)

    def serialize(self, data: runtimes.Array) -> bytes:
        return orjson.dumps({"y": data}, option=orjson.OPT_SERIALIZE_NUMPY) if self.is_json else data.tobytes()


if __name__ == "__main__":
    setting = read_command_line()[1]
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_LOG_LEVEL="error", MOSEC_TIMEOUT="20000")
    server = mosec.Server()
    # It reads a wait of 0 as its default of 10 ms.
    server.append_worker(Layer, setting.workers, setting.batch, max(setting.wait_ms, 1))
    server.run()
    for worker in multiprocessing.active_children():  # they take seconds to notice the end
        worker.kill()
