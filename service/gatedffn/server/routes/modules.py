"""`GET /modules`, and `GET`, `PUT` and `DELETE /modules/{name}`"""

import asyncio
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Path, Request

from gatedffn.codecs import binary
from gatedffn.commands import inspect as inventory
from gatedffn.engine.module import Module
from gatedffn.errors import ConflictError, ForbiddenError, NotFoundError, StorageError, quote
from gatedffn.loader.metadata import FORMAT_VERSION
from gatedffn.server import body
from gatedffn.server.exchange import JSON_HEADER, Answer, Exchange
from gatedffn.server.openapi import BINARY_BODY, BODY_ERRORS, READ_ERRORS, ReadyService, refusals, takes
from gatedffn.server.options import parse_options
from gatedffn.server.schemas import ModuleInfo, ModuleList, NoOptions, UploadOptions
from gatedffn.server.service import Service
from gatedffn.server.tensors import check_metadata
from gatedffn.supervisor.store import Store

router = APIRouter(tags=["Modules"])

WRITE_ERRORS = (ForbiddenError, ConflictError, StorageError)
WRITE_BYTES = 4 << 20

ResidentName = Annotated[str, Path(openapi_examples={"demo": {"value": "demo.swiglu"}})]
StoredName = Annotated[str, Path(openapi_examples={"stored": {"value": "my-ffn"}})]


@router.get("/modules", summary="List the resident modules", responses=refusals(*READ_ERRORS))
async def list_modules(service: ReadyService) -> ModuleList:
    return ModuleList(modules=[_describe(service, module) for module in service.registry.modules()])


@router.get("/modules/{name:path}", summary="Describe a module", responses=refusals(*READ_ERRORS))
async def get_module(service: ReadyService, name: ResidentName) -> ModuleInfo:
    return _describe(service, service.registry.get(name))


@router.put(
    "/modules/{name:path}",
    summary="Add or replace a stored module",
    response_model=ModuleInfo,
    responses={201: {"model": ModuleInfo, "description": "It is new."}, **refusals(*BODY_ERRORS, *WRITE_ERRORS)},
    openapi_extra=BINARY_BODY,
)
async def put_module(exchange: Annotated[Exchange, takes(UploadOptions)], name: StoredName) -> Answer:
    """The body is a module file. Once this has answered, the module is on disk and is being served."""
    service = exchange.service
    store = _writable_store(service, name)
    activation = parse_options(UploadOptions, exchange.scope["query_string"]).activation
    exchange.hold(2 * WRITE_BYTES)
    with store.draft() as draft:
        with draft.open("xb") as file:
            await _write_stamped(exchange, file, activation, store.activation)
        status = 200 if name in service.registry else 201
        module = await exchange.in_thread(store.commit, name, draft, commits=True)
    return Answer(status, [JSON_HEADER], [_describe(service, module).model_dump_json().encode()])


@router.delete(
    "/modules/{name:path}",
    summary="Remove a stored module",
    status_code=204,
    responses=refusals(*READ_ERRORS, *WRITE_ERRORS),
)
async def delete_module(service: ReadyService, name: StoredName, request: Request) -> None:
    parse_options(NoOptions, request.scope["query_string"])
    if not await asyncio.to_thread(_writable_store(service, name).delete, name):
        raise NotFoundError(f"the store has no module named {quote(name)}")


def _describe(service: Service, module: Module) -> ModuleInfo:
    facts = inventory.describe(module.name, module.spec, module.nbytes)
    return ModuleInfo(**facts, device=str(service.engine.device), backend=module.backend)


def _writable_store(service: Service, name: str) -> Store:
    if service.store is None or service.api_key is None:
        raise ForbiddenError("modules can be changed only on a server started with --store and GATEDFFN_API_KEY")
    service.store.check_name(name)
    return service.store


async def _write_stamped(exchange: Exchange, file: BinaryIO, asked: str | None, default: str | None) -> None:
    """Copy a module file, with its format version and activation in the metadata so that any replica can read it."""
    chunks, buffer = body.stream(exchange), bytearray()
    async for chunk in chunks:
        buffer += chunk
        if len(buffer) >= 8 and len(buffer) >= binary.data_start(buffer):
            break
    header, start = binary.read_header(buffer)
    metadata = {"format_version": FORMAT_VERSION, **header.metadata}
    if asked:
        check_metadata(metadata, asked)
    if activation := asked or metadata.get("activation", default):
        metadata["activation"] = activation
    data_bytes = len(buffer) - start
    buffer[:start] = binary.format_header(header.entries, metadata)
    async for chunk in chunks:
        buffer += chunk
        data_bytes += len(chunk)
        if len(buffer) >= WRITE_BYTES:
            await exchange.in_thread(file.write, buffer)
            buffer = bytearray()
    binary.check_size(header, data_bytes)
    await exchange.in_thread(file.write, buffer)
