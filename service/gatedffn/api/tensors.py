"""A request's tensors and options, and its answer, in either encoding."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

import numpy as np

from gatedffn.api.exchange import Answer, Exchange
from gatedffn.api.options import parse_options
from gatedffn.api.schemas import Options
from gatedffn.codecs import FLOAT32, FLOAT64, FLOAT_NAMES, FLOATS, Array, DType, binary, cast, text
from gatedffn.errors import InvalidError, quote, suggest

T = TypeVar("T")
O = TypeVar("O", bound=Options)  # noqa: E741

BINARY_TYPES = tuple(each.encode() for each in binary.MEDIA_TYPES)
BINARY_HEADER = (b"content-type", BINARY_TYPES[0])
JSON_HEADER = (b"content-type", text.MEDIA_TYPE.encode())
PARAMETERS = ("alpha", "beta")

# Memory for each byte of a body, charged before it is read and corrected once its contents are known.
BINARY_GROWTH = 2  # the tensors and an answer as large
JSON_GROWTH = 4  # the tensors, and an answer as it is written
LONG_JSON_BYTES = 4 << 20  # long enough to hold up the event loop


class Fields(Generic[O]):
    """The names that a route takes."""

    def __init__(self, options: type[O], tensors: Collection[str]) -> None:
        self.options = options
        self.option_names = frozenset(options.model_fields)
        self.tensors = dict.fromkeys((*tensors, *PARAMETERS))

    def refuse(self, name: str, known: Collection[str]) -> InvalidError:
        if name in self.option_names:
            return InvalidError(f"{name} is an option, not a tensor; put it in the query string")
        return InvalidError(f"{quote(name)} is not a field{suggest(name, known) or '; they are ' + ', '.join(known)}")


class Call(Generic[O]):
    """A decoded request. `tensors` are as they came, until `take` gives them their dtype."""

    __slots__ = ("exchange", "is_binary", "options", "tensors")

    def __init__(self, exchange: Exchange, is_binary: bool, tensors: dict[str, Array], options: O) -> None:
        self.exchange = exchange
        self.is_binary = is_binary
        self.tensors = tensors
        self.options = options

    def dtype_of(self, name: str) -> DType:
        """The request's dtype, which its tensor `name` decides."""
        if name not in self.tensors:
            raise InvalidError(f"{name} is missing")
        asked, came = self.options.dtype, self.tensors[name].dtype
        if not self.is_binary or came not in FLOAT_NAMES:
            return FLOATS[asked] if asked else FLOAT32
        if asked and FLOATS[asked] != came:
            raise InvalidError(f"dtype is {asked}, but {name} is {came}; an answer has the dtype of its input")
        return came

    def take(self, name: str, dtype: DType) -> Array:
        array = self.tensors.pop(name)
        if not self.is_binary:
            return text.narrow(name, array, dtype)
        if array.dtype != dtype:
            self.exchange.hold(self.exchange.held + array.size * dtype.itemsize)
        return cast(array, dtype)

    def take_rest(self) -> dict[str, Array]:
        """Each tensor that is left, in its own dtype if it came with one."""
        default = FLOATS[self.options.dtype or "float32"]
        keeps = {name: self.is_binary and array.dtype in FLOAT_NAMES for name, array in self.tensors.items()}
        return {name: self.take(name, self.tensors[name].dtype if kept else default) for name, kept in keeps.items()}

    def take_parameters(self) -> dict[str, Array]:
        """`alpha` and `beta`, from wherever they were given, unrounded."""
        found = {}
        for name in PARAMETERS:
            option = getattr(self.options, name)
            if name in self.tensors:
                found[name] = self.take(name, FLOAT64)
                if option is not None and (found[name] != option).any():
                    raise InvalidError(f"{name} is given twice, with two values")
            elif option is not None:
                found[name] = np.array(option)
        return found

    async def answer(self, tensors: dict[str, Array], **facts: Any) -> Answer:
        """`facts` join `shape` and `dtype` in a JSON answer. A binary one has only its tensors."""
        if self.is_binary:
            return Answer(200, [BINARY_HEADER], binary.encode(tensors))
        y = tensors["y"]

        def encode() -> bytes:
            written = {name: text.writable(name, array) for name, array in tensors.items()}
            return text.encode({**written, **facts, "shape": y.shape, "dtype": FLOAT_NAMES[y.dtype]})

        return Answer(200, [JSON_HEADER], [await run_codec(sum([each.nbytes for each in tensors.values()]), encode)])


async def read_call(exchange: Exchange, fields: Fields[O]) -> Call[O]:
    settings, query = exchange.service.settings, exchange.scope["query_string"]
    is_binary = exchange.headers.get(b"content-type", b"").lower().startswith(BINARY_TYPES)
    options: dict[str, Any]
    if is_binary:
        tensors, metadata = binary.decode(await exchange.read(settings.max_body, "--max-body", BINARY_GROWTH))
        for name in tensors:
            if name not in fields.tensors:
                raise fields.refuse(name, fields.tensors)
        options = {name: value for name, value in metadata.items() if name in fields.option_names} if metadata else {}
    else:
        body = await exchange.read(settings.max_json_body, "--max-json-body", JSON_GROWTH)
        await charge_for_json(exchange, body, len(body))
        options = await run_codec(len(body), text.decode, body, fields.tensors)
        tensors = {name: options.pop(name) for name in list(options) if name in fields.tensors}
        for name in options:
            if name not in fields.option_names:
                raise fields.refuse(name, [*fields.tensors, *sorted(fields.option_names - set(PARAMETERS))])
    return Call(exchange, is_binary, tensors, parse_options(fields.options, query, options))


async def charge_for_json(exchange: Exchange, body: bytes | bytearray, length: int) -> None:
    """Correct the charge to what decoding the body's first `length` bytes will take.

    A short body is decoded before any other request can run, so if even the worst would fit there is no need to look.
    """
    service = exchange.service
    if length > LONG_JSON_BYTES or service.held_bytes + text.WORST_GROWTH * length > service.settings.max_memory:
        document = body[:length] if length < len(body) else body
        exchange.hold(len(body) - length + await run_codec(length, text.decoding_bytes, document))


async def run_codec(nbytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """A thread does not make a codec faster, as they all hold the GIL, but it lets others in between its steps."""
    return await asyncio.to_thread(function, *arguments) if nbytes > LONG_JSON_BYTES else function(*arguments)
