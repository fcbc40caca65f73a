"""A request's tensors and options, and its response, in either encoding."""

from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from gatedffn.codecs import FLOAT32, FLOAT64, FLOAT_NAMES, FLOATS, Array, DType, binary, cast, text
from gatedffn.errors import InvalidError, quote, suggest
from gatedffn.loader.metadata import check_keys
from gatedffn.server import body
from gatedffn.server.exchange import JSON_HEADER, LONG_WORK_BYTES, Exchange, RawResponse
from gatedffn.server.options import parse_options
from gatedffn.server.schemas import Options
from gatedffn_kernels.activations import PARAMETERS, find_variant

O = TypeVar("O", bound=Options)  # noqa: E741

BINARY_TYPES = tuple(each.encode() for each in binary.MEDIA_TYPES)
BINARY_HEADER = (b"content-type", BINARY_TYPES[0])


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

    __slots__ = ("exchange", "is_binary", "metadata", "options", "tensors")

    def __init__(
        self, exchange: Exchange, is_binary: bool, tensors: dict[str, Array], options: O, metadata: Mapping[str, str]
    ) -> None:
        self.exchange = exchange
        self.is_binary = is_binary
        self.tensors = tensors
        self.options = options
        self.metadata = metadata

    def dtype_of(self, name: str) -> DType:
        """The request's dtype, which its tensor `name` decides."""
        if name not in self.tensors:
            raise InvalidError(f"{name} is missing")
        asked, came = self.options.dtype, self.tensors[name].dtype
        if not self.is_binary or came not in FLOAT_NAMES:
            return FLOATS[asked] if asked else FLOAT32
        if asked and FLOATS[asked] != came:
            raise InvalidError(f"dtype is {asked}, but {name} is {came}; a response has the dtype of its input")
        return came

    def take(self, name: str, dtype: DType) -> Array:
        array = self.tensors.pop(name)
        if not self.is_binary:
            return text.narrow(name, array, dtype)
        if array.dtype == dtype:
            return array
        self.exchange.converted_bytes += array.nbytes
        self.exchange.hold(self.exchange.held + array.size * dtype.itemsize)
        return cast(array, dtype)

    def take_rest(self) -> dict[str, Array]:
        """Each tensor that is left, in its own dtype if it came with one. `dtype` rounds none of these to 16 bits."""
        default = FLOAT64 if self.options.dtype == "float64" else FLOAT32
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

    async def respond(self, tensors: dict[str, Array], **facts: Any) -> RawResponse:
        """`facts` join `shape` and `dtype` in a JSON response. A binary one has only its tensors."""
        if self.is_binary:
            return 200, [BINARY_HEADER], binary.encode(tensors)
        y = tensors["y"]

        def encode() -> bytes:
            written = {name: text.writable(name, array) for name, array in tensors.items()}
            return text.encode({**written, **facts, "shape": y.shape, "dtype": FLOAT_NAMES[y.dtype]})

        work_bytes = sum([each.nbytes for each in tensors.values()])
        return (
            200,
            [JSON_HEADER],
            [encode() if work_bytes <= LONG_WORK_BYTES else await self.exchange.in_thread(encode)],
        )


async def read_call(exchange: Exchange, fields: Fields[O]) -> Call[O]:
    is_binary = exchange.headers.get(b"content-type", b"").lower().startswith(BINARY_TYPES)
    content = await body.read(exchange, is_binary)
    options: dict[str, Any] = {}
    metadata: Mapping[str, str] = {}
    if is_binary:
        tensors, metadata = binary.decode(content)
        for name in tensors:
            if name not in fields.tensors:
                raise fields.refuse(name, fields.tensors)
        if metadata:
            check_keys(metadata, (*fields.option_names, "activation"))
            options = {name: value for name, value in metadata.items() if name in fields.option_names}
    else:
        tensors = {}
        for name, value in (await body.decode_json(exchange, content, text.decode, content, fields.tensors)).items():
            if name not in fields.tensors and name not in fields.option_names:
                raise fields.refuse(name, [*fields.tensors, *sorted(fields.option_names - set(PARAMETERS))])
            if value is not None:
                (tensors if name in fields.tensors else options)[name] = value
    parsed = parse_options(fields.options, exchange.scope["query_string"], options)
    return Call(exchange, is_binary, tensors, parsed, metadata)


def check_activation(metadata: Mapping[str, str], variant: str) -> None:
    """Weights in safetensors may say what they are for. That must be what the request asks of them."""
    named = metadata.get("activation", variant)
    if find_variant(named)[0] is not find_variant(variant)[0]:
        raise InvalidError(f"the request is for {quote(variant)}, but the body's metadata says {quote(named)}")
