"""A server for transformer feed-forward blocks, and its clients."""

from importlib.metadata import version
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["__version__", "create_app"]
__version__ = version("gatedffn")


def create_app(*arguments: str) -> "FastAPI":
    """The server as a plain ASGI app. Its lifespan starts the engines, loads the modules, and stops the engines again.

    `arguments` are those of `gatedffn serve`, and the GATEDFFN_ variables supply the rest.
    """
    from gatedffn import asgi, settings  # so that the clients load no FastAPI

    return asgi.standalone_app(settings.parse_settings(arguments))
