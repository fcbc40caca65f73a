"""Which server computes each FFN, or each of a mixture's experts. Modules are matched by name, then by digest."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gatedffn.client import Client, Info
from gatedffn.errors import OffloadError
from gatedffn.loader.architecture import Architecture
from gatedffn.remote.cores import shares_cores
from gatedffn.remote.ffns import FFN, Position, position_of
from gatedffn_kernels.spec import Spec

log = logging.getLogger("gatedffn.remote")


class Served(NamedTuple):
    """A module on a server."""

    client: Client
    alias: str  # what comes before the checkpoint's own name: a server may hold several models
    info: Info

    @property
    def model(self) -> tuple[Client, str]:
        return self.client, self.alias


class Share(NamedTuple):
    """What one server computes of an FFN."""

    client: Client
    module: str
    digest: str
    expert_ids: tuple[int, ...] = ()
    shares_cores: bool = False


ByPosition = dict[Position, list[Served]]


def as_clients(clients: Client | Sequence[Client]) -> list[Client]:
    found: list[Any] = list(clients) if isinstance(clients, list | tuple) else [clients]
    if not found:
        raise OffloadError("the list of clients is empty")
    for each in found:
        if not isinstance(each, Client):
            raise TypeError(f"a model takes a gatedffn.client.Client or a list of them, not a {type(each).__name__}")
    return found


def find_candidates(clients: Sequence[Client], architecture: Architecture, ffns: Mapping[Position, FFN]) -> ByPosition:
    """The served modules that have each FFN's place and shape."""
    candidates: ByPosition = {position: [] for position in ffns}
    for client in clients:
        for info in client.modules():
            if "digest" not in info:
                raise OffloadError(f"{client.address.url} does not show its modules' digests; upgrade that server")
            parts = info["name"].split(".")
            for start in range(len(parts)):
                if position := position_of(architecture, ".".join(parts[start:])):
                    if position in ffns and _has_shape(info, ffns[position].spec):
                        candidates[position].append(Served(client, ".".join(parts[:start]), info))
                    break
    return candidates


def holders(ffn: FFN, candidates: Sequence[Served]) -> list[Served]:
    return [each for each in candidates if each.info["digest"] == ffn.digest(each.info["expert_ids"])]


def place(
    ffns: Mapping[Position, FFN], candidates: ByPosition, held: ByPosition, partial: bool
) -> dict[Position, list[Share]]:
    """Each FFN's shares among the servers that hold it. If `partial`, FFNs that no server has are left out."""
    matches = Counter(served.model for each in held.values() for served in each)
    matched_clients = {client for client, _ in matches}
    shares: dict[Position, list[Share]] = {}
    absent: list[str] = []
    incomplete: list[str] = []
    for position, ffn in ffns.items():
        best_first = sorted(
            held[position], key=lambda each: (-len(each.info["expert_ids"] or ()), -matches[each.model])
        )
        found, lacking = _cover(ffn.spec, best_first)
        # On a server that holds this model, modules under another alias are another model's.
        others = [each for each in candidates[position] if each.model in matches or each.client not in matched_clients]
        if found and not lacking:
            shares[position] = found
        elif other := next((each for each in others if each not in best_first), None):
            raise OffloadError(
                f"{ffn.name} is not {other.info['name']} of {other.client.address.url}: their weights or activations "
                "differ; serve the checkpoint and the revision that this model is from, with no edit on either side"
            )
        elif found:
            incomplete.append(f"experts {_some(lacking)} of {ffn.name}")
        else:
            absent.append(ffn.name)
    if incomplete or not shares or (absent and not partial):
        advice = ", or pass partial=True to keep whole FFNs local" if absent and shares and not partial else ""
        names = incomplete if incomplete and partial else [*incomplete, *absent]
        raise OffloadError(f"no server holds {_some(names)}; serve them from this model's checkpoint{advice}")
    if absent:
        log.warning("No server holds %s, so they stay local", _some(absent))
    return shares


def _cover(spec: Spec, held: Sequence[Served]) -> tuple[list[Share], list[int]]:
    """Gives each expert to the first server that has it. Also returns the experts that are left."""
    shares, lacking = [], set(spec.expert_ids)
    for client, _, info in held if spec.experts else held[:1]:
        ids = lacking.intersection(info["expert_ids"] or ())
        if ids or not spec.experts:
            shares.append(Share(client, info["name"], info["digest"], tuple(sorted(ids)), shares_cores(client, info)))
        lacking -= ids
    return shares, sorted(lacking)


def _has_shape(info: Info, spec: Spec) -> bool:
    return all(info[size] == getattr(spec, size) for size in ("d_model", "d_ff", "d_out", "experts"))


def _some(items: Sequence[object], most: int = 8) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
