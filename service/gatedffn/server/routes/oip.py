"""The Open Inference Protocol under `/v2`. Each module is a model, version 1, with input `x` and output `y`."""

import zlib
from typing import Annotated, Any, Literal

from fastapi import Depends, Path
from pydantic import BaseModel, Field

from gatedffn import __version__
from gatedffn.codecs import Buffer, oip
from gatedffn.errors import NotFoundError, UnavailableError, UndecodableError, quote
from gatedffn.messages import ModuleSpec
from gatedffn.server import body
from gatedffn.server.exchange import JSON_HEADER, Exchange, RawResponse
from gatedffn.server.openapi import BODY_ERRORS, READ_ERRORS, error_responses, takes
from gatedffn.server.options import parse_options
from gatedffn.server.routes import health
from gatedffn.server.routing import ThisWorker, new_router
from gatedffn.server.rows import check_digest, compute_rows
from gatedffn.server.schemas import NoOptions, Tensor
from gatedffn.server.worker import Worker

router = new_router("Open Inference Protocol", prefix="/v2")
probes = new_router("Open Inference Protocol", prefix="/v2", public=True)

JSON_LENGTH = b"inference-header-content-length"
OCTETS_HEADER = (b"content-type", b"application/octet-stream")
WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}

Version = Annotated[str, Path(openapi_examples={"only": {"value": "1"}})]


class TensorMetadata(BaseModel):
    name: Literal["x", "expert_ids", "expert_weights", "y"]
    datatype: Literal["FP32", "FP16", "BF16", "INT64", "INT32"]
    shape: list[int]


class TensorData(TensorMetadata):
    data: Tensor


class InferenceRequest(BaseModel):
    id: str | None = None
    inputs: list[TensorData] = Field(min_length=1, max_length=3)
    outputs: list[dict[str, Any]] = Field([], max_length=1)
    parameters: dict[str, Any] = Field({}, description="binary_data_output, timeout in µs, and digest.")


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


PROBE = error_responses(UnavailableError, model=InferenceError)
READ = error_responses(*READ_ERRORS, model=InferenceError)
INFER: dict[str, Any] = {
    "response_model": InferenceResponse,
    "responses": error_responses(*BODY_ERRORS, model=InferenceError),
}


@probes.get("/health/live", summary="Liveness", responses=PROBE, dependencies=[Depends(health.live)])
async def server_live() -> Live:
    return Live()


@probes.get("/health/ready", summary="Readiness", responses=PROBE, dependencies=[Depends(health.ready)])
async def server_ready() -> Ready:
    return Ready()


@router.get("", summary="Server metadata", responses=READ)
async def server_metadata() -> ServerMetadata:
    return ServerMetadata()


@router.get("/models/{model}/versions/{version}", summary="A version's metadata", responses=READ)
async def version_metadata(worker: ThisWorker, model: str, version: Version) -> ModelMetadata:
    spec = _find(worker, model, version).spec
    x = TensorMetadata(name="x", datatype="FP32", shape=[-1, spec.d_model])
    y = TensorMetadata(name="y", datatype="FP32", shape=[-1, spec.d_out])
    ids = TensorMetadata(name="expert_ids", datatype="INT64", shape=[-1, -1])
    weights = TensorMetadata(name="expert_weights", datatype="FP32", shape=[-1, -1])
    return ModelMetadata(name=model, inputs=[x, ids, weights] if spec.experts else [x], outputs=[y])


@router.get("/models/{model}", summary="A model's metadata", responses=READ)
async def model_metadata(worker: ThisWorker, model: str) -> ModelMetadata:
    return await version_metadata(worker, model, "1")


@router.get("/models/{model}/versions/{version}/ready", summary="A version's readiness", responses=READ)
async def version_ready(worker: ThisWorker, model: str, version: Version) -> ModelReady:
    return ModelReady(name=_find(worker, model, version).name)


@router.get("/models/{model}/ready", summary="A model's readiness", responses=READ)
async def model_ready(worker: ThisWorker, model: str) -> ModelReady:
    return await version_ready(worker, model, "1")


@router.post("/models/{model}/infer", summary="Run a model", **INFER)
async def infer(exchange: Annotated[Exchange, takes(None, InferenceRequest)], model: str) -> RawResponse:
    """Binary tensors follow the JSON, whose length is then in the header `Inference-Header-Content-Length`."""
    return await infer_version(exchange, model, "1")


@router.post("/models/{model}/versions/{version}/infer", summary="Run a version", **INFER)
async def infer_version(
    exchange: Annotated[Exchange, takes(None, InferenceRequest)], model: str, version: Version
) -> RawResponse:
    _find(exchange.worker, model, version)  # before the body is read; it may be another module by then
    tensors, request_id, as_binary, timeout_ms, digest = await _read(exchange, model)
    if timeout_ms:
        exchange.set_deadline(timeout_ms)
    module = exchange.worker.catalog.get(model)
    if digest is not None:
        check_digest(module, digest)
    y = (await compute_rows(exchange, module, tensors.pop("x"), tensors, False, as_binary))["y"]
    if as_binary:
        pieces = oip.encode(model, request_id, y, as_binary)
        headers = [OCTETS_HEADER, (JSON_LENGTH, b"%d" % len(pieces[0]))]
    else:
        pieces = await exchange.run(y.nbytes, oip.encode, model, request_id, y, as_binary)
        headers = [JSON_HEADER]
    # Most HTTP libraries offer a list of encodings unasked, and numbers compress badly. Naming just one is a choice.
    encoding = exchange.headers.get(b"accept-encoding", b"")
    if encoding in WINDOW_BITS:
        return 200, [*headers, (b"content-encoding", encoding)], await _compress(exchange, pieces, encoding)
    return 200, headers, pieces


def _find(worker: Worker, model: str, version: str) -> ModuleSpec:
    module = worker.catalog.get(model)
    if version != "1":
        raise NotFoundError(f"the version is {quote(version)}, but every model has version 1 alone")
    return module


async def _read(exchange: Exchange, model: str) -> oip.Inference:
    parse_options(NoOptions, exchange.scope["query_string"])
    stated = exchange.headers.get(JSON_LENGTH)
    if stated is None:
        document = await body.read(exchange, is_binary=False)
        return await body.decode_json(exchange, document, oip.decode, document, document)
    length = int(stated) if stated.isdigit() and len(stated) < 20 else -1
    content = await body.read(exchange, is_binary=True, aligned_at=length)
    if not 0 <= length <= len(content):
        raise UndecodableError(
            f"Inference-Header-Content-Length is {quote(stated.decode('latin-1'))}, "
            f"but must be a number up to the body's {len(content)} bytes"
        )
    if not length:
        return oip.decode_raw(content, exchange.worker.catalog.get(model).spec.d_model)
    body.check_length(length, exchange.worker.settings.max_json_body, "--max-json-body")
    document = bytes(content[:length])
    return await body.decode_json(exchange, document, oip.decode, document, content)


async def _compress(exchange: Exchange, pieces: list[Buffer], encoding: bytes) -> list[bytes]:
    exchange.hold(exchange.held + sum(map(len, pieces)))
    packer = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[encoding])
    return await exchange.in_thread(lambda: [*map(packer.compress, pieces), packer.flush()])
