"""One rank's part of a model: it learns from batches, scores them, and is saved and loaded."""

import math
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from clickmill.arrays import Array
from clickmill.models.networks import load_weights, network_for
from clickmill.models.shape import Shape
from clickmill.models.stored import EMBEDDINGS, MATRIX, NETWORK
from clickmill.storage import tensors
from clickmill.storage.files import FileFingerprint, joined, write_at
from clickmill.training.device_loader import TensorBatch
from clickmill.training.plan import OPTIMIZER, SQUARES
from clickmill.training.tables import LocalTables, Tables, initialize

COPY_ROWS = 1 << 16
_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


class Trainer:
    """With several ranks, all must make the same calls."""

    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        batch_rows: int,
        backend: str,
        *,
        is_capturable: bool = False,
    ) -> None:
        """The backend chooses the code, and the GPU's code also runs with a CPU as its device."""
        self._shape, self._device, self._batch_rows = shape, device, batch_rows
        settings = shape.settings
        self._is_shared = distributed.is_initialized()
        self._rank = distributed.get_rank() if self._is_shared else 0
        torch.manual_seed(settings.seed)
        self._network = network_for(shape).to(device)
        self._synced: nn.Module = self._network
        self._tables: Tables
        if self._is_shared:
            from clickmill.training.sharded_tables import ShardedTables

            self._tables = ShardedTables(shape, device)
            self._synced = nn.parallel.DistributedDataParallel(self._network)
        else:
            self._tables = LocalTables(shape, device, backend)
        options = (
            {"fused": True, "capturable": is_capturable} if settings.optimizer == "adam" else {}
        )
        parameters = [each for each in self._network.parameters() if each.numel()]
        self._optimizer = _OPTIMIZERS[settings.optimizer](
            parameters, settings.learning_rate, **options
        )
        self._loss = torch.zeros((), device=device)
        is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.is_mixed = settings.precision == "bfloat16" or (
            settings.precision == "auto" and is_fast
        )

    def start(self, click_rate: float) -> None:
        initialize(self._tables, self._shape)
        self._network.bias.data.fill_(math.log(click_rate / (1 - click_rate)))

    def learn(self, batch: TensorBatch, step: int) -> None:
        """Queues one step on the device, and does not wait for it."""
        # The seed goes by the step, so that a resumed run drops the same units. A CUDA graph reads
        # the generator's seed anew each time that it is replayed.
        seeds = np.random.SeedSequence([self._shape.settings.seed, step, self._rank])
        generator = torch.cuda if self._device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seeds.generate_state(1)[0]))
        self._step(batch)

    def take_loss(self) -> float:
        """Waits for all steps, and returns the sum of their rows' losses since the last call."""
        loss = self._loss.item()
        self._loss.zero_()
        return loss

    def score(self, batch: TensorBatch) -> Array:
        """In float32, as `predict` and the server compute."""
        self._network.eval()
        with torch.no_grad():
            return self._logits(self._network, batch).cpu().numpy()

    def total(self, values: Array) -> Array:
        """The sum over all ranks."""
        if not self._is_shared:
            return values
        summed = torch.tensor(values, device=self._device)
        distributed.all_reduce(summed)
        return summed.cpu().numpy()

    def save(self, folder: Path, *, with_optimizer: bool) -> dict[str, FileFingerprint]:
        """The stamps are complete on the first rank."""
        folder.mkdir(exist_ok=True)
        file_fingerprints = {
            EMBEDDINGS: self._save_tables(folder / EMBEDDINGS, self._tables.weights)
        }
        if with_optimizer and self._shape.settings.embedding_optimizer == "adagrad":
            file_fingerprints[SQUARES] = self._save_tables(folder / SQUARES, self._tables.squares)
        states = self._optimizer.state_dict()["state"].items()
        moments = {
            f"{index}.{name}": each for index, state in states for name, each in state.items()
        }
        files = {NETWORK: self._network.state_dict()} | (
            {OPTIMIZER: moments} if with_optimizer else {}
        )
        for name, values in files.items() if self._rank == 0 else ():
            arrays = {key: each.cpu().numpy() for key, each in values.items() if each is not None}
            file_fingerprints[name] = tensors.write_tensors(folder / name, arrays)
        return file_fingerprints

    def load(self, folder: Path, *, with_optimizer: bool) -> None:
        load_weights(self._network, tensors.map_tensors(folder / NETWORK))
        self._load_tables(folder / EMBEDDINGS, self._tables.weights)
        if with_optimizer:
            self._load_tables(folder / SQUARES, self._tables.squares)
            states: dict[int, dict[str, Tensor]] = {}
            for key, values in tensors.map_tensors(folder / OPTIMIZER).items():
                index, name = key.split(".")
                states.setdefault(int(index), {})[name] = torch.tensor(values)
            self._load_optimizer(states)

    def _load_optimizer(self, states: dict[int, dict[str, Tensor]]) -> None:
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})

    def _step(self, batch: TensorBatch) -> None:
        """A CUDA graph may capture this, so it must never read a value from the device."""
        self._network.train()
        # A graph must cast the weights anew in each step, so autocast may not cache them.
        with torch.autocast(
            self._device.type, torch.bfloat16, enabled=self.is_mixed, cache_enabled=False
        ):
            logits = self._logits(self._synced, batch)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        self._optimizer.zero_grad()
        (loss / self._batch_rows).backward()  # type: ignore[no-untyped-call]
        self._optimizer.step()
        self._tables.step()
        self._loss.add_(loss.detach())

    def _logits(self, network: nn.Module, batch: TensorBatch) -> Tensor:
        dense, sparse, rows = batch.dense, batch.sparse, len(batch.labels)
        if self._is_shared and rows < self._batch_rows:  # TorchRec needs equal batches.
            padding = 0, 0, 0, self._batch_rows - rows
            dense, sparse = nn.functional.pad(dense, padding), nn.functional.pad(sparse, padding)
        logits: Tensor = network(dense, self._tables.look_up(sparse))
        return logits[:rows]

    def _save_tables(self, path: Path, tables: dict[int, Tensor]) -> FileFingerprint:
        """Each rank writes its own tables to their places in the one file."""
        shape, head = self._shape, tensors.header({MATRIX: self._shape.matrix})
        path.touch()
        file_fingerprints = np.zeros((1 + len(shape.offsets), 2), np.int64)
        pieces = {0: (0, iter([head]))} if self._rank == 0 else {}
        for index, table in tables.items():
            offset = len(head) + shape.table(index).start * shape.width * tensors.CELL_BYTES
            pieces[1 + index] = offset, _buffers(table)
        for place, (offset, buffers) in pieces.items():
            file_fingerprint = write_at(
                path, offset, buffers, durable=place == next(reversed(pieces))
            )
            file_fingerprints[place] = file_fingerprint.size, file_fingerprint.checksum
        return reduce(
            joined, (FileFingerprint(*each) for each in self.total(file_fingerprints).tolist())
        )

    def _load_tables(self, path: Path, tables: dict[int, Tensor]) -> None:
        for index, table in tables.items():
            stored = tensors.map_tensors(path)[MATRIX][self._shape.table(index)]
            for first in range(0, len(table), COPY_ROWS):
                table[first : first + COPY_ROWS] = torch.tensor(stored[first : first + COPY_ROWS])


def _buffers(table: Tensor) -> Iterator[Any]:
    for some in torch.split(table, COPY_ROWS):
        yield some.cpu().contiguous().numpy().data.cast("B")
