"""This module finds which rank this process is, and what Slurm allocated to it.

It relies on environment variables, because a container may not have Slurm's commands.
"""

import itertools
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from clickmill.errors import UsageError
from clickmill.runtime.allocation import allocated_cores, allocated_memory, node_name

RANK_VARIABLE = "CLICKMILL_SLURM_PLACE"
"""Our batch script starts each rank as its own step, and sets this to `LAUNCH RANK NODELIST`."""
MIB = 1 << 20
MIB_PER_UNIT = {b"M": 1, b"G": 1024, b"T": 1024**2}
SCONTROL_SECONDS = 10


@dataclass(frozen=True)
class RankInfo:
    """The position of this process among the ranks of a Slurm job."""

    launch_id: str
    """An id that all ranks share, and that no earlier start of this or another job had."""
    rank: int
    size: int
    """The number of ranks."""
    nodes: tuple[str, ...]
    """The node of each rank, if every node has exactly one rank. Otherwise it is empty."""
    node: str
    """The name of this node."""
    local_rank: int = 0
    """This rank's index among the ranks on its node."""
    ranks_on_node: int = 1
    """The number of ranks on this node, including this one."""

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> "RankInfo":
        """Reads the rank from the environment. Raises UsageError outside an srun step."""
        try:
            if variables.get(RANK_VARIABLE):
                return cls._from_batch_script(variables[RANK_VARIABLE])
            return cls._from_step(variables)
        except (KeyError, ValueError, IndexError):
            raise UsageError(
                "--slurm must run inside an srun step, and this process is not in one.\n"
                "Start it as `srun -N4 clickmill COMMAND --slurm`, or use `clickmill slurm submit`."
            ) from None

    @classmethod
    def _from_batch_script(cls, value: str) -> "RankInfo":
        launch, rank, node_list = value.split()
        nodes = tuple(expand_hosts(node_list))
        return cls(launch, int(rank), len(nodes), nodes, node_name())

    @classmethod
    def _from_step(cls, variables: Mapping[str, str]) -> "RankInfo":
        size = int(variables["SLURM_STEP_NUM_TASKS"])
        hosts = expand_hosts(variables["SLURM_STEP_NODELIST"])
        tasks_per_node = _expand_counts(variables["SLURM_STEP_TASKS_PER_NODE"])
        # Slurm reuses job ids in the end, and srun's port tells such launches apart.
        id_parts = "JOB_ID", "RESTART_COUNT", "STEP_ID", "SRUN_COMM_PORT"
        return cls(
            launch_id="-".join(variables.get(f"SLURM_{name}", "0") for name in id_parts),
            rank=int(variables["SLURM_PROCID"]),
            size=size,
            nodes=tuple(hosts) if len(hosts) == size else (),
            node=node_name(),
            local_rank=int(variables["SLURM_LOCALID"]),
            ranks_on_node=tasks_per_node[int(variables["SLURM_NODEID"])],
        )

    def name_of(self, rank: int) -> str:
        """Returns how messages refer to a rank: by its node if that is known, or by its number."""
        return self.nodes[rank] if self.nodes else f"rank {rank}"

    def cores(self, variables: Mapping[str, str] = os.environ) -> int:
        """Returns this rank's equal part of the node's allocated cores.

        Not every site enforces allocations by affinity or cgroups, so Slurm's variables count too.
        """
        node_cores = _int_or_zero(variables, "SLURM_CPUS_ON_NODE") or allocated_cores()
        return max(1, min(allocated_cores(), node_cores // self.ranks_on_node))

    def memory(self, variables: Mapping[str, str] = os.environ) -> int:
        """Returns this rank's equal part of the node's allocated memory, in bytes."""
        mib_per_node = _int_or_zero(variables, "SLURM_MEM_PER_NODE")
        mib_per_cpu = _int_or_zero(variables, "SLURM_MEM_PER_CPU")
        if not mib_per_node and not mib_per_cpu and "SLURM_JOB_ID" in variables:
            # An srun that makes its own allocation exports neither variable.
            mib_per_node, mib_per_cpu = _memory_from_scontrol(variables["SLURM_JOB_ID"])
        if not mib_per_node:
            mib_per_node = mib_per_cpu * _int_or_zero(variables, "SLURM_CPUS_ON_NODE")
        node_bytes = allocated_memory()
        if mib_per_node:
            node_bytes = min(node_bytes, mib_per_node * MIB)
        return node_bytes // self.ranks_on_node


@dataclass(frozen=True)
class Roles:
    """The ranks that run the Dask client and the workers. The scheduler is always on rank 0."""

    client: int
    workers: tuple[int, ...]

    @classmethod
    def assign(cls, size: int, *, dedicated_head: bool, dedicated_client: bool) -> "Roles":
        """Assigns the roles to `size` ranks. Raises UsageError if no rank is left for workers."""
        client = 1 if dedicated_client else 0
        flag_by_reserved_rank = {}
        if dedicated_head:
            flag_by_reserved_rank[0] = "--dedicated-head"
        if dedicated_client:
            flag_by_reserved_rank[client] = "--dedicated-client"
        min_size = len(flag_by_reserved_rank) + 1
        if size < min_size:
            flags = " and ".join(flag_by_reserved_rank.values())
            raise UsageError(
                f"With {flags}, a job needs {min_size} nodes, and it has {size}.\n"
                "Ask for more nodes, or let the workers share them."
            )
        return cls(client, tuple(rank for rank in range(size) if rank not in flag_by_reserved_rank))


def expand_hosts(node_list: str) -> list[str]:
    """Returns the names in a Slurm node list. `a[01-02,7],b` gives a01, a02, a7 and b."""
    hosts = []
    # This splits at the commas outside brackets.
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        # Literal text gets the even positions, and the content of brackets the odd ones.
        segments = re.split(r"\[([^\]]*)\]", pattern)
        alternatives = [
            _expand_ranges(segment) if position % 2 else [segment]
            for position, segment in enumerate(segments)
        ]
        hosts += ["".join(combination) for combination in itertools.product(*alternatives)]
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    """Returns the numbers in a list of ranges, padded alike. `08-10,7` gives 08, 09, 10 and 7."""
    numbers = []
    for text in ranges.split(","):
        first, _, last = text.partition("-")
        for number in range(int(first), int(last or first) + 1):
            numbers.append(str(number).zfill(len(first)))
    return numbers


def _expand_counts(counts: str) -> list[int]:
    """Returns the numbers in Slurm's list of tasks per node. `2(x3),1` gives 2, 2, 2 and 1."""
    expanded = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        expanded += [int(count)] * int(repeats or 1)
    return expanded


def _memory_from_scontrol(job_id: str) -> tuple[int, int]:
    """Returns the job's MiB per node and per core, with 0 for what Slurm does not report."""
    try:
        output = subprocess.check_output(
            ["scontrol", "show", "job", job_id], stderr=subprocess.DEVNULL, timeout=SCONTROL_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return 0, 0
    matches = re.findall(rb"MinMemory(Node|CPU)=([0-9.]+)([MGT])", output)
    mib_per = {scope: int(float(size) * MIB_PER_UNIT[unit]) for scope, size, unit in matches}
    return mib_per.get(b"Node", 0), mib_per.get(b"CPU", 0)


def _int_or_zero(variables: Mapping[str, str], name: str) -> int:
    text = variables.get(name, "")
    return int(text) if text.isdigit() else 0
