"""The loader, as PyTorch takes it."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import IterableDataset, get_worker_info

from clickmill.models.shape import Inputs
from clickmill.training.loader import Rows, Share, batches


def own_share() -> Share:
    if distributed.is_available() and distributed.is_initialized():
        return Share(distributed.get_rank(), distributed.get_world_size())
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))  # torchrun's.
    return Share(int(rank), int(size)) if rank.isdigit() and size.isdigit() else Share()


class ClickDataset(IterableDataset[tuple[Tensor, Tensor, Tensor]]):
    """Batches of dense (float32), sparse (int32) and labels (float32). See `clickmill.dataset`."""

    def __init__(
        self, rows: Rows, inputs: Inputs, batch_size: int, seed: int | None, share: Share | None
    ) -> None:
        self._rows, self._inputs, self._batch_size = rows, inputs, batch_size
        self._seed, self._share = seed, share
        # Shared, so that a DataLoader's persistent workers hear of it.
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # type: ignore[no-untyped-call]
        self.dense_columns = tuple(column.name for column in inputs.dense)
        self.table_sizes = {column.name: column.ids for column in inputs.sparse}

    def set_epoch(self, epoch: int) -> None:
        """Each epoch has an order of its own. All ranks must set the same."""
        self._epoch.fill_(epoch)

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's spawned workers belong to no process group."""
        return vars(self) | {"_share": self._share or own_share()}

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        share = self._share or own_share()
        if worker := get_worker_info():
            share = Share(
                share.index * worker.num_workers + worker.id, share.count * worker.num_workers
            )
        seed = None if self._seed is None else (self._seed, int(self._epoch))
        with closing(batches(self._rows, self._inputs, self._batch_size, share, seed)) as stream:
            for dense, sparse, labels in stream:
                yield torch.from_numpy(dense), torch.from_numpy(sparse), torch.from_numpy(labels)
