"""A checkpoint's config.json."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast, overload

from gatedffn.errors import SetupError

T = TypeVar("T")

KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class Key(Generic[T]):
    """A setting of the config, and the value that transformers gives it when it is absent."""

    spellings: str  # separated by spaces; the first that a config has counts
    default: T

    @property
    def names(self) -> list[str]:
        return self.spellings.split()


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
        return self._typed(name, self.values.get(name, default), default)

    def section(self, name: str) -> "Config":
        return Config(f"{self.label} ({name})", self.get(name, {}))

    @overload
    def resolve(self, setting: Key[T], layer: int | None = None) -> T: ...
    @overload
    def resolve(self, setting: Key[T] | T) -> T: ...
    def resolve(self, setting: Key[T] | T, layer: int | None = None) -> T:
        """A key's value, or a constant as it is. Given a layer, the config may hold a list with a value for each."""
        if not isinstance(setting, Key):
            return setting
        name = next((name for name in setting.names if name in self.values), "")
        value = self.values[name] if name else setting.default
        if layer is None or not isinstance(value, list):
            return self._typed(name, value, setting.default)
        if value and layer >= len(value):
            raise SetupError(f"{self.label} gives {name} for {len(value)} layers, but not for layer {layer}")
        return self._typed(name, value[layer] if value else None, setting.default)

    def _typed(self, name: str, value: Any, default: T) -> T:
        kind: Any = type(default)
        if value is None and kind is not str:  # falsy to transformers, as false, 0 and {} are
            value = kind()
        is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
        if not (is_number if kind is float else type(value) is kind):
            raise SetupError(f"{self.label} gives {name} as {json.dumps(value)[:60]}, but it must be {KINDS[kind]}")
        return cast("T", float(value) if kind is float else value)
