"""JSON bodies, in which a tensor is a number or nested lists of numbers.

simdjson reads a clean body straight into arrays. A body that it cannot vouch for goes to Python's own parser, which
knows every encoding and whose tree can be walked to name the fault.
"""

import json
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import orjson
import simdjson

from gatedffn.codecs import FLOAT32, FLOAT64, MAX_AXES, Array, DType, cast
from gatedffn.codecs.impostors import identify
from gatedffn.errors import InvalidError, UndecodableError, quote

MEDIA_TYPE = "application/json"
USE_BINARY = "safetensors bodies carry such values"
MAX_FIELDS = 64
ENCODING_BYTES = 48  # for a number: its longest text, twice over as the buffer grows
OBJECT_BYTES = {b",": 48, b"[": 100, b"{": 160, b'"': 32}  # what each mark in a body can make a parser allocate
WORST_GROWTH = 6 + max(OBJECT_BYTES.values())
LIST_WORK_BYTES = 500  # at worst, checking one list takes as long as reading this much of a flat one
KINDS = {bool: "a boolean", str: "a string", dict: "an object", type(None): "null", list: "a list"}


def decode(body: bytes | bytearray, tensors: Container[str]) -> dict[str, Any]:
    """An object's fields: float64 arrays for those named in `tensors`, and plain values for nulls and the rest."""
    try:
        return _decode_clean(body, tensors)
    except (ValueError, TypeError, RuntimeError, KeyError):
        pass  # leave the handler first, as its traceback holds simdjson's buffers
    return {name: _field(name, value, tensors) for name, value in load(body).items()}


def encode(fields: Mapping[str, Any]) -> bytes:
    return orjson.dumps(fields)


def narrow(name: str, array: Array, dtype: DType) -> Array:
    """A decoded tensor in the request's dtype."""
    if dtype == FLOAT32:
        try:
            return _to_float32(array)  # the usual case, with no second pass
        except FloatingPointError:
            pass
    narrowed = cast(array, dtype)
    if not np.isfinite(narrowed).all():
        index = _first_not_finite(narrowed)
        raise InvalidError(f"{_at(name, index)} is {array[index]:g}, which is too large for {dtype}; {USE_BINARY}")
    return narrowed


