"""This module finds the node that this process runs on, and the cores and memory that it may use.

Dask reads only the top of the cgroup tree, but Slurm and systemd set their limits further down.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def node_name() -> str:
    """Returns Slurm's name for this node, or the host name outside Slurm."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def allocated_cores(root: Path = ROOT) -> int:
    """Returns the number of cores that the CPU affinity and all cgroup quotas allow.

    `root` is the folder that holds proc/ and sys/.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else (os.cpu_count() or 1)
    for cgroup in _cgroups(root, "cpu"):
        limit = _read_limits(cgroup, "cpu.max")
        if not limit:  # Version 1 of cgroups keeps the same two numbers in two files.
            limit = _read_limits(cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if limit:
            quota, period = limit
            cores = min(cores, math.ceil(quota / period))
    return cores


def allocated_memory(root: Path = ROOT) -> int:
    """Returns the bytes of memory that the machine and all cgroup limits allow.

    `root` is the folder that holds proc/ and sys/.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for cgroup in _cgroups(root, "memory"):
        for file_name in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += _read_limits(cgroup, file_name)
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folder of this process's cgroup and of each one above it, in version 1 or 2."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            tree = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / controller
        else:
            continue
        own_cgroup = Path(name.lstrip("/"))
        for cgroup in own_cgroup, *own_cgroup.parents:
            yield tree / cgroup


def _read_limits(cgroup: Path, *file_names: str) -> list[int]:
    """Returns the numbers in these files, or none if there is no limit ("max", -1 or no file)."""
    try:
        values = [value for name in file_names for value in (cgroup / name).read_text().split()]
    except OSError:
        return []
    if not all(value.isdigit() for value in values):
        return []
    return [int(value) for value in values]
