"""This executor uses the Dask cluster that the ranks of a Slurm job have formed.

Every rank of the job takes part in forming the cluster, and only one runs the job. So the cluster
is started earlier, by `runtime.slurm.roles`, which passes its client to the job.
"""

from typing import TYPE_CHECKING, Any

from clickmill.runtime.executors.external import ExternalExecutor

if TYPE_CHECKING:
    from distributed import Client

CLIENT_NAME = "clickmill-slurm"
"""The name of the job's client, by which both the runtime and the scheduler recognize it."""
CLIENT_ID_PREFIX = f"Client-{CLIENT_NAME}-"
SLOT_BYTES_RESOURCE = "clickmill-slot-bytes"
"""The Dask resource in which each worker advertises the memory for one task's data."""


class SlurmExecutor(ExternalExecutor):
    """An executor for workers that each rank has sized to its own Slurm allocation."""

    def _slot_bytes(self, workers: list[dict[str, Any]]) -> int:
        return int(min(worker["resources"][SLOT_BYTES_RESOURCE] for worker in workers))


def is_slurm_client(client: "Client") -> bool:
    """Returns whether the client is the one that a `--slurm` launch made for its job."""
    return bool(client.id.startswith(CLIENT_ID_PREFIX))
