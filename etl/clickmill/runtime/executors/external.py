"""A Dask cluster that someone else started."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime import sizing

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 20
SLOT_BYTES = "clickmill-slot-bytes"
"""Among the Dask resources of a worker that we started: the memory for each task's data."""
SIGHT_SECONDS = 10
"""For a network filesystem to show a new file."""


def connect(target: str) -> "Client":
    from distributed import Client

    is_file = os.path.isfile(target)
    if not is_file and ":" not in target:
        raise UsageError(
            f'--scheduler "{target}" is neither a scheduler file nor an address.\n'
            "Give the file that `dask scheduler --scheduler-file` wrote, or tcp://HOST:PORT."
        )
    where = {"scheduler_file" if is_file else "address": target}
    try:
        return Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ResourceError(
            f"No Dask scheduler answers at {target} ({error}).\n"
            "Check the address, or leave out --scheduler to run on this machine."
        ) from None


def workers_of(client: "Client") -> list[dict[str, Any]]:
    """`scheduler_info` answers from a copy, which a timer may just have left without workers."""
    scheduler: Any = client.scheduler
    return list(client.sync(scheduler.identity, n_workers=-1)["workers"].values())


def capacity_of(client: "Client", node_bytes: int, *, is_asked: bool) -> sizing.Capacity:
    """`node_bytes` counts where the user asked for it, or where Dask has no limits of its own."""
    if not (workers := workers_of(client)):
        raise ResourceError(
            "The Dask cluster has lost its workers.\nStart some, and run this again."
        )
    nodes: dict[str, int] = {}
    for worker in workers:
        nodes[worker["host"]] = nodes.get(worker["host"], 0) + worker["nthreads"]
    if told := [w["resources"][SLOT_BYTES] for w in workers if SLOT_BYTES in w["resources"]]:
        return sizing.Capacity(sum(nodes.values()), int(min(told)))
    # Dask spills or pauses a worker well before its own limit.
    limits = [w["memory_limit"] // 2 // w["nthreads"] for w in workers if w["memory_limit"]]
    if is_asked or not limits:
        limits.append(node_bytes // max(nodes.values()))
    return sizing.Capacity(sum(nodes.values()), max(0, min(limits) - sizing.WORKER_BYTES))


def first_unseen(paths: Sequence[Path]) -> tuple[str, Path | None]:
    """This worker's node, and the first of the paths that it does not find."""
    deadline = time.monotonic() + SIGHT_SECONDS
    for path in paths:
        while not path.exists():
            if time.monotonic() > deadline:
                return node_name(), path
            with suppress(OSError):  # Listing makes NFS forget that the name was missing.
                os.listdir(path.parent)
            time.sleep(0.1)
    return node_name(), None


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename
