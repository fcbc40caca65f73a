"""Which engine holds which module."""

from collections.abc import Sequence

from gatedffn.errors import SetupError
from gatedffn.messages import Found
from gatedffn.settings import format_size


def place(modules: Sequence[Found], devices: Sequence[str], free_bytes: Sequence[int]) -> dict[str, int]:
    """Each module's engine. The largest module goes first, and each goes where it leaves the smallest share in use."""
    # Engines on one device share its memory.
    room = [max(1, free // devices.count(device)) for device, free in zip(devices, free_bytes, strict=True)]
    used = [0] * len(devices)
    placed = {}
    for module in sorted(modules, key=lambda each: -each.nbytes):
        shares = [(taken + module.nbytes) / whole for taken, whole in zip(used, room, strict=True)]
        placed[module.name] = engine = shares.index(min(shares))
        used[engine] += module.nbytes
    if any(taken > whole for taken, whole in zip(used, room, strict=True)):
        offers = " and ".join(f"{name} has {format_size(free)}" for name, free in zip(devices, room, strict=True))
        raise SetupError(
            f"the weights need {format_size(sum(used))}, but {offers} free; choose fewer with --only, or try --quantize"
        )
    return placed
