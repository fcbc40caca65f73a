"""A checkpoint's config.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gatedffn.errors import SetupError

T = TypeVar("T")

KINDS = {str: "a string", bool: "true or false", int: "a whole number", dict: "an object"}


@dataclass(frozen=True)
class Config:
    label: str  # for messages
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, label: str) -> "Config":
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise SetupError(f"cannot read {label}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{label} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise SetupError(f"{label} must hold a JSON object")
        return cls(label, values)

    def get(self, name: str, default: T) -> T:
        """A setting, which must have its default's type."""
        value, kind = self.values.get(name, default), type(default)
        if value is None and kind is not str:  # falsy to transformers, as false, 0 and {} are
            return kind()
        if type(value) is not kind:
            raise SetupError(f"{self.label} gives {name} as {json.dumps(value)[:60]}, but it must be {KINDS[kind]}")
        return value

    def section(self, name: str) -> "Config":
        return Config(f"{self.label} ({name})", self.get(name, {}))
