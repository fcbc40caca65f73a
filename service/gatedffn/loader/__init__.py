"""Everything that can be given as a SOURCE.

`locations`, `metadata` and `stamps` serve processes that have no torch, so the rest is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["demo_modules", "find_modules"]

if TYPE_CHECKING:
    from gatedffn.loader.sources import find_modules
    from gatedffn.loader.synthetic import demo_modules
else:

    def __getattr__(name: str) -> object:
        homes = {"find_modules": "sources", "demo_modules": "synthetic"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{homes[name]}"), name)
