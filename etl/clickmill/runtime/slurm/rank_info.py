"""Which rank this process is, and what Slurm granted it. A container may have no Slurm commands."""

import itertools
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from clickmill.errors import UsageError
from clickmill.runtime.allocation import granted_cores, granted_memory
from clickmill.runtime.executors.external import node_name

PLACE_VARIABLE = "CLICKMILL_SLURM_PLACE"
"""`LAUNCH RANK NODELIST`, from a batch script that starts each rank as a step of its own."""
MIB = 1 << 20
ASK_SECONDS = 10


@dataclass(frozen=True)
class Place:
    launch: str
    """The same for all ranks, and for no earlier start of this or another job."""
    rank: int
    size: int
    nodes: tuple[str, ...]
    """Of each rank, where each node has one. Otherwise empty."""
    node: str
    local_rank: int = 0
    neighbours: int = 1
    """The ranks on this node, this one included."""

    @classmethod
    def find(cls, variables: Mapping[str, str] = os.environ) -> "Place":
        node = node_name()
        try:
            if given := variables.get(PLACE_VARIABLE):
                launch, rank, listed = given.split()
                nodes = tuple(expand_hosts(listed))
                return cls(launch, int(rank), len(nodes), nodes, node)
            size, nodes = int(variables["SLURM_STEP_NUM_TASKS"]), ()
            if len(hosts := expand_hosts(variables["SLURM_STEP_NODELIST"])) == size:
                nodes = tuple(hosts)
            # Job ids come round again, and srun's port tells such launches apart.
            names = "JOB_ID", "RESTART_COUNT", "STEP_ID", "SRUN_COMM_PORT"
            launch = "-".join(variables.get(f"SLURM_{name}", "0") for name in names)
            tasks = _expand_counts(variables["SLURM_STEP_TASKS_PER_NODE"])
            rank, local_rank = variables["SLURM_PROCID"], int(variables["SLURM_LOCALID"])
            neighbours = tasks[int(variables["SLURM_NODEID"])]
            return cls(launch, int(rank), size, nodes, node, local_rank, neighbours)
        except (KeyError, ValueError, IndexError):
            raise UsageError(
                "--slurm takes a role in an srun step, and this process is not in one.\n"
                "Start it as `srun -N4 clickmill run --slurm`, or use `clickmill slurm submit`."
            ) from None

    def name_of(self, rank: int) -> str:
        return self.nodes[rank] if self.nodes else f"rank {rank}"

    def cores(self, variables: Mapping[str, str] = os.environ) -> int:
        """Not every site enforces a grant by affinity or cgroups, so Slurm's word counts too."""
        on_node = _number(variables, "SLURM_CPUS_ON_NODE") or granted_cores()
        return max(1, min(granted_cores(), on_node // self.neighbours))

    def memory(self, variables: Mapping[str, str] = os.environ) -> int:
        by_node, by_cpu = (_number(variables, f"SLURM_MEM_PER_{n}") for n in ("NODE", "CPU"))
        if not by_node and not by_cpu and "SLURM_JOB_ID" in variables:
            by_node, by_cpu = _memory_on_record(variables["SLURM_JOB_ID"])
        asked = MIB * (by_node or by_cpu * _number(variables, "SLURM_CPUS_ON_NODE"))
        return min(granted_memory(), asked or granted_memory()) // self.neighbours


@dataclass(frozen=True)
class Roles:
    """The scheduler is on rank 0."""

    client: int
    workers: tuple[int, ...]

    @classmethod
    def among(cls, size: int, *, dedicated_head: bool, dedicated_client: bool) -> "Roles":
        apart = [0] * dedicated_head + [1] * dedicated_client
        if size <= len(apart):
            flags = ["--dedicated-head"] * dedicated_head + [
                "--dedicated-client"
            ] * dedicated_client
            raise UsageError(
                f"With {' and '.join(flags)}, a job needs {len(apart) + 1} nodes, and it has "
                f"{size}.\nAsk for more nodes, or let the workers share them."
            )
        return cls(int(dedicated_client), tuple(r for r in range(size) if r not in apart))


def expand_hosts(listed: str) -> list[str]:
    """`a[01-02,7],b` is a01, a02, a7 and b."""
    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", listed):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbered(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        hosts += ["".join(each) for each in itertools.product(*choices)]
    return hosts


def _numbered(ranges: str) -> list[str]:
    ends = [each.split("-") for each in ranges.split(",")]
    return [f"{n:0{len(e[0])}}" for e in ends for n in range(int(e[0]), int(e[-1]) + 1)]


def _expand_counts(listed: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2 and 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    return [int(count) for count, times in groups for _ in range(int(times or 1))]


def _memory_on_record(job: str) -> tuple[int, int]:
    """MiB for each node and each core. An srun that makes its own allocation exports neither."""
    try:
        shown = subprocess.check_output(
            ["scontrol", "show", "job", job], stderr=subprocess.DEVNULL, timeout=ASK_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return 0, 0
    found = re.findall(rb"MinMemory(Node|CPU)=([0-9.]+)([MGT])", shown)
    sizes = {kind: int(float(size) * 1024 ** b"MGT".index(unit)) for kind, size, unit in found}
    return sizes.get(b"Node", 0), sizes.get(b"CPU", 0)


def _number(variables: Mapping[str, str], name: str) -> int:
    return int(text) if (text := variables.get(name, "")).isdigit() else 0
