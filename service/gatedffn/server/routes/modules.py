"""`GET /modules`, and `GET`, `PUT` and `DELETE /modules/{name}`"""

import json
import math
import pathlib
from typing import Annotated, BinaryIO

from fastapi import Path, Request

from gatedffn import drafts, messages
from gatedffn.codecs import binary
from gatedffn.errors import ConflictError, ForbiddenError, InvalidError, StorageError, quote
from gatedffn.loader.metadata import FORMAT_VERSION
from gatedffn.messages import ModuleSpec, describe
from gatedffn.server import body
from gatedffn.server.exchange import JSON_HEADER, Exchange, RawResponse
from gatedffn.server.openapi import BINARY_BODY, BODY_ERRORS, READ_ERRORS, error_responses, takes
from gatedffn.server.options import parse_options
from gatedffn.server.routing import ThisWorker, new_router
from gatedffn.server.schemas import ModuleInfo, ModuleList, NoOptions, UploadOptions
from gatedffn.server.tensors import check_activation
from gatedffn.server.worker import Worker

router = new_router("Modules")

WRITE_ERRORS = (ConflictError, StorageError)
WRITE_BYTES = 4 << 20

StoredName = Annotated[str, Path(openapi_examples={"stored": {"value": "my-ffn"}})]


@router.get("/modules", summary="List the resident modules", responses=error_responses(*READ_ERRORS))
async def list_modules(worker: ThisWorker) -> ModuleList:
    return ModuleList(modules=[_describe(module) for module in worker.catalog.modules.values()])


@router.get("/modules/{name:path}", summary="Describe a module", responses=error_responses(*READ_ERRORS))
async def get_module(worker: ThisWorker, name: str) -> ModuleInfo:
    return _describe(worker.catalog.get(name))


@router.put(
    "/modules/{name:path}",
    summary="Add or replace a stored module",
    response_model=ModuleInfo,
    responses={201: {"model": ModuleInfo, "description": "It is new."}, **error_responses(*BODY_ERRORS, *WRITE_ERRORS)},
    openapi_extra=BINARY_BODY,
)
async def put_module(exchange: Annotated[Exchange, takes(UploadOptions)], name: StoredName) -> RawResponse:
    """The body is a module file. Once this has responded, the module is on disk and every worker serves it."""
    worker = exchange.worker
    folder = _writable_store(worker)
    await worker.supervisor.call(messages.CheckName(name))
    options = parse_options(UploadOptions, exchange.scope["query_string"])
    exchange.hold(2 * WRITE_BYTES)
    await exchange.in_thread(drafts.remove_abandoned, folder)
    with drafts.new_draft(folder) as (draft, file):
        await _write_stamped(exchange, file, options)
        exchange.drop_deadline()  # only the supervisor knows whether it is too late to give up
        deadline = exchange.deadline if exchange.deadline < math.inf else None
        module, is_new = await worker.supervisor.call(messages.Put(name, draft, deadline))
    return 201 if is_new else 200, [JSON_HEADER], [_describe(module).model_dump_json().encode()]


@router.delete(
    "/modules/{name:path}",
    summary="Remove a stored module",
    status_code=204,
    responses=error_responses(*READ_ERRORS, *WRITE_ERRORS),
)
async def delete_module(worker: ThisWorker, name: StoredName, request: Request) -> None:
    parse_options(NoOptions, request.scope["query_string"])
    _writable_store(worker)
    await worker.supervisor.call(messages.Delete(name))


def _describe(module: ModuleSpec) -> ModuleInfo:
    facts = describe(module.name, module.spec, module.nbytes, module.revision)
    return ModuleInfo(**facts, digest=module.digest, engine=module.engine, device=module.device, backend=module.backend)


def _writable_store(worker: Worker) -> pathlib.Path:
    if worker.settings.store is None or worker.api_key is None:
        raise ForbiddenError("modules can be changed only on a server started with --store and GATEDFFN_API_KEY")
    return worker.settings.store


async def _write_stamped(exchange: Exchange, file: BinaryIO, options: UploadOptions) -> None:
    """Copies a module file, with its format version and options in the metadata so that any replica can read it."""
    chunks, buffer = body.stream(exchange), bytearray()
    async for chunk in chunks:
        buffer += chunk
        if len(buffer) >= 8 and len(buffer) >= binary.data_start(buffer):
            break
    header, start = binary.read_header(buffer)
    data_bytes = len(buffer) - start
    metadata = _stamp(dict(header.metadata), options, exchange.worker.settings.activation)
    buffer[:start] = binary.format_header(header.entries, metadata)
    async for chunk in chunks:
        buffer += chunk
        data_bytes += len(chunk)
        if len(buffer) >= WRITE_BYTES:
            await exchange.in_thread(file.write, buffer)
            buffer = bytearray()
    binary.check_size(header, data_bytes)
    await exchange.in_thread(lambda: (file.write(buffer), file.flush()))


def _stamp(metadata: dict[str, str], options: UploadOptions, default_activation: str | None) -> dict[str, str]:
    if options.activation:
        check_activation(metadata, options.activation)
    if activation := options.activation or metadata.get("activation", default_activation):
        metadata["activation"] = activation
    for name, value in options.clamps().items():
        if name in metadata and getattr(parse_options(UploadOptions, b"", {name: metadata[name]}), name) != value:
            raise InvalidError(f"{name} is {value}, but the body's metadata says {quote(metadata[name])}")
        metadata[name] = value if isinstance(value, str) else json.dumps(value)
    return {"format_version": FORMAT_VERSION, **metadata}
