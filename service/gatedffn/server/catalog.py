"""A worker's copy of the list of resident modules, by name and by variant."""

import re
from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from gatedffn.errors import InvalidError, NotFoundError, quote, suggest
from gatedffn.messages import ModuleSpec

NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
NAMES_SHOWN = 3
NEIGHBOURS = 2  # on each side


class Catalog:
    """It never changes: an update makes another."""

    def __init__(self, modules: Mapping[str, ModuleSpec]) -> None:
        self.modules = modules

    def updated(self, changes: Mapping[str, ModuleSpec | None]) -> "Catalog":
        return Catalog({name: module for name, module in {**self.modules, **changes}.items() if module})

    def get(self, name: str) -> ModuleSpec:
        """A module, or one expert of a mixture as a dense module."""
        if module := self.modules.get(name):
            return module
        mixture, _, number = name.rpartition(".")
        if (module := self.modules.get(mixture)) and module.spec.experts:
            if NUMBER.fullmatch(number) and int(number) in module.spec.expert_ids:
                return expert_of(module, int(number))
            raise NotFoundError(f"{mixture} holds no expert {quote(number)}; GET /modules lists its expert_ids")
        hint = suggest(name, dict.fromkeys(self._neighbours(name))) or "; GET /modules lists them"
        raise NotFoundError(f"no module is named {quote(name)}{hint}")

    def sole(self, variant: str | None) -> ModuleSpec:
        """The one module of this variant, or the one module of all."""
        modules = self._by_variant.get(variant, [])
        if len(modules) == 1:
            return modules[0]
        kind = f"{variant} " if variant else ""
        if not modules:
            raise NotFoundError(f"no {kind}module is resident; GET /modules lists them, or post weights with x")
        names = ", ".join(module.name for module in modules[:NAMES_SHOWN])
        more = ", …" if len(modules) > NAMES_SHOWN else ""
        raise InvalidError(
            f"module is missing, and there are {len(modules)} {kind}modules to choose from: {names}{more}"
        )

    @cached_property
    def _by_variant(self) -> dict[str | None, list[ModuleSpec]]:
        found: dict[str | None, list[ModuleSpec]] = {None: list(self.modules.values())}
        for module in self.modules.values():
            found.setdefault(module.variant, []).append(module)
        return found

    @cached_property
    def _sorted_names(self) -> dict[int, list[str]]:
        """Read forwards, and read backwards."""
        return {step: sorted(name[::step] for name in self.modules) for step in (1, -1)}

    def _neighbours(self, name: str) -> Iterator[str]:
        """The names that begin or end most like this one. Comparing it with thousands would hold up the worker."""
        for step, names in self._sorted_names.items():
            place = bisect(names, name[::step])
            yield from (each[::step] for each in names[max(0, place - NEIGHBOURS) : place + NEIGHBOURS])


@lru_cache(maxsize=4096)
def expert_of(mixture: ModuleSpec, number: int) -> ModuleSpec:
    held = mixture.spec.expert_ids
    return replace(
        mixture,
        name=f"{mixture.name}.{number}",
        spec=mixture.spec.expert,
        nbytes=mixture.nbytes // len(held),
        expert=held.index(number),
    )
