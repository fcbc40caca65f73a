"""Hypothesis strategies that damage a valid body."""

from hypothesis import strategies as st

FRAGMENTS = st.sampled_from([b"", *(bytes([each]) for each in b'[]{},:"-.019e \0\xff'), b"[]", b"null", b"9" * 25])


@st.composite
def mutations(draw, body):
    """One to three splices. Those that keep the length get past a length prefix."""
    damaged = bytearray(body)
    for _ in range(draw(st.integers(1, 3))):
        start, fragment = draw(st.integers(0, len(damaged))), draw(FRAGMENTS)
        damaged[start : start + draw(st.just(len(fragment)) | st.integers(0, 2))] = fragment
    return bytes(damaged)
