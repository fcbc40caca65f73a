"""The resident modules, by name and by variant."""

from gatedffn.engine.module import Module
from gatedffn.errors import InvalidError, NotFoundError, quote, suggest

NAMES_SHOWN = 3


class Registry:
    """One thread writes while the event loop reads. A request keeps the `Module` that it found, come what may."""

    def __init__(self) -> None:
        self._by_name: dict[str, Module] = {}
        self._by_variant: dict[str, dict[str, Module]] = {}

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def modules(self) -> list[Module]:
        return list(self._by_name.values())

    def put(self, module: Module) -> None:
        old = self._by_name.get(module.name)
        self._by_name[module.name] = module
        self._by_variant.setdefault(module.spec.variant, {})[module.name] = module
        if old and old.spec.variant != module.spec.variant:
            del self._by_variant[old.spec.variant][old.name]

    def remove(self, name: str) -> None:
        if old := self._by_name.pop(name, None):
            del self._by_variant[old.spec.variant][name]

    def get(self, name: str) -> Module:
        try:
            return self._by_name[name]
        except KeyError:
            hint = suggest(name, list(self._by_name)) or "; GET /modules lists them"
            raise NotFoundError(f"no module is named {quote(name)}{hint}") from None

    def sole(self, variant: str | None) -> Module:
        """The one module of this variant, or the one module of all."""
        modules = list((self._by_name if variant is None else self._by_variant.get(variant, {})).values())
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
