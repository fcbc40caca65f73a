"""Hypothesis strategies that damage a sound body."""

from hypothesis import strategies as st

SPLINTERS = st.sampled_from([b"", *(bytes([each]) for each in b'[]{},:"-.019e \0\xff'), b"[]", b"null", b"9" * 25])


@st.composite
def mutations(draw, body):
    """One to three splices. Those that keep the length get past a length prefix."""
    damaged = bytearray(body)
    for _ in range(draw(st.integers(1, 3))):
        start, splinter = draw(st.integers(0, len(damaged))), draw(SPLINTERS)
        damaged[start : start + draw(st.just(len(splinter)) | st.integers(0, 2))] = splinter
    return bytes(damaged)
