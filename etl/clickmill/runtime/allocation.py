"""The cores and memory that this process may really use.

Dask reads only the top of the cgroup tree, but Slurm and systemd set their limits further down.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def granted_cores(root: Path = ROOT) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if quota:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def granted_memory(root: Path = ROOT) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += _numbers(group, name)
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and each one above it, in version 1 or 2."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for each in group, *group.parents:
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / each


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files, or none where there is no limit ("max", -1, no file)."""
    try:
        words = [word for name in names for word in (group / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
