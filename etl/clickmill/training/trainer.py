"""This module holds one rank's model and optimizers, and trains, scores, saves and loads them."""

import math
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from clickmill.arrays import Array
from clickmill.models.networks import build_network, load_weights
from clickmill.models.shape import ModelShape
from clickmill.models.stored import EMBEDDINGS_FILE, EMBEDDINGS_TENSOR, NETWORK_FILE, Model
from clickmill.storage import tensors
from clickmill.storage.files import FileFingerprint, concat_fingerprints, write_at
from clickmill.training import dense_layers
from clickmill.training.dense_layers import OptimizerState
from clickmill.training.device_loader import TensorBatch
from clickmill.training.given_rows import given_rows
from clickmill.training.initial_rows import parent_rows
from clickmill.training.plan import ADAGRAD_SUMS_FILE
from clickmill.training.tables import EmbeddingTables, LocalTables, initialize_tables

COPY_ROWS = 1 << 16
"""Tables are saved and loaded this many rows at a time, so that none is ever copied whole."""


class Trainer:
    """One rank's dense network, embedding tables and optimizers.

    If torch.distributed is initialized, the network is wrapped in `DistributedDataParallel` and the
    tables are sharded. All ranks must then call the same methods in the same order.
    """

    def __init__(
        self,
        shape: ModelShape,
        device: torch.device,
        batch_rows: int,
        backend: str,
        *,
        negative_rate: float = 1,
        is_capturable: bool = False,
    ) -> None:
        """Builds the model. Call `initialize` or `load` next, to fill the embedding tables.

        `batch_rows` is the size of a full batch on this rank. `backend` chooses the code that
        updates the tables, and the GPU backend's code also runs on a CPU `device`. `is_capturable`
        makes the optimizer safe to capture in a CUDA graph. `negative_rate` is the share of the
        unclicked rows that the batches have.
        """
        settings = shape.settings
        self._shape = shape
        self._device = device
        self._batch_rows = batch_rows
        self._negative_rate = negative_rate
        self._is_distributed = distributed.is_initialized()
        self._rank = distributed.get_rank() if self._is_distributed else 0
        torch.manual_seed(settings.seed)
        self._network = build_network(shape).to(device)
        self._training_network: nn.Module = self._network
        self._tables: EmbeddingTables
        if self._is_distributed:
            from clickmill.training.sharded_tables import ShardedTables

            self._tables = ShardedTables(shape, device)
            self._training_network = nn.parallel.DistributedDataParallel(self._network)
        else:
            self._tables = LocalTables(shape, device, backend)
        self._optimizer = dense_layers.create_optimizer(
            self._network, settings, is_capturable=is_capturable
        )
        self._loss_sum = torch.zeros((), device=device)
        self.uses_bfloat16 = dense_layers.uses_bfloat16(settings, device)

    def initialize(self, click_rate: float) -> None:
        """Draws random embeddings, and sets the output bias to the logit of `click_rate`."""
        initialize_tables(self._tables, self._shape)
        self._network.bias.data.fill_(math.log(click_rate / (1 - click_rate)))

    def load_given_rows(self, run_folder: Path) -> None:
        """Replaces the random embeddings with any that `--init-embeddings` has given."""
        for index, table in self._tables.weights.items():
            for rows, vectors in given_rows(run_folder, index, 0, len(table)):
                indices, values = (
                    torch.tensor(each, device=table.device) for each in (rows, vectors)
                )
                table[indices, : values.shape[1]] = values

    def shift_bias(self, shift: float) -> None:
        """Adds a constant to all logits."""
        self._network.bias.data.add_(shift)

    def train_step(self, batch: TensorBatch, step: int) -> None:
        """Runs the forward pass, the backward pass and the optimizers. It does not wait for a GPU.

        `step` seeds dropout, so that a resumed run drops the same units.
        """
        dense_layers.seed_dropout(self._shape.settings, step, self._rank, self._device)
        self._step(batch)

    def pop_loss(self) -> float:
        """Waits for all steps, and returns the loss summed over their rows since the last call."""
        loss = self._loss_sum.item()
        self._loss_sum.zero_()
        return loss

    def predict_logits(self, batch: TensorBatch) -> Array:
        """Returns the logit of each row, computed in float32 as `predict` and the server do."""
        self._network.eval()
        with torch.no_grad():
            return self._forward(self._network, batch).cpu().numpy()

    def all_reduce(self, values: Array) -> Array:
        """Returns the element-wise sum of `values` over all ranks."""
        if not self._is_distributed:
            return values
        sums = torch.tensor(values, device=self._device)
        distributed.all_reduce(sums)
        return sums.cpu().numpy()

    def save(self, folder: Path, *, with_optimizer: bool) -> dict[str, FileFingerprint]:
        """Writes a checkpoint to `folder`, and returns the fingerprint of each file by its name.

        Only rank 0 writes the dense network and its optimizer, so only its result has every file.
        """
        folder.mkdir(exist_ok=True)
        fingerprints = {
            EMBEDDINGS_FILE: self._save_tables(folder / EMBEDDINGS_FILE, self._tables.weights)
        }
        if with_optimizer and self._shape.settings.embedding_optimizer == "adagrad":
            fingerprints[ADAGRAD_SUMS_FILE] = self._save_tables(
                folder / ADAGRAD_SUMS_FILE, self._tables.adagrad_sums
            )
        if self._rank == 0:
            optimizer = self._optimizer if with_optimizer else None
            fingerprints |= dense_layers.save(folder, self._network, optimizer)
        return fingerprints

    def load(self, folder: Path, *, with_optimizer: bool) -> None:
        """Loads a checkpoint."""
        load_weights(self._network, tensors.map_tensors(folder / NETWORK_FILE))
        self._load_tables(folder / EMBEDDINGS_FILE, self._tables.weights)
        if with_optimizer:
            self._load_tables(folder / ADAGRAD_SUMS_FILE, self._tables.adagrad_sums)
            self._load_optimizer_state(dense_layers.read_optimizer_state(folder))

    def load_parent(self, parent: Model) -> None:
        """Loads the weights of a published model, whose tables may have fewer rows than these."""
        load_weights(self._network, parent.weights)
        for index, table in self._tables.weights.items():
            for start, values in parent_rows(parent, self._shape, index):
                table[start : start + len(values)] = torch.tensor(values)

    def _load_optimizer_state(self, state: OptimizerState) -> None:
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _step(self, batch: TensorBatch) -> None:
        """Takes one step. A CUDA graph may capture it, so it must read no value from the device."""
        self._network.train()
        # A graph must cast the weights again in each step, so autocast must not cache them.
        with torch.autocast(
            self._device.type, torch.bfloat16, enabled=self.uses_bfloat16, cache_enabled=False
        ):
            logits = self._forward(self._training_network, batch)
        loss = dense_layers.summed_loss(logits, batch, self._negative_rate)
        self._optimizer.zero_grad()
        # Dividing by the full batch size gives the rows of a short batch the same weight as others.
        (loss / self._batch_rows).backward()  # type: ignore[no-untyped-call]
        self._optimizer.step()
        self._tables.step()
        self._loss_sum.add_(loss.detach())

    def _forward(self, network: nn.Module, batch: TensorBatch) -> Tensor:
        """Looks up a batch's embeddings, and returns the network's logits."""
        dense = batch.dense
        sparse = batch.sparse
        row_count = len(batch.labels)
        if self._is_distributed and row_count < self._batch_rows:
            # TorchRec needs the same batch size on every rank, so rows of zeros are appended.
            padding = (0, 0, 0, self._batch_rows - row_count)
            dense = nn.functional.pad(dense, padding)
            sparse = nn.functional.pad(sparse, padding)
        logits: Tensor = network(dense, self._tables.look_up(sparse))
        return logits[:row_count]

    def _save_tables(self, path: Path, tables: dict[int, Tensor]) -> FileFingerprint:
        """Writes this rank's tables into a file that all ranks share, and returns its fingerprint.

        The file consists of sections: the header, which rank 0 writes, and then the tables in
        column order. The ranks exchange the fingerprints of their sections, so none reads it back.
        """
        shape = self._shape
        header = tensors.encode_header({EMBEDDINGS_TENSOR: shape.matrix_shape})
        own_sections: list[tuple[int, int, Iterator[Any]]] = []
        if self._rank == 0:
            own_sections.append((0, 0, iter([header])))
        for index, table in tables.items():
            offset = (
                len(header) + shape.table_slice(index).start * shape.width * tensors.FLOAT32_BYTES
            )
            own_sections.append((1 + index, offset, _byte_chunks(table)))

        path.touch()
        # Each row is a size and a checksum. Other ranks' rows stay 0 until the all-reduce.
        fingerprints = np.zeros((1 + len(shape.offsets), 2), np.int64)
        for position, (section, offset, chunks) in enumerate(own_sections):
            is_last = position == len(own_sections) - 1
            fingerprint = write_at(path, offset, chunks, durable=is_last)
            fingerprints[section] = fingerprint.size, fingerprint.checksum
        all_sections = self.all_reduce(fingerprints).tolist()
        return reduce(
            concat_fingerprints,
            (FileFingerprint(size, checksum) for size, checksum in all_sections),
        )

    def _load_tables(self, path: Path, tables: dict[int, Tensor]) -> None:
        """Copies this rank's tables from the file that holds the tables of all ranks."""
        for index, table in tables.items():
            matrix = tensors.map_tensors(path)[EMBEDDINGS_TENSOR]
            _copy_rows(matrix[self._shape.table_slice(index)], table)


def _copy_rows(stored: Array, table: Tensor) -> None:
    for start in range(0, len(table), COPY_ROWS):
        rows = slice(start, start + COPY_ROWS)
        table[rows] = torch.tensor(stored[rows])


def _byte_chunks(table: Tensor) -> Iterator[Any]:
    """Yields a table's bytes in host memory, `COPY_ROWS` rows at a time."""
    for chunk in torch.split(table, COPY_ROWS):
        yield chunk.cpu().contiguous().numpy().data.cast("B")
