"""Inference bodies of the Open Inference Protocol: a JSON object, and after it the bytes of any binary tensors."""

import json
import math
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from gatedffn.codecs import BFLOAT16, FLOAT16, FLOAT32, Array, Buffer, DType, binary, text, to_bytes, view
from gatedffn.errors import InvalidError, UndecodableError

FLOAT_TYPES = {"FP32": FLOAT32, "FP16": FLOAT16, "BF16": BFLOAT16}
INTEGER_TYPES: dict[str, DType] = {
    f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (64, 32, 16, 8)
}
INPUT_TYPES = {"x": FLOAT_TYPES, "expert_ids": INTEGER_TYPES, "expert_weights": FLOAT_TYPES}
DATATYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
NULL = Raw(b"null")
USAGE = "a model takes the input x, a mixture also expert_ids and expert_weights, and each has one output, y"

# The protocol lets any of these objects carry other parameters, such as `priority` or `content_type`.


class InputParameters(Struct):
    binary_data_size: binary.Size | None = None
    shared_memory_region: None = None


class Input(Struct, forbid_unknown_fields=True):
    name: Literal["x", "expert_ids", "expert_weights"]
    shape: tuple[binary.Size, ...]
    datatype: Annotated[str, msgspec.Meta(max_length=16)]
    parameters: InputParameters | None = None
    data: Raw = NULL


class OutputParameters(Struct):
    binary_data: bool | None = None
    classification: Literal[0] | None = None
    shared_memory_region: None = None


class Output(Struct, forbid_unknown_fields=True):
    name: Literal["y"]
    parameters: OutputParameters | None = None


class Parameters(Struct):
    binary_data_output: bool | None = None
    timeout: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] | None = None  # µs; 0 is none
    digest: Annotated[str, msgspec.Meta(max_length=1024)] | None = None


class Request(Struct, forbid_unknown_fields=True):
    inputs: Annotated[tuple[Input, ...], msgspec.Meta(max_length=len(INPUT_TYPES))]
    outputs: Annotated[tuple[Output, ...], msgspec.Meta(max_length=1)] | None = None
    parameters: Parameters | None = None
    id: Annotated[str, msgspec.Meta(max_length=1024)] | None = None
    model_name: str | None = None  # KServe's client adds these, but the path decides
    model_version: str | None = None


class Inference(NamedTuple):
    tensors: dict[str, Array]
    id: str | None = None
    wants_binary: bool = True
    timeout_ms: float = 0
    digest: str | None = None


DECODER = msgspec.json.Decoder(Request)


def decode(document: bytes | bytearray, body: Buffer) -> Inference:
    """`document` is the JSON with which `body` begins."""
    request = _read_request(document)
    parameters = request.parameters or Parameters()
    asked = request.outputs[0].parameters if request.outputs else None
    wants_binary = parameters.binary_data_output if asked is None or asked.binary_data is None else asked.binary_data
    sizes = [each.parameters.binary_data_size if each.parameters else None for each in request.inputs]
    start, stated = len(document), sum(size or 0 for size in sizes)
    if len(body) - start != stated:
        raise UndecodableError(f"{len(body) - start} bytes follow the JSON, but binary_data_size gives {stated}")
    tensors: dict[str, Array] = {}
    for each, size in zip(request.inputs, sizes, strict=True):
        if each.name in tensors:
            raise InvalidError(f"{each.name} is given twice")
        tensors[each.name] = _read_tensor(each, size, body, start)
        start += size or 0
    if "x" not in tensors:
        raise InvalidError(f"x is missing; {USAGE}")
    return Inference(tensors, request.id, bool(wants_binary), (parameters.timeout or 0) / 1e3, parameters.digest)


def decode_raw(body: Buffer, width: int) -> Inference:
    """A request with no JSON at all: rows of x, in the datatype of the model's metadata."""
    rows, rest = divmod(len(body), width * FLOAT32.itemsize)
    if rest:
        raise InvalidError(f"the raw body has {len(body)} bytes, which are not whole rows of {width} FP32 numbers")
    return Inference({"x": view(body, 0, FLOAT32, (rows, width))})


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
    return [text.encode(response), to_bytes(y)] if as_binary else [text.encode(response)]


def _read_request(document: bytes | bytearray) -> Request:
    try:
        try:
            return DECODER.decode(document)
        except (msgspec.DecodeError, ValueError, RecursionError):  # `text.load` knows every encoding, and names faults
            return DECODER.decode(json.dumps(text.load(document)))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidError(f"{str(error)[:200]}; {USAGE}") from None


def _read_tensor(tensor: Input, stated: int | None, body: Buffer, start: int) -> Array:
    """Integers that came as JSON stay float64, for the caller to check."""
    name, shape, types = tensor.name, tensor.shape, INPUT_TYPES[tensor.name]
    binary.check_shape(name, shape)
    if tensor.datatype not in types:
        raise InvalidError(f"{name} has datatype {tensor.datatype!r}, but must be one of {', '.join(types)}")
    dtype, size = types[tensor.datatype], math.prod(shape)
    if (stated is None) == (tensor.data == NULL):
        raise InvalidError(f"{name} must have either data or the parameter binary_data_size")
    if stated is not None:
        if stated != size * dtype.itemsize:
            raise InvalidError(
                f"{name} has {stated} bytes, but {tensor.datatype} {list(shape)} takes {size * dtype.itemsize}"
            )
        return view(body, start, dtype, shape)
    values: Array = text.decode(b"".join((b'{"%b":' % name.encode(), tensor.data, b"}")), (name,))[name]
    if values.shape not in ((size,), shape):
        raise InvalidError(
            f"{name}'s data has shape {list(values.shape)}, but must be {list(shape)}, or that made flat"
        )
    return text.narrow(name, values.reshape(shape), dtype) if types is FLOAT_TYPES else values.reshape(shape)
