"""A server for transformer feed-forward blocks, and its clients."""

from importlib.metadata import version

__version__ = version("gatedffn")
