"""A request's options, gathered from its query string and its body."""

from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar, cast
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError

from gatedffn.errors import InvalidError, quote, suggest

Model = TypeVar("Model", bound=BaseModel)

LONGEST_VALUE = 1024


def parse_options(model: type[Model], query: bytes, from_body: dict[str, Any] | None = None) -> Model:
    if not from_body:
        return cast(Model, _parse(model, query))
    for name, value in from_body.items():
        if isinstance(value, list | dict) or (isinstance(value, str) and len(value) > LONGEST_VALUE):
            raise InvalidError(f"{name} must be one short value, but is a {type(value).__name__} of {len(value)}")
    return cast(Model, _parse(model, query, *chain(*from_body.items())))


@lru_cache(maxsize=512, typed=True)
def _parse(model: type[BaseModel], query: bytes, *from_body: Any) -> BaseModel:
    """`from_body` is names and values in turn, so that the cache tells 1 from true."""
    given = [(name, value, False) for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True)]
    given += [
        (name, value, True) for name, value in zip(from_body[::2], from_body[1::2], strict=True) if value is not None
    ]
    values: dict[str, Any] = {}
    for name, raw, is_typed in given:
        if name not in model.model_fields:
            known = suggest(name, model.model_fields) or f"; the options are {', '.join(model.model_fields) or 'none'}"
            raise InvalidError(f"{quote(name)} is not an option{known}")
        try:
            value = getattr(model.model_validate({name: raw}, strict=is_typed and not isinstance(raw, str)), name)
        except ValidationError as error:
            raise InvalidError(f"{name} is {quote(str(raw))}: {error.errors()[0]['msg']}") from None
        if values.setdefault(name, value) != value:
            raise InvalidError(f"{name} is given twice, as {quote(str(values[name]))} and {quote(str(value))}")
    return model.model_validate(values)
