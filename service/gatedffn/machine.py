"""The CPUs and memory that this process may use, which under a cgroup's limits are fewer than the host's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def cpu_count() -> int:
    return max(1, int(min(cpu_quota(), len(os.sched_getaffinity(0)))))


def cpu_quota(root: Path = ROOT) -> float:
    """In CPUs; infinite if there is none."""
    limits = (_read(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups(root, "cpu"))
    return min((int(words[0]) / int(words[1]) for words in limits if words and words[0].isdigit()), default=math.inf)


def free_memory(root: Path = ROOT) -> int:
    """In bytes. A cgroup's file cache can be reclaimed, so it does not count against the limit."""
    free: int = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit, words = _read(group, "memory.max", "memory.limit_in_bytes"), _read(group, "memory.stat")
        if limit and limit[0].isdigit():
            usage = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            free = min(free, int(limit[0]) - usage.get("anon", usage.get("total_rss", 0)))
    return free


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of cgroups. A limit on any of them holds."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / group


def _read(group: Path, *names: str) -> list[str]:
    return [word for name in names if os.access(group / name, os.R_OK) for word in (group / name).read_text().split()]
