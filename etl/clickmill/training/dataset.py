"""This module offers the loader as a PyTorch `IterableDataset`, for a user's own training loop."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import IterableDataset, get_worker_info

from clickmill.models.shape import ModelInputs
from clickmill.training.loader import EpochPartition, host_batches
from clickmill.training.row_selection import RowSelection


class ClickDataset(IterableDataset[tuple[Tensor, ...]]):
    """An iterable dataset of prepared rows, which `clickmill.dataset` creates.

    Each item is a whole batch: the dense values (float32), the sparse ids (int32) and the labels
    (float32). Give a `DataLoader` `batch_size=None`. Each row comes once per epoch, across all
    ranks and `DataLoader` workers.

    If the schema has weights, they are a fourth tensor. A column of lists takes several columns of
    the ids, which hold each row's last items and then -1.

    Attributes:
        dense_columns: The names of the dense columns, in order.
        table_sizes: The number of ids of each sparse column, by name and in order.
        sparse_widths: The number of columns that each sparse column takes among the ids.
    """

    def __init__(
        self,
        rows: RowSelection,
        inputs: ModelInputs,
        batch_size: int,
        seed: int | None,
        share: EpochPartition | None,
    ) -> None:
        """Creates the dataset. Without a `seed`, the rows are not shuffled.

        `share` is this rank's partition of the rows. If it is None, the rank and the world size
        are looked up each time that iteration starts.
        """
        self._rows = rows
        self._inputs = inputs
        self._batch_size = batch_size
        self._seed = seed
        self._partition = share
        # This is in shared memory, so that `set_epoch` reaches a DataLoader's persistent workers.
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # type: ignore[no-untyped-call]
        self.dense_columns = tuple(column.name for column in inputs.dense)
        self.table_sizes = {column.name: column.ids for column in inputs.sparse}
        self.sparse_widths = dict(zip(self.table_sizes, inputs.slot_counts, strict=True))

    def set_epoch(self, epoch: int) -> None:
        """Selects the shuffle order of the next pass. All ranks must set the same epoch."""
        self._epoch.fill_(epoch)

    def __getstate__(self) -> dict[str, Any]:
        """Records the rank, since a DataLoader's spawned workers belong to no process group."""
        return vars(self) | {"_partition": self._partition or _partition_of_this_rank()}

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        """Yields one epoch's batches for this rank, or for this DataLoader worker of the rank."""
        partition = self._partition or _partition_of_this_rank()
        if worker := get_worker_info():
            partition = EpochPartition(
                partition.index * worker.num_workers + worker.id,
                partition.count * worker.num_workers,
            )
        seed = None if self._seed is None else (self._seed, int(self._epoch))
        arrays = host_batches(self._rows, self._inputs, self._batch_size, partition, seed)
        with closing(arrays):
            for batch in arrays:
                yield tuple(torch.from_numpy(array) for array in batch if array is not None)


def _partition_of_this_rank() -> EpochPartition:
    """Returns the rank and world size from torch.distributed, or else from torchrun's variables."""
    if distributed.is_available() and distributed.is_initialized():
        return EpochPartition(distributed.get_rank(), distributed.get_world_size())
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    if rank.isdigit() and world_size.isdigit():
        return EpochPartition(int(rank), int(world_size))
    return EpochPartition()
