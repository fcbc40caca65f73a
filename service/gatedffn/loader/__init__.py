"""Everything that can be given as a SOURCE."""

from gatedffn.loader.sources import find_modules, is_synthetic
from gatedffn.loader.synthetic import demo_modules

__all__ = ["demo_modules", "find_modules", "is_synthetic"]
