import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatedffn.engine.cuda.batches import bucket_for, fill, split


@pytest.mark.parametrize(("rows", "bucket"), [(1, 4), (4, 4), (5, 16), (65, 128), (256, 256), (257, 257)])
def test_rows_go_to_the_next_bucket_and_past_the_last_are_not_padded(rows, bucket):
    assert bucket_for(rows) == bucket


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 20))
def test_a_split_keeps_every_row_in_order_in_the_fewest_batches(sizes, most_rows):
    rows = np.arange(sum(sizes))
    batches = [np.concatenate(each) for each in split(np.split(rows, np.cumsum(sizes)[:-1]), most_rows)]
    assert [len(each) for each in batches[:-1]] == [most_rows] * (len(batches) - 1)
    assert 0 < len(batches[-1]) <= most_rows
    assert np.array_equal(np.concatenate(batches), rows)


def test_padding_rows_keep_nothing_of_what_was_there():
    buffer = np.full((4, 1), np.nan)
    fill(buffer, [np.array([[1.0]]), np.array([[2.0]])])
    assert buffer.tolist() == [[1], [2], [0], [0]]
