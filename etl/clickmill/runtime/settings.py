"""Where and on what a job is asked to run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class RuntimeSettings:
    client: "Client | None" = None
    scheduler: str | None = None
    workers: int | None = None
    memory_limit: int | None = None
    backend: str | None = None
    """auto, cpu or gpu. None for work that only the CPU does, where there is nothing to say."""
    gpus: int | tuple[str, ...] | None = None
    """How many, or which."""
    device_memory_limit: int | None = None
    rmm_pool_size: int | None = None
    ucx: tuple[str, ...] = ()
    solver: str | None = None
    trusted_network: str | None = None
    """An interface, or "all". Libraries that cannot authenticate their peers may listen there."""

    @classmethod
    def of(cls, options: Mapping[str, Any], **others: Any) -> "RuntimeSettings":
        names = {field.name for field in fields(cls)} & options.keys()
        return cls(**{name: options[name] for name in names} | others)

    @property
    def is_local(self) -> bool:
        return self.client is None and self.scheduler is None

    @property
    def needs_cuda_cluster(self) -> bool:
        """Whether something was asked for that only Dask-CUDA's workers have."""
        return bool(self.rmm_pool_size or self.ucx) or self.solver == "cuml"
