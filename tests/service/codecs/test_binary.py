"""The safetensors library is the reference."""

import numpy as np
import pytest
import safetensors
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gatedffn.codecs import binary
from gatedffn.errors import APIError
from support.fuzz import mutations


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(list(binary.DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    array = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


bodies = st.dictionaries(st.text(max_size=4), arrays(), max_size=3)


def contents(tensors):
    return {name: (binary.CODES[each.dtype], list(each.shape), each.tobytes()) for name, each in tensors.items()}


def library_reads(body):
    return {name: (each["dtype"], each["shape"], bytes(each["data"])) for name, each in safetensors.deserialize(body)}


@given(bodies)
def test_the_library_and_we_read_what_we_write(tensors):
    body = b"".join(binary.encode(tensors))
    decoded, _ = binary.decode(body)
    assert library_reads(body) == contents(decoded) == contents(tensors)
    assert all(each.flags.aligned for each in decoded.values())


@settings(max_examples=600)
@given(bodies.map(lambda tensors: b"".join(binary.encode(tensors))).flatmap(mutations))
@example(b"\x02\0\0\0\0\0\0\0{}")
def test_a_damaged_body_is_rejected_or_read_as_the_library_reads_it(body):
    try:
        decoded, _ = binary.decode(body)
    except APIError as error:
        assert error.status in (400, 422)  # noqa: PT017
    else:
        assert contents(decoded) == library_reads(body)


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_neither_direction_copies_a_long_tensor(kind):
    x = np.arange(60_000, dtype=np.float32)
    pieces = binary.encode({"x": x})
    body = kind(b"".join(pieces))
    assert np.shares_memory(np.asarray(pieces[1]), x)
    assert np.shares_memory(binary.decode(body)[0]["x"], np.frombuffer(body, np.uint8))
