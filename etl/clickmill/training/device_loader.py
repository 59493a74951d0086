"""This module is the GPU's loader: host threads decode Parquet, and the GPU shuffles and batches.

It yields exactly the batches that `loader.host_batches` does, so either backend resumes the other's
checkpoint at the right row. Only the calling thread uses CUDA, on its current stream.

A row is a sequence of 32-bit words, as in `loader`.
"""

import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, Self

import torch
from torch import Tensor

from clickmill.arrays import Array
from clickmill.models.shape import ModelInputs
from clickmill.sources.text.read_ahead import prefetch_one
from clickmill.training.loader import (
    MIXED_FILES,
    ArrayBatch,
    Epoch,
    EpochPartition,
    RowStream,
    window_divisor,
    words_per_row,
)
from clickmill.training.row_decoding import count_floats
from clickmill.training.row_selection import RowSelection

BUFFER_COUNT = 2
"""The number of host buffers. The host's threads fill one while the other is uploaded."""


class TensorBatch(NamedTuple):
    """A batch on a device: dense values (float32), sparse ids (int32) and labels (float32)."""

    dense: Tensor
    sparse: Tensor
    labels: Tensor
    weights: Tensor | None = None
    """Each row's weight in the loss, if the schema has weights."""

    @classmethod
    def from_numpy(cls, batch: ArrayBatch, device: torch.device) -> Self:
        """Returns a batch of NumPy arrays as tensors on `device`. On a CPU they share memory."""
        return cls(*(torch.from_numpy(array).to(device) for array in batch if array is not None))


def device_batches(
    device: torch.device,
    rows: RowSelection,
    inputs: ModelInputs,
    batch_rows: int,
    partition: EpochPartition,
    seed: Sequence[int] | None = None,
    first_step: int = 0,
) -> Generator[TensorBatch, None, None]:
    """Yields one epoch's batches of this rank's partition of `rows`, in the device's memory.

    Without a `seed`, the rows are not shuffled. The batches before `first_step` are skipped.
    """
    epoch = Epoch(rows, batch_rows, partition, seed, first_step, window_divisor(inputs))
    width = words_per_row(inputs)
    first_id_column = count_floats(inputs)
    pin_memory = device.type == "cuda"
    buffers = [
        torch.empty(width * epoch.max_window_rows, dtype=torch.int32, pin_memory=pin_memory)
        for _ in range(BUFFER_COUNT)
    ]
    buffer_arrays = [buffer.numpy() for buffer in buffers]
    with (
        closing(_decoded_windows(epoch, inputs, buffer_arrays)) as decoded,
        closing(prefetch_one(decoded)) as prefetched,
    ):
        windows = (
            _upload_and_shuffle(buffer[: width * row_count].view(width, row_count), order, device)
            for buffer, (row_count, order) in zip(itertools.cycle(buffers), prefetched)
        )
        shuffled_rows = RowStream(
            windows, torch.empty((0, width), dtype=torch.int32, device=device)
        )
        for batch_size in epoch.batch_sizes():
            chunks = list(shuffled_rows.take(batch_size))  # A batch may span several windows.
            words = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
            floats = words[:, :first_id_column].view(torch.float32)
            yield TensorBatch(
                dense=floats[:, 1 : 1 + len(inputs.dense)].contiguous(),
                sparse=words[:, first_id_column:].contiguous(),
                labels=floats[:, 0].contiguous(),
                weights=floats[:, -1].contiguous() if inputs.schema.weight else None,
            )


def _decoded_windows(
    epoch: Epoch, inputs: ModelInputs, buffers: Sequence[Array]
) -> Generator[tuple[int, Array], None, None]:
    """Decodes each shuffle window into the next of `buffers`, in column-major order.

    Yields the window's number of rows, and the indices of its rows in shuffled order.
    """
    width = words_per_row(inputs)
    # After an error, the threads must finish before the files that they read are closed.
    with (
        closing(epoch.windows(inputs, use_threads=True)) as windows,
        ThreadPoolExecutor(1 + MIXED_FILES, "decode") as threads,
    ):
        for buffer, window in zip(itertools.cycle(buffers), windows):
            order = threads.submit(window.order)
            columns = buffer[: width * len(window)].reshape(width, len(window))
            window.read_into(columns.T, threads.map)
            yield len(window), order.result()


def _upload_and_shuffle(columns: Tensor, order: Array, device: torch.device) -> Tensor:
    """Returns a column-major window as shuffled rows on the device.

    The upload blocks, so the host buffer can be refilled as soon as this returns.
    """
    words = columns.to(device).T.contiguous()
    return words[torch.from_numpy(order).to(device)]
