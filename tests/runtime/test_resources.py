"""Resource limits are detected, and workers and parts are sized to fit them."""

import os

import pytest

from clickmill import ResourceError
from clickmill.runtime import sizing
from clickmill.runtime.allocation import allocated_cores, allocated_memory
from clickmill.units import format_bytes, parse_bytes
from tests.support.rows import write

VERSION_1 = {
    "proc/self/cgroup": "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job\n0::/",
    "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": "700000000",
    "sys/fs/cgroup/memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712",
    "sys/fs/cgroup/cpu/slurm/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu/slurm/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu/slurm/job/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu/slurm/job/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/memory.max": "700000000",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/cpu.max": "300000 100000",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_limits_anywhere_above_the_process_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        write(tmp_path / name, f"{text}\n".encode())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (allocated_cores(tmp_path), allocated_memory(tmp_path)) == (3, 700_000_000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 6})
    assert allocated_cores(tmp_path) == 2


@pytest.mark.parametrize("limit", [500_000_000, 2 * 10**9, 32 * 10**9])
@pytest.mark.parametrize("cores", [1, 2, 128])
def test_workers_and_parts_are_sized_to_the_limit(limit, cores):
    capacity = sizing.local_capacity(limit, cores, None, None)
    assert 1 <= capacity.slots <= cores
    assert sizing.CLIENT_BYTES + sizing.workers_bytes(capacity.slots, capacity.part_rows) <= limit


def test_too_many_workers_for_the_memory_are_refused_with_numbers():
    with pytest.raises(ResourceError, match=r"64 workers would need \d\.\d GB .* limit is 1\.0 GB"):
        sizing.local_capacity(10**9, 2, 64, None)


def test_sizes_are_decimal_or_binary():
    sizes = ["2GB", "1.5 GiB", "512mb", "100", "2 parsecs", "-1GB"]
    assert list(map(parse_bytes, sizes)) == [2 * 10**9, 3 * 2**29, 512 * 10**6, 100, None, None]
    assert list(map(format_bytes, [0, 999, 1500, 367e9])) == ["0 B", "999 B", "1.5 KB", "367 GB"]
