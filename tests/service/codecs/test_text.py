"""Python's json module is the reference."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gatedffn.codecs import FLOATS, text
from gatedffn.errors import APIError, InvalidError
from support.fuzz import mutations

numbers = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**25), 10**25)
trees = st.recursive(numbers | st.sampled_from([None, True, "1", {}]), lambda each: st.lists(each, max_size=3))
number_trees = st.recursive(st.just(1), lambda each: st.lists(each, max_size=2), max_leaves=8)
tensors = hnp.arrays(np.float64, hnp.array_shapes(min_dims=0, max_side=3), elements=st.floats(-1e4, 1e4))


def shape_of(value):
    """None unless it is a rectangle of finite numbers."""
    if not isinstance(value, list):
        return () if type(value) in (int, float) and abs(value) < math.inf else None
    shapes = {shape_of(each) for each in value} or {()}
    return (len(value), *shapes.pop()) if len(shapes) == 1 and None not in shapes else None


def assert_read_as(decoded, value):
    assert decoded.shape == shape_of(value)
    assert decoded.tolist() == np.array(value, np.float64).tolist()


@settings(max_examples=600)
@given(
    x=trees.filter(lambda x: x is not None) | number_trees,
    other=number_trees,
    module=st.sampled_from(["a", "[", "[]]"]),
)
def test_a_rectangle_of_numbers_is_read_and_anything_else_is_rejected(x, other, module):
    body = json.dumps({"x": x, "up": other, "module": module}).encode()
    if None in (shape_of(x), shape_of(other)):
        with pytest.raises(InvalidError):
            text.decode(body, {"x", "up"})
    else:
        fields = text.decode(body, {"x", "up"})
        assert_read_as(fields["x"], x)
        assert_read_as(fields["up"], other)
        assert fields["module"] == module


@settings(max_examples=600)
@given(tensors.map(lambda x: json.dumps({"x": x.round(1).tolist()}).encode()).flatmap(mutations))
def test_a_damaged_body_is_rejected_or_read_as_python_reads_it(body):
    try:
        fields = text.decode(body, {"x"})
    except APIError as error:
        assert error.status in (400, 422)  # noqa: PT017
    else:
        document = json.loads(body)
        assert fields.keys() == document.keys()
        if fields.get("x") is not None:
            assert_read_as(fields["x"], document["x"])


@given(tensors, st.sampled_from(list(FLOATS.values())))
def test_a_response_is_written_without_loss(x, dtype):
    y = x.astype(dtype).T
    written = json.loads(text.encode({"y": text.writable("y", y)}))["y"]
    assert np.array_equal(np.array(written).astype(dtype), y)


@pytest.mark.parametrize("item", ["0", "0.123456789", "[0]", "[[[0]]]", "[]", "{}", '"ab"', '{"a":0}', '"😀"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_charge_covers_what_decoding_allocates(item, encoding):
    body = ('{"x":[' + ",".join([item] * 5000) + "]}").encode(encoding)
    tracemalloc.start()
    try:
        text.decode(body, {"x"})
    except InvalidError:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak <= text.decoding_bytes(body)
