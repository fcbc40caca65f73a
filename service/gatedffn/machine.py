"""The CPUs and memory that this process may use, which in a container are fewer than the host's."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def cpu_count() -> int:
    return max(1, int(min(cpu_quota(), len(os.sched_getaffinity(0)) if psutil.LINUX else psutil.cpu_count())))


def cpu_quota(cgroup: Path = CGROUP) -> float:
    """In CPUs; infinite if there is none."""
    words = _read(cgroup / "cpu.max") or _read(cgroup / "cpu/cpu.cfs_quota_us") + _read(
        cgroup / "cpu/cpu.cfs_period_us"
    )
    return int(words[0]) / int(words[1]) if words and words[0].isdigit() else math.inf


def free_memory(cgroup: Path = CGROUP) -> int:
    """In bytes. A container's file cache can be reclaimed, so only this process counts against its limit."""
    available: int = psutil.virtual_memory().available
    words = _read(cgroup / "memory.max") or _read(cgroup / "memory/memory.limit_in_bytes")
    if words and words[0].isdigit():
        return min(available, int(words[0]) - int(psutil.Process().memory_info().rss))
    return available


def _read(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
