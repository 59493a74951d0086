"""This module holds the settings that say where a job runs and which resources it may use."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

JOIN_SECONDS = 300
"""How long the ranks of a Slurm step have to join by default."""
UCX_TRANSPORTS = "auto", "nvlink", "infiniband"
"""The values that `RuntimeSettings.ucx` may hold. With "auto", UCX chooses the transport."""


@dataclass(frozen=True)
class RuntimeSettings:
    """The cluster, backend and resource limits that were requested for a job."""

    client: "Client | None" = None
    """A client of a running Dask cluster. The caller stays responsible for closing it."""
    scheduler: str | None = None
    """The address or the scheduler file of a running Dask cluster."""
    workers: int | None = None
    """The number of workers to start, or to wait for on an external cluster."""
    memory_limit: int | None = None
    """The host memory that the job may use on each node, in bytes."""
    backend: str | None = None
    """This is "auto", "cpu" or "gpu", or None for CPU-only work, which announces no backend."""
    gpus: int | tuple[str, ...] | None = None
    """The number of GPUs to use, or their ids."""
    device_memory_limit: int | None = None
    """The memory that the job may use on each GPU, in bytes."""
    rmm_pool_size: int | None = None
    """The initial size of each worker's RMM memory pool, in bytes."""
    ucx: tuple[str, ...] = ()
    """The UCX transports to enable. If this is empty, Dask communicates over TLS."""
    solver: str | None = None
    """The clustering solver. It matters here because cuML needs a Dask-CUDA cluster."""
    trusted_network: str | None = None
    """An interface, or "all". Libraries that cannot authenticate their peers may listen there."""
    preload: tuple[str, ...] = ()
    """The modules to import once before workers are forked, so that the workers share them."""
    needs_processes: bool = False
    """Whether tasks on the CPU need processes of their own, even without --workers."""

    @property
    def is_local(self) -> bool:
        """Returns whether the job runs on this machine rather than on an existing cluster."""
        return self.client is None and self.scheduler is None

    @property
    def needs_cuda_cluster(self) -> bool:
        """Returns whether the settings request a feature that only Dask-CUDA's workers have."""
        return bool(self.rmm_pool_size or self.ucx) or self.solver == "cuml"
