"""What routes declare to FastAPI: their entries in the OpenAPI file."""

from typing import Annotated, Any

from fastapi import Body, Depends, Header, Query
from pydantic import BaseModel

from gatedffn import errors
from gatedffn.codecs import binary
from gatedffn.server.examples import as_examples
from gatedffn.server.schemas import Error

BYTES = {"schema": {"type": "string", "format": "binary"}}
BINARY_BODY = {"requestBody": {"required": True, "content": dict.fromkeys(binary.MEDIA_TYPES, BYTES)}}

READ_ERRORS = (
    errors.UnauthorizedError,
    errors.ForbiddenError,
    errors.NotFoundError,
    errors.InvalidError,
    errors.UnavailableError,
)
BODY_ERRORS = (
    *READ_ERRORS,
    errors.UndecodableError,
    errors.StalledError,
    errors.WrongWeightsError,
    errors.TooLargeError,
    errors.OverloadedError,
    errors.DeadlineError,
)


def error_responses(*kinds: type[errors.APIError], model: type[BaseModel] = Error) -> dict[int | str, dict[str, Any]]:
    ordered = sorted(kinds, key=lambda kind: kind.status)
    return {kind.status: {"model": model, "description": kind.__doc__} for kind in ordered}


def tensor_route(response: type[BaseModel]) -> dict[str, Any]:
    """The keywords for a route that speaks both encodings."""
    responses = {200: {"content": {binary.MEDIA_TYPE: BYTES}}, **error_responses(*BODY_ERRORS)}
    return {"response_model": response, "responses": responses, "openapi_extra": BINARY_BODY}


def takes(options: type[BaseModel] | None, body: type[BaseModel] | None = None, **examples: Any) -> Any:
    """Marks a route's `Exchange` with what the route will read from it. FastAPI describes this and never calls it."""
    deadline = Header(alias="X-Timeout-Ms", ge=0, description="Give up, with 504, after this many milliseconds.")

    def read_options(options: Annotated[options, Query()]) -> None: ...  # type: ignore[valid-type]
    def read_body(body: Annotated[body, Body(openapi_examples=as_examples(examples))]) -> None: ...  # type: ignore[valid-type]
    def nothing() -> None: ...

    def read(
        options: None = Depends(read_options if options else nothing),
        body: None = Depends(read_body if body else nothing),
        timeout: Annotated[float | None, deadline] = None,
    ) -> None: ...

    return Depends(read)
