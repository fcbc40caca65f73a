"""Reading a request's body, within its limit and the memory budget."""

import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from gatedffn.codecs import SHORT_BYTES, text
from gatedffn.errors import TooLargeError, UndecodableError, quote
from gatedffn.server.exchange import LONG_WORK_BYTES, Exchange
from gatedffn.settings import format_size

T = TypeVar("T")

# Memory for each byte of a body, charged as it is read and corrected once its contents are known.
BINARY_GROWTH = 2  # the tensors, and a response as large
JSON_GROWTH = 4  # the tensors, and a response as it is written
MOST_PERIODS = 64  # of --stall-seconds for a whole body, so that a trickle cannot keep its charge for hours
ALIGNMENT = 8
LEAST_INFLATE_BYTES, MOST_INFLATE_BYTES = 32 << 10, 16 << 20


async def read(exchange: Exchange, is_binary: bool, aligned_at: int = 0) -> Any:
    """Bytes; but a long binary body is a view of shared memory, where an engine reads its tensors with no further copy.
    They must be aligned for that, so the byte at `aligned_at` is.

    Headers alone hold nothing, and only bytes that have really come may use the budget's reserve.
    """
    worker, headers = exchange.worker, exchange.headers
    if is_binary:
        limit, flag, growth = worker.settings.max_body, "--max-body", BINARY_GROWTH
    else:
        limit, flag, growth = worker.settings.max_json_body, "--max-json-body", JSON_GROWTH
    declared = _declared_length(headers)
    reserved = growth * declared if growth * declared > worker.budget.small else 0
    if reserved or declared > limit:
        check_length(declared, limit, flag)
        exchange.hold(reserved)  # so that a 429 comes before the body does
        exchange.hold(0)
    encoding = headers.get(b"content-encoding", b"identity").lower() or b"identity"
    chunks: deque[bytes] = deque()
    shared, length, more = None, 0, True
    while more:
        chunk, more = await exchange.receive((declared or length) // MOST_PERIODS)
        chunks.append(chunk)
        length += len(chunk)
        if more or length > SHORT_BYTES or length > limit:
            check_length(length, limit, flag)
            exchange.hold(max(reserved, growth * length))
            # Shared memory has room for a few times the budget, so a block may be taken before it is fully charged.
            if shared is None and is_binary and 0 < declared <= exchange.held * 2 and encoding == b"identity":
                offset = exchange.allocate(declared + -aligned_at % ALIGNMENT) + -aligned_at % ALIGNMENT
                shared = worker.arena.memory[offset : offset + declared]
        if shared is not None:
            _move(chunks, shared[:length])
    if shared is not None:
        return shared[:length]
    if encoding != b"identity":
        chunks = await _inflate(exchange, chunks, encoding, limit, flag, growth)
    return b"".join(chunks)


def _move(chunks: deque[bytes], body: memoryview) -> None:
    """To the end of `body`, while they are still in the cache."""
    end = len(body)
    while chunks:
        chunk = chunks.pop()
        body[end - len(chunk) : end] = chunk
        end -= len(chunk)


async def stream(exchange: Exchange) -> AsyncIterator[bytes]:
    """A module file, which is not held in memory."""
    limit, flag = exchange.worker.settings.max_upload, "--max-upload"
    check_length(_declared_length(exchange.headers), limit, flag)
    if exchange.headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise UndecodableError("the body has a Content-Encoding, but a module file must come uncompressed")
    length, more = 0, True
    while more:
        chunk, more = await exchange.receive()
        length += len(chunk)
        check_length(length, limit, flag)
        yield chunk


async def decode_json(exchange: Exchange, document: bytes, decode: Callable[..., T], *arguments: Any) -> T:
    """`decode(*arguments)`, charged at what the JSON in `document` will take."""
    budget, length = exchange.worker.budget, len(document)
    if length <= SHORT_BYTES:
        return decode(*arguments)
    work = text.decoding_work(document)
    # Short work ends before this worker runs another request, so if even the worst would fit there is no need to look.
    if work > LONG_WORK_BYTES or budget.held() + text.WORST_GROWTH * length > budget.limit:
        other_bytes = max(0, exchange.held - JSON_GROWTH * length)
        exchange.hold(other_bytes + await exchange.run(length, text.decoding_bytes, document))
    return await exchange.run(work, decode, *arguments)


def check_length(length: int, limit: int, flag: str) -> None:
    if length > limit:
        raise TooLargeError(f"the body has at least {length} bytes, but {flag} is {limit} ({format_size(limit)})")


def _declared_length(headers: dict[bytes, bytes]) -> int:
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)  # int() takes only so many digits


async def _inflate(
    exchange: Exchange, packed: deque[bytes], encoding: bytes, limit: int, flag: str, growth: int
) -> deque[bytes]:
    """In steps that double, so that it is never charged for much more than it turns out to be."""
    if encoding not in (b"gzip", b"deflate"):
        raise UndecodableError(f"Content-Encoding is {quote(encoding.decode('latin-1'))}, but must be gzip or deflate")
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # 32: either header
    chunks: deque[bytes] = deque()
    length, packed_bytes = 0, sum(map(len, packed))
    try:
        while not inflater.eof:
            step = min(max(LEAST_INFLATE_BYTES, length), MOST_INFLATE_BYTES, limit + 1)
            exchange.hold(packed_bytes + growth * length + step)
            rest = inflater.unconsumed_tail or (packed.popleft() if packed else b"")
            is_short = length + packed_bytes < SHORT_BYTES
            chunk = (
                inflater.decompress(rest, step)
                if is_short
                else await exchange.in_thread(inflater.decompress, rest, step)
            )
            if not (chunk or rest or packed or inflater.eof):
                raise zlib.error("it is cut")
            chunks.append(chunk)
            check_length(length := length + len(chunk), limit, flag)
        if inflater.unused_data or any(packed):
            raise zlib.error("it has bytes left over")
    except zlib.error as error:
        raise UndecodableError(f"the body is not {encoding.decode()}: {error}") from None
    return chunks
