"""The app that a FastAPI tutorial leads to: pydantic lists, eager torch, no batching. It is not tuned."""

from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, Response
from pydantic import BaseModel

from benchmarks.serving.peers import runtimes
from benchmarks.serving.peers.setting import read_command_line


class Input(BaseModel):
    x: list[list[float]]


class Output(BaseModel):
    y: list[list[float]]


def make_app(forward: runtimes.Forward) -> FastAPI:
    app = FastAPI()

    @app.post("/json")
    def from_json(body: Input) -> Output:
        return Output(y=forward(np.array(body.x, np.float32)).tolist())

    @app.post("/binary")
    def from_bytes(body: Annotated[bytes, Body()], rows: int) -> Response:
        return Response(forward(np.frombuffer(body, np.float32).reshape(rows, -1)).tobytes())

    return app


if __name__ == "__main__":
    path, setting, port = read_command_line()
    uvicorn.run(make_app(runtimes.load(path, setting)), host="127.0.0.1", port=port, access_log=False)
