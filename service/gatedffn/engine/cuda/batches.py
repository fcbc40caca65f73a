"""Bucketing, padding and splitting a batch. Nothing here calls CUDA."""

from collections.abc import Iterator, Sequence

from gatedffn.codecs import Array

# A batch of up to this many rows is padded to the next of them and replayed as a graph. Above the last, a launch
# costs little beside the copies.
BUCKETS = (4, 16, 64, 128, 256)


def bucket_for(rows: int) -> int:
    return next((bucket for bucket in BUCKETS if bucket >= rows), rows)


def split(parts: Sequence[Array], most_rows: int) -> Iterator[list[Array]]:
    """The same rows in the same order, in batches of at most `most_rows`. Nothing is copied."""
    batch: list[Array] = []
    room = most_rows
    for part in parts:
        while len(part) > room:
            yield [*batch, part[:room]]
            batch, part, room = [], part[room:], most_rows
        batch.append(part)
        room -= len(part)
    yield batch


def fill(buffer: Array, parts: Sequence[Array]) -> None:
    """The rows that are left over become zeros, so that a kernel never sees an earlier request."""
    start = 0
    for part in parts:
        buffer[start : start + len(part)] = part
        start += len(part)
    buffer[start:] = 0
