"""The Open Inference Protocol under `/v2`. Each module is a model, version 1, with input `x` and output `y`."""

import zlib
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Path
from pydantic import BaseModel, Field

from gatedffn import __version__
from gatedffn.codecs import oip
from gatedffn.engine.module import Module
from gatedffn.errors import NotFoundError, UnavailableError, UndecodableError, quote
from gatedffn.server import body
from gatedffn.server.exchange import JSON_HEADER, Answer, Exchange
from gatedffn.server.openapi import BODY_ERRORS, READ_ERRORS, ReadyService, refusals, takes
from gatedffn.server.options import parse_options
from gatedffn.server.routes import health
from gatedffn.server.rows import compute_rows
from gatedffn.server.schemas import NoOptions, Tensor
from gatedffn.server.service import Service

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

JSON_LENGTH = b"inference-header-content-length"
OCTETS_HEADER = (b"content-type", b"application/octet-stream")
WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
DEMO = {"inputs": [{"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}]}

Model = Annotated[str, Path(openapi_examples={"demo": {"value": "demo.swiglu"}})]
Version = Annotated[str, Path(openapi_examples={"only": {"value": "1"}})]


class TensorMetadata(BaseModel):
    name: Literal["x", "y"]
    datatype: Literal["FP32", "FP16", "BF16"]
    shape: list[int]


class TensorData(TensorMetadata):
    data: Tensor


class InferenceRequest(BaseModel):
    id: str | None = None
    inputs: list[TensorData] = Field(min_length=1, max_length=1)
    outputs: list[dict[str, Any]] = Field([], max_length=1)
    parameters: dict[str, Any] = Field({}, description="binary_data_output, and timeout in µs.")


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[TensorData]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = ["1"]
    platform: str = "gatedffn"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(BaseModel):
    name: str = "gatedffn"
    version: str = __version__
    extensions: list[str] = ["binary_tensor_data"]


class Live(BaseModel):
    live: bool = True


class Ready(BaseModel):
    ready: bool = True


class ModelReady(Ready):
    name: str


class InferenceError(BaseModel):
    error: str


PROBE = refusals(UnavailableError, model=InferenceError)
READ = refusals(*READ_ERRORS, model=InferenceError)
INFER: dict[str, Any] = {"response_model": InferenceResponse, "responses": refusals(*BODY_ERRORS, model=InferenceError)}


@router.get("/health/live", summary="Liveness", responses=PROBE, dependencies=[Depends(health.live)])
async def server_live() -> Live:
    return Live()


@router.get("/health/ready", summary="Readiness", responses=PROBE, dependencies=[Depends(health.ready)])
async def server_ready() -> Ready:
    return Ready()


@router.get("", summary="Server metadata", responses=READ)
async def server_metadata(_: ReadyService) -> ServerMetadata:
    return ServerMetadata()


@router.get("/models/{model}/versions/{version}", summary="A version's metadata", responses=READ)
async def version_metadata(service: ReadyService, model: Model, version: Version) -> ModelMetadata:
    spec = _find(service, model, version).spec
    x = TensorMetadata(name="x", datatype="FP32", shape=[-1, spec.d_model])
    y = TensorMetadata(name="y", datatype="FP32", shape=[-1, spec.d_out])
    return ModelMetadata(name=model, inputs=[x], outputs=[y])


@router.get("/models/{model}", summary="A model's metadata", responses=READ)
async def model_metadata(service: ReadyService, model: Model) -> ModelMetadata:
    return await version_metadata(service, model, "1")


@router.get("/models/{model}/versions/{version}/ready", summary="A version's readiness", responses=READ)
async def version_ready(service: ReadyService, model: Model, version: Version) -> ModelReady:
    return ModelReady(name=_find(service, model, version).name)


@router.get("/models/{model}/ready", summary="A model's readiness", responses=READ)
async def model_ready(service: ReadyService, model: Model) -> ModelReady:
    return await version_ready(service, model, "1")


@router.post("/models/{model}/infer", summary="Run a model", **INFER)
async def infer(exchange: Annotated[Exchange, takes(None, InferenceRequest, demo=DEMO)], model: Model) -> Answer:
    """Binary tensors follow the JSON, whose length is then in the header `Inference-Header-Content-Length`."""
    return await infer_version(exchange, model, "1")


@router.post("/models/{model}/versions/{version}/infer", summary="Run a version", **INFER)
async def infer_version(
    exchange: Annotated[Exchange, takes(None, InferenceRequest, demo=DEMO)], model: Model, version: Version
) -> Answer:
    module = _find(exchange.service, model, version)
    x, request_id, as_binary, timeout_ms = await _read(exchange)
    if timeout_ms:
        exchange.set_deadline(timeout_ms)
    (y,) = await compute_rows(exchange, module, x, False, as_binary)
    if as_binary:
        pieces = oip.encode(model, request_id, y, as_binary)
        answer = Answer(200, [OCTETS_HEADER, (JSON_LENGTH, b"%d" % len(pieces[0]))], pieces)
    else:
        answer = Answer(200, [JSON_HEADER], await exchange.run(y.nbytes, oip.encode, model, request_id, y, as_binary))
    # Most HTTP libraries offer a list of encodings unasked, and numbers compress badly. Naming just one is a choice.
    encoding = exchange.headers.get(b"accept-encoding", b"")
    return await _compress(exchange, answer, encoding) if encoding in WINDOW_BITS else answer


def _find(service: Service, model: str, version: str) -> Module:
    module = service.registry.get(model)
    if version != "1":
        raise NotFoundError(f"the version is {quote(version)}, but every model has version 1 alone")
    return module


async def _read(exchange: Exchange) -> oip.Inference:
    parse_options(NoOptions, exchange.scope["query_string"])
    stated = exchange.headers.get(JSON_LENGTH)
    document = content = await body.read(exchange, is_binary=stated is not None)
    if stated is not None:
        if not (stated.isdigit() and len(stated) < 20 and int(stated) <= len(content)):
            raise UndecodableError(
                f"Inference-Header-Content-Length is {quote(stated.decode('latin-1'))}, "
                f"but must be a number up to the body's {len(content)} bytes"
            )
        body.check_length(int(stated), exchange.service.settings.max_json_body, "--max-json-body")
        document = content[: int(stated)]
    return await body.decode_json(exchange, document, oip.decode, document, content)


async def _compress(exchange: Exchange, answer: Answer, encoding: bytes) -> Answer:
    exchange.hold(exchange.held + sum(map(len, answer.pieces)))
    packer = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[encoding])
    pieces = await exchange.in_thread(lambda: [*map(packer.compress, answer.pieces), packer.flush()])
    return Answer(answer.status, [*answer.headers, (b"content-encoding", encoding)], pieces)
