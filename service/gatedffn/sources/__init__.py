"""Everything that can be given as a SOURCE."""

from gatedffn.sources.grammar import find_blocks, is_synthetic
from gatedffn.sources.synthetic import demo_blocks

__all__ = ["demo_blocks", "find_blocks", "is_synthetic"]
