"""How a SOURCE is spelt."""

import os
import re

RANDOM = "random:"
ALIASED = re.compile(r"(\w[\w.-]*)=(.*)", re.DOTALL)


def is_synthetic(source: str) -> bool:
    """Whether the source's weights are made from a seed, and so need no API key."""
    match = ALIASED.fullmatch(source)
    return (match[2] if match else source).startswith(RANDOM)


def split_alias(source: str) -> tuple[str, str]:
    """What goes before each name, and the rest. A path that exists may have `=` in it, as in lr=0.1/model."""
    match = ALIASED.fullmatch(source)
    if match and (is_synthetic(source) or not os.path.lexists(source)):
        return f"{match[1]}.", match[2]
    return "", source
