"""This module holds the settings of a run with parameter servers, and the sizes that follow."""

from dataclasses import dataclass

from clickmill.storage.tensors import FLOAT32_BYTES
from clickmill.training.any_plan import AnyShape

PS = "ps"
HYBRID = "hybrid"
NO_CACHE = "none"
BOOKKEEPING_BYTES = 48
"""The memory for a cached row's number, clock, counters and Adagrad sum."""


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The way in which a run uses its parameter servers."""

    strategy: str
    """With `PS`, the dense layers are on a server too. With `HYBRID`, each trainer has a copy."""
    server_count: int
    """With 0, there is a single trainer, which holds all rows itself."""
    cache: str
    cache_bytes: int
    staleness: int
    bsp: bool
    trusted_network: str | None

    @classmethod
    def without_servers(cls) -> "ServerSettings":
        """Returns the settings of a run in which one process holds and trains the whole model."""
        return cls(
            strategy=HYBRID,
            server_count=0,
            cache=NO_CACHE,
            cache_bytes=0,
            staleness=0,
            bsp=False,
            trusted_network=None,
        )

    @property
    def is_lock_step(self) -> bool:
        """Whether all trainers take each step together, each with a share of the batch."""
        return self.bsp or self.strategy == HYBRID

    @property
    def has_cache(self) -> bool:
        """Whether rows are cached. With a staleness of 0, no copy could be used a second time."""
        return self.cache != NO_CACHE and self.staleness > 0

    def cache_rows(self, shape: AnyShape, batch_rows: int) -> int:
        """Returns the number of copies in a trainer's cache. Two batches always fit."""
        wanted = self.cache_bytes // bytes_per_cached_row(shape)
        return min(shape.matrix_shape[0], max(wanted, 2 * shape.max_distinct_rows(batch_rows)))


def bytes_per_cached_row(shape: AnyShape) -> int:
    """Returns the memory for one copy: the row, the sum of its gradients, and its bookkeeping."""
    return 2 * FLOAT32_BYTES * shape.width + BOOKKEEPING_BYTES
