"""Named NumPy arrays to and from bytes: `binary` for safetensors, `text` for JSON."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Buffer = bytes | bytearray | memoryview

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOATS = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16, FLOAT64)}
FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}  # dtype.name is rebuilt on each call

MAX_AXES = 16
SHORT_BYTES = 32 << 10  # so little that copying or decoding it is quicker than avoiding that


def cast(array: Array, dtype: DType) -> Array:
    """Rounded as IEEE 754 says: a value too large becomes infinite."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype)


def view(buffer: Buffer, offset: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The tensor at `offset`, copied only if it is not aligned."""
    array: Array = np.ndarray(shape, dtype, buffer, offset)
    return array if array.flags.aligned else array.copy()


def raw(array: Array) -> memoryview:
    """The array's bytes in row-major order, not copied if they already are."""
    return array.ravel().view(np.uint8).data


def to_bytes(array: Array) -> bytes | memoryview:
    """The same, only to be read."""
    return array.tobytes() if array.nbytes < SHORT_BYTES else raw(array)
