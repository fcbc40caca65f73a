import math

import pytest

from gatedffn import machine


@pytest.fixture
def root(tmp_path):
    def root(membership, files):
        for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
            path = (tmp_path / "sys/fs/cgroup" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return root


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": "50000 100000"}, 0.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "300000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/7f", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/job", {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, math.inf),
        ("0::/", {}, math.inf),
    ],
)
def test_the_lowest_cpu_quota_above_the_process_holds_in_either_version_of_cgroups(root, membership, files, cpus):
    assert machine.cpu_quota(root(membership, files)) == cpus


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": 5000, "job/memory.stat": "anon 1000\nfile 3000", "job/step/memory.max": "max"},
        ),
        ("5:memory:/job", {"memory/job/memory.limit_in_bytes": 5000, "memory/job/memory.stat": "total_rss 1000"}),
    ],
)
def test_a_memory_limit_bounds_what_is_free_and_the_file_cache_does_not_count(root, membership, files):
    assert machine.free_memory(root(membership, files)) == 4000
