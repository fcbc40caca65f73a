"""Reading a request's body, within its limit and the memory budget."""

import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from gatedffn.codecs import text
from gatedffn.errors import TooLargeError, UndecodableError, quote
from gatedffn.server.exchange import LONG_WORK_BYTES, Exchange
from gatedffn.settings import format_size

T = TypeVar("T")

# Memory for each byte of a body, charged before it is read and corrected once its contents are known.
BINARY_GROWTH = 2  # the tensors, and an answer as large
JSON_GROWTH = 4  # the tensors, and an answer as it is written
MOST_PERIODS = 64  # of --stall-seconds for a whole body, so that a trickle cannot keep its charge for hours
INFLATE_BYTES = 16 << 20
SHORT_JSON_BYTES = 32 << 10  # quick to decode, whatever it holds


async def read(exchange: Exchange, is_binary: bool) -> bytes | bytearray:
    settings = exchange.service.settings
    if is_binary:
        limit, flag, growth = settings.max_body, "--max-body", BINARY_GROWTH
    else:
        limit, flag, growth = settings.max_json_body, "--max-json-body", JSON_GROWTH
    declared = _declared_length(exchange, limit, flag)
    exchange.hold(growth * declared)
    body, more = await exchange.receive(declared // MOST_PERIODS)
    if more:
        body = bytearray(body)
    while True:
        if len(body) > declared:  # it is chunked
            check_length(len(body), limit, flag)
            exchange.hold(growth * len(body))
        if not more:
            break
        chunk, more = await exchange.receive(max(declared, len(body)) // MOST_PERIODS)
        body += chunk
    encoding = exchange.headers.get(b"content-encoding", b"identity").lower()
    return body if encoding == b"identity" else await _inflate(exchange, body, encoding, limit, flag)


async def stream(exchange: Exchange) -> AsyncIterator[bytes | bytearray]:
    """A module file, which is not held in memory."""
    limit, flag = exchange.service.settings.max_upload, "--max-upload"
    _declared_length(exchange, limit, flag)
    if exchange.headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise UndecodableError("the body has a Content-Encoding, but a module file must come uncompressed")
    length, more = 0, True
    while more:
        chunk, more = await exchange.receive()
        length += len(chunk)
        check_length(length, limit, flag)
        yield chunk


async def decode_json(exchange: Exchange, document: bytes | bytearray, decode: Callable[..., T], *arguments: Any) -> T:
    """`decode(*arguments)`, charged at what the JSON in `document` will take."""
    service, length = exchange.service, len(document)
    work = length if length <= SHORT_JSON_BYTES else text.decoding_work(document)
    # Short work ends before any other request can run, so if even the worst would fit there is no need to look.
    if work > LONG_WORK_BYTES or service.held_bytes + text.WORST_GROWTH * length > service.settings.max_memory:
        other_bytes = max(0, exchange.held - JSON_GROWTH * length)
        exchange.hold(other_bytes + await exchange.run(length, text.decoding_bytes, document))
    return await exchange.run(work, decode, *arguments)


def check_length(length: int, limit: int, flag: str) -> None:
    if length > limit:
        raise TooLargeError(f"the body has at least {length} bytes, but {flag} is {limit} ({format_size(limit)})")


def _declared_length(exchange: Exchange, limit: int, flag: str) -> int:
    length = int(exchange.headers.get(b"content-length", 0))
    check_length(length, limit, flag)
    return length


async def _inflate(exchange: Exchange, packed: bytes | bytearray, encoding: bytes, limit: int, flag: str) -> bytearray:
    if encoding not in (b"gzip", b"deflate"):
        raise UndecodableError(f"Content-Encoding is {quote(encoding.decode('latin-1'))}, but must be gzip or deflate")
    inflater, body, rest = zlib.decompressobj(32 + zlib.MAX_WBITS), bytearray(), packed  # 32: either header
    step = min(INFLATE_BYTES, limit + 1)
    try:
        while not inflater.eof:
            exchange.hold(3 * len(packed) + len(body) + step)
            chunk = await exchange.in_thread(inflater.decompress, rest, step)
            if inflater.unused_data or not (chunk or inflater.eof):
                raise zlib.error("it is cut, or has bytes left over")
            body += chunk
            rest = inflater.unconsumed_tail
            check_length(len(body), limit, flag)
    except zlib.error as error:
        raise UndecodableError(f"the body is not {encoding.decode()}: {error}") from None
    return body
