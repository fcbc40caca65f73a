"""safetensors bodies, read and written without copying a tensor.

The format is a little-endian 64-bit length, a JSON header of that length, and the tensors' bytes end to end.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from gatedffn.codecs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MAX_AXES, Array, Buffer, DType, to_bytes, view
from gatedffn.codecs.impostors import identify
from gatedffn.errors import InvalidError, UndecodableError, quote

MEDIA_TYPE = "application/x-safetensors"
MEDIA_TYPES = (MEDIA_TYPE, "application/octet-stream")
METADATA = "__metadata__"
MAX_HEADER_BYTES = 1 << 20
CACHED_HEADER_BYTES = 1 << 10
MAX_ELEMENTS = 1 << 48

DTYPES: dict[str, DType] = {"F32": FLOAT32, "BF16": BFLOAT16, "F16": FLOAT16, "F64": FLOAT64} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

Size = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]  # in bytes, from the end of the header


class Header(NamedTuple):
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str]
    data_bytes: int


def decode(body: Buffer) -> tuple[dict[str, Array], Mapping[str, str]]:
    """The tensors, as views of `body`, and the metadata."""
    header, start = read_header(body)
    check_size(header, len(body) - start)
    tensors = {}
    for name, entry in header.entries.items():
        tensors[name] = view(body, start + entry.data_offsets[0], DTYPES[entry.dtype], entry.shape)
    return tensors, header.metadata


def encode(tensors: Mapping[str, Array]) -> list[Buffer]:
    """The pieces of a body, in order."""
    layout: tuple[tuple[str, DType, tuple[int, ...]], ...] = ()
    for name, array in tensors.items():
        layout += ((name, array.dtype, array.shape),)
    return [_header_for(layout), *map(to_bytes, tensors.values())]


def read_header(body: Buffer) -> tuple[Header, int]:
    """The header, and where it ends."""
    start = data_start(body)
    if start > len(body):
        raise UndecodableError(f"the safetensors header is cut: it needs {start} bytes, but the body has {len(body)}")
    parse = _parse_repeated_header if start <= CACHED_HEADER_BYTES else _parse_header
    return parse(bytes(body[8:start])), start


def data_start(prefix: Buffer) -> int:
    """Where the header ends, from a body's first eight bytes."""
    if len(prefix) < 8:
        raise UndecodableError(f"the body has {len(prefix)} bytes, too few for safetensors; in curl, use --data-binary")
    length = int.from_bytes(prefix[:8], "little")
    if length > MAX_HEADER_BYTES:
        cause = identify(prefix, MEDIA_TYPE) or f"it claims a header of {length} bytes, past {MAX_HEADER_BYTES}"
        raise UndecodableError(f"the body is not safetensors: {cause}")
    return 8 + length


def _parse_entries(text: bytes) -> tuple[dict[str, Entry], dict[str, str]]:
    """What a header says, not yet checked against itself, and its metadata."""
    try:
        fields = json.loads(text.decode(), object_pairs_hook=_without_repeats)
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        metadata = msgspec.convert(fields.pop(METADATA, None), dict[str, str] | None) or {}
        return msgspec.convert(fields, dict[str, Entry]), metadata
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UndecodableError(f"the safetensors header is malformed: {str(error)[:200]}") from None


def _parse_header(text: bytes) -> Header:
    entries, metadata = _parse_entries(text)
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in DTYPES:
            raise InvalidError(f"{quote(name)} has dtype {quote(entry.dtype)}, but must be one of {', '.join(DTYPES)}")
        check_shape(name, entry.shape)
        wanted = (end, end + math.prod(entry.shape) * DTYPES[entry.dtype].itemsize)
        if entry.data_offsets != wanted:
            raise UndecodableError(
                f"the safetensors header puts {quote(name)} at bytes {list(entry.data_offsets)}, "
                f"but its shape, its dtype and the tensors before it need {list(wanted)}"
            )
        end = wanted[1]
    return Header(entries, metadata, end)


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_AXES:
        raise InvalidError(f"{quote(name)} has {len(shape)} axes, but the most is {MAX_AXES}")
    if math.prod(size for size in shape if size) > MAX_ELEMENTS:  # even an empty array's strides must fit 64 bits
        raise UndecodableError(f"{quote(name)} has shape {quote(str(list(shape)))}, which no body can hold")


def check_size(header: Header, data_bytes: int) -> None:
    if data_bytes != header.data_bytes:
        fault = "is cut" if data_bytes < header.data_bytes else "has bytes left over"
        raise UndecodableError(
            f"the safetensors body {fault}: its header lists {header.data_bytes} bytes of data, but {data_bytes} came"
        )


def format_header(entries: Mapping[str, Entry], metadata: Mapping[str, str] | None = None) -> bytes:
    """The length and the header, padded so that the data is aligned."""
    try:
        text = msgspec.json.encode({METADATA: metadata, **entries} if metadata else entries)
    except UnicodeEncodeError:
        raise UndecodableError("the safetensors header is malformed: it holds half a surrogate pair") from None
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


# A client sends the same few shapes again and again, so its headers are parsed and formatted once.
_parse_repeated_header = lru_cache(maxsize=1024)(_parse_header)


@lru_cache(maxsize=1024)
def _header_for(layout: tuple[tuple[str, DType, tuple[int, ...]], ...]) -> bytes:
    entries, end = {}, 0
    for name, dtype, shape in layout:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = Entry(CODES[dtype], shape, (start, end))
    return format_header(entries)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("it has one name twice")
    return fields