def writable(name: str, array: Array) -> orjson.Fragment:
    """A response's tensor as `encode` takes it."""
    if array.itemsize < 4:
        array = array.astype(FLOAT32)
    written = orjson.dumps(np.ascontiguousarray(array) if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" in written:  # orjson writes NaN and the infinities as null
        index = _first_not_finite(array)
        raise InvalidError(f"the response's {_at(name, index)} is {array[index]}, which JSON cannot hold; {USE_BINARY}")
    return orjson.Fragment(written)


def decoding_bytes(body: bytes | bytearray) -> int:
    """The most memory that decoding takes: copies of the text, and an object for each value and each container."""
    copies = 3 if body.isascii() else 6
    return copies * len(body) + sum(nbytes * body.count(mark) for mark, nbytes in OBJECT_BYTES.items())


def decoding_work(body: bytes | bytearray) -> int:
    """The time that decoding may take, as the length of a flat list of numbers that takes as long."""
    return len(body) + LIST_WORK_BYTES * _count_lists(body)


def load(body: bytes | bytearray) -> dict[str, Any]:
    """Numbers are parsed by a Python function, so that other threads get the GIL while a long body is read."""
    try:
        document = json.loads(
            body,
            object_pairs_hook=_agreeing,
            parse_float=lambda digits: float(digits),
            parse_int=lambda digits: int(digits),
            parse_constant=_refuse_constant,
        )
    except RecursionError:
        raise UndecodableError(f"the JSON is nested too deeply; a tensor has at most {MAX_AXES} axes") from None
    except ValueError as error:
        cause = "it is empty" if not body.strip() else identify(body, MEDIA_TYPE) or str(error)[:200]
        raise UndecodableError(f"the body is not JSON: {cause}") from None
    if not isinstance(document, dict):
        raise InvalidError(f'the body is {_kind(document)}, but must be an object such as {{"x": [1, 2]}}')
    return document


def _read_list(array: simdjson.Array) -> tuple[Array, int]:
    """The tensor, and the number of lists that its shape accounts for.

    simdjson flattens whatever nesting it finds. Here every list down to the rows has its length checked; the caller
    rules out lists inside the rows, by counting the body's brackets.
    """
    shape, lists = [len(array)], 1
    level: list[Any] = [array]
    while shape[-1] and isinstance(level[0][0], simdjson.Array) and len(shape) < MAX_AXES:
        level = [child for parent in level for child in parent]
        shape.append(len(level[0]))
        if set(map(type, level)) != {simdjson.Array} or set(map(len, level)) != {shape[-1]}:
            raise ValueError("ragged")
        lists += len(level)
    return np.frombuffer(array.as_buffer(of_type="d")).reshape(shape), lists


def _field(name: str, value: Any, tensors: Container[str]) -> Any:
    return _to_array(name, value) if name in tensors and value is not None else value


def _to_array(name: str, value: Any) -> Array:
    """A tensor from Python's own lists, or an error that names the first entry out of place."""
    shape, first = [], value
    while isinstance(first, list):
        shape.append(len(first))
        first = first[0] if first else None
    if len(shape) > MAX_AXES:
        raise InvalidError(f"{name} is nested {len(shape)} deep, but a tensor has at most {MAX_AXES} axes")
    if fault := next(_faults(name, value, shape, ()), None):
        raise InvalidError(fault)
    try:
        array = np.array(value, FLOAT64)
    except OverflowError:
        array = np.array(math.inf)
    if not np.isfinite(array).all():
        raise InvalidError(f"{name} holds a number too large for any dtype; {USE_BINARY}")
    return array


def _decode_clean(body: bytes | bytearray, tensors: Container[str]) -> dict[str, Any]:
    document = simdjson.Parser().parse(body)
    if not isinstance(document, simdjson.Object) or len(document) > MAX_FIELDS:
        raise ValueError("not a small object")
    fields: dict[str, Any] = {}
    lists = 0
    for name in document:
        value = document[name]
        if name in tensors and isinstance(value, simdjson.Array):
            fields[name], its_lists = _read_list(value)
            lists += its_lists
        elif isinstance(value, simdjson.Array | simdjson.Object):
            raise ValueError("a container where none belongs")
        else:
            fields[name] = _field(name, value, tensors)
    if len(fields) != len(document) or lists != _count_lists(body):
        raise ValueError("a name twice, or a list among numbers")
    return fields


@np.errstate(over="raise")
def _to_float32(array: Array) -> Array:
    return array.astype(FLOAT32)


def _count_lists(body: bytes | bytearray) -> int:
    return len(body) - len(body.replace(b"[", b""))  # replace() leaps with memchr, at ten times count()'s speed


def _faults(name: str, value: Any, shape: list[int], index: tuple[int, ...]) -> Iterator[str]:
    depth = len(index)
    if depth == len(shape):
        if type(value) not in (float, int):
            ragged = f"{name} is ragged: " if isinstance(value, list) else ""
            yield f"{ragged}{_at(name, index)} is {_kind(value)}, but must be a number"
    elif not isinstance(value, list) or len(value) != shape[depth]:
        came = f"a list of {len(value)}" if isinstance(value, list) else _kind(value)
        first = _at(name, (0,) * depth)
        yield f"{name} is ragged: {_at(name, index)} is {came}, but {first} is a list of {shape[depth]}"
    elif depth + 1 < len(shape) or not set(map(type, value)) <= {float, int}:
        for position, child in enumerate(value):
            if depth + 1 < len(shape) or type(child) not in (float, int):
                yield from _faults(name, child, shape, (*index, position))


def _agreeing(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise InvalidError(f"{quote(name)} is given twice, with two values")
    return fields


def _refuse_constant(word: str) -> None:
    raise UndecodableError(f"the body holds {word}, which JSON does not have; {USE_BINARY}")


def _first_not_finite(array: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.isfinite(array).argmin(), array.shape)))


def _at(name: str, index: tuple[int, ...]) -> str:
    return name + "".join(f"[{position}]" for position in index)


def _kind(value: Any) -> str:
    return KINDS.get(type(value), "a number")
