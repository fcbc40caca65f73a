"""Checks that a quantization_config has only known settings, since ignoring one could give wrong weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config


@dataclass(frozen=True)
class Rules:
    free: str  # keys that may have any value, between spaces: a layout reads them, or they leave the weights alone
    limited: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # keys, and the values that are computed


def check_settings(settings: Config, rules: Rules) -> None:
    """A key whose value is null sets nothing."""
    for key, value in settings.values.items():
        if value is None or key in rules.free.split():
            continue
        if key not in rules.limited:
            raise SetupError(
                f"{settings.label} sets {quote(key)}, which gatedffn does not know, and ignoring it could give wrong "
                "weights; if it changes nothing about them, remove it from a copy of the config"
            )
        if _folded(value) not in map(_folded, rules.limited[key]):
            raise SetupError(
                f"{settings.label} gives {key} as {json.dumps(value)[:60]}, but gatedffn computes only "
                + ", ".join(map(json.dumps, rules.limited[key]))
            )


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value
