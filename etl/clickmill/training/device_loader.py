"""The GPU's loader: host threads decode Parquet, and the device shuffles and cuts the rows.

It gives exactly the batches that `loading.batches` does, so either backend resumes the other's
checkpoint at the right row. Only the calling thread uses CUDA, on its current stream.
"""

import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, Self

import torch
from torch import Tensor

from clickmill.arrays import Array
from clickmill.models.shape import Inputs
from clickmill.sources.text.read_ahead import one_ahead
from clickmill.training.loader import MIXED_FILES, Batch, Cutter, Epoch, Rows, Share, words_per_row

BUFFERS = 2
"""The host's threads fill one buffer while the other is uploaded."""


class TensorBatch(NamedTuple):
    dense: Tensor
    sparse: Tensor
    labels: Tensor

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> Self:
        return cls(*(torch.from_numpy(each).to(device) for each in batch))


def device_batches(
    device: torch.device,
    rows: Rows,
    inputs: Inputs,
    batch_rows: int,
    share: Share,
    seed: Sequence[int] | None = None,
    first_step: int = 0,
) -> Generator[TensorBatch, None, None]:
    """Yields the batches of an `Epoch` in the device's memory."""
    epoch, width = Epoch(rows, batch_rows, share, seed, first_step), words_per_row(inputs)
    is_pinned, first_id = device.type == "cuda", 1 + len(inputs.dense)
    buffers = [
        torch.empty(width * epoch.max_window_rows, dtype=torch.int32, pin_memory=is_pinned)
        for _ in range(BUFFERS)
    ]
    with (
        closing(_decoded_windows(epoch, inputs, [each.numpy() for each in buffers])) as decoded,
        closing(one_ahead(decoded)) as ready,
    ):
        windows = (
            _shuffled(buffer[: width * count].view(width, count), order, device)
            for buffer, (count, order) in zip(itertools.cycle(buffers), ready)
        )
        cutter = Cutter(windows, torch.empty((0, width), dtype=torch.int32, device=device))
        for size in epoch.batch_sizes():
            pieces = list(cutter.take(size))
            words = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            floats = words[:, :first_id].view(torch.float32)
            columns = floats[:, 1:], words[:, first_id:], floats[:, 0]
            yield TensorBatch(*(each.contiguous() for each in columns))


def _decoded_windows(
    epoch: Epoch, inputs: Inputs, buffers: Sequence[Array]
) -> Generator[tuple[int, Array], None, None]:
    """Fills the buffers in turn, column by column. Yields each window's length and its order."""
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


def _shuffled(columns: Tensor, order: Array, device: torch.device) -> Tensor:
    """Returns a window's rows on the device. The upload blocks, so its buffer is then free."""
    words = columns.to(device).T.contiguous()
    return words[torch.from_numpy(order).to(device)]
