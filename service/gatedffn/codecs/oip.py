"""Inference bodies of the Open Inference Protocol: a JSON object, and after it the bytes of any binary tensor."""

import json
import math
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from gatedffn.codecs import BFLOAT16, FLOAT16, FLOAT32, Array, Buffer, binary, raw, text, view
from gatedffn.errors import InvalidError, UndecodableError

DATATYPES = {"FP32": FLOAT32, "FP16": FLOAT16, "BF16": BFLOAT16}
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}


class InputParameters(Struct, frozen=True):
    binary_data_size: binary.Size | None = None


class Input(Struct, forbid_unknown_fields=True):
    name: Literal["x"]
    shape: tuple[binary.Size, ...]
    datatype: Literal["FP32", "FP16", "BF16"]
    parameters: InputParameters = InputParameters()
    data: Raw = Raw()


class OutputParameters(Struct, frozen=True, forbid_unknown_fields=True):
    binary_data: bool | None = None


class Output(Struct, forbid_unknown_fields=True):
    name: Literal["y"]
    parameters: OutputParameters = OutputParameters()


class Parameters(Struct, frozen=True):
    """The protocol lets a request carry others, such as `priority`, which cannot change the answer."""

    binary_data_output: bool = False
    timeout: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0  # µs; 0 is none


class Request(Struct, forbid_unknown_fields=True):
    inputs: tuple[Input]
    outputs: Annotated[tuple[Output, ...], msgspec.Meta(max_length=1)] = ()
    parameters: Parameters = Parameters()
    id: Annotated[str, msgspec.Meta(max_length=1024)] | None = None


class Inference(NamedTuple):
    x: Array
    id: str | None
    wants_binary: bool
    timeout_ms: float


DECODER = msgspec.json.Decoder(Request)


def decode(document: bytes | bytearray, body: bytes | bytearray) -> Inference:
    """`document` is the JSON with which `body` begins."""
    request = _read_request(document)
    asked = request.outputs[0].parameters.binary_data if request.outputs else None
    wants_binary = request.parameters.binary_data_output if asked is None else asked
    x = _read_tensor(request.inputs[0], body, len(document))
    return Inference(x, request.id, wants_binary, request.parameters.timeout / 1e3)


def encode(model: str, request_id: str | None, y: Array, as_binary: bool) -> list[Buffer]:
    """The JSON, and then y's bytes if it is binary."""
    output: dict[str, Any] = {"name": "y", "datatype": DATATYPE_NAMES[y.dtype], "shape": y.shape}
    if as_binary:
        output["parameters"] = {"binary_data_size": y.nbytes}
    else:
        output["data"] = text.writable("y", y.ravel())
    response = {"model_name": model, "model_version": "1", "outputs": [output]}
    if request_id is not None:
        response["id"] = request_id
    return [text.encode(response), raw(y)] if as_binary else [text.encode(response)]


def _read_request(document: bytes | bytearray) -> Request:
    try:
        try:
            return DECODER.decode(document)
        except (msgspec.DecodeError, ValueError, RecursionError):  # `text.load` knows every encoding, and names faults
            return DECODER.decode(json.dumps(text.load(document)))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidError(
            f"{str(error)[:200]}; a model takes one input, x, in {', '.join(DATATYPES)}, and has one output, y"
        ) from None


def _read_tensor(x: Input, body: bytes | bytearray, start: int) -> Array:
    binary.check_shape("x", x.shape)
    dtype, size, trailing = DATATYPES[x.datatype], math.prod(x.shape), len(body) - start
    stated = x.parameters.binary_data_size
    if (stated is None) == (not x.data):
        raise InvalidError("x must have either data or the parameter binary_data_size")
    if trailing != (stated or 0):
        raise UndecodableError(f"{trailing} bytes follow the JSON, but binary_data_size is {str(stated)[:20]}")
    if stated is not None:
        if stated != size * dtype.itemsize:
            raise InvalidError(f"x has {stated} bytes, but {x.datatype} {list(x.shape)} takes {size * dtype.itemsize}")
        return view(body, start, dtype, x.shape)
    values = text.decode(b"".join((b'{"x":', x.data, b"}")), ("x",))["x"]
    if values is None:
        raise InvalidError("x's data is null, but must be a list of numbers")
    if values.shape not in ((size,), x.shape):
        raise InvalidError(f"x's data has shape {list(values.shape)}, but must be {list(x.shape)}, or that made flat")
    return text.narrow("x", values.reshape(x.shape), dtype)
