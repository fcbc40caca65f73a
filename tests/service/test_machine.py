import math

import psutil
import pytest

from gatedffn import machine


@pytest.fixture
def cgroup(tmp_path):
    def cgroup(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return cgroup


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({}, math.inf),
    ],
)
def test_the_cpu_quota_is_read_from_either_version_of_cgroups(cgroup, files, cpus):
    assert machine.cpu_quota(cgroup(files)) == cpus


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_memory_limit_bounds_what_is_free(cgroup, name):
    limit = psutil.Process().memory_info().rss + 100_000_000
    assert machine.free_memory(cgroup({name: limit})) == pytest.approx(100_000_000, rel=0.1)
