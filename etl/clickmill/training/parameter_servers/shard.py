"""This module holds one server's embedding rows, with their optimizer state and their clocks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.models.stored import EMBEDDINGS_TENSOR
from clickmill.storage import tensors
from clickmill.storage.files import write_at
from clickmill.training.any_plan import AnySettings
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.messages import NOT_HELD, RowReply, RowRequest

_NOTHING = np.empty(0, np.uint8)


class RowShard:
    """The rows of one server. A row's clock starts at 1, and counts its updates."""

    def __init__(
        self, layout: RowLayout, index: int, width: int, settings: AnySettings, staleness: int
    ) -> None:
        self._layout = layout
        self._index = index
        self._staleness = staleness
        self._rates = settings.embedding_learning_rate or 0, settings.embedding_epsilon or 0
        """The learning rate, and Adagrad's epsilon."""
        self.weights = np.zeros((layout.shard_rows, width), np.float32)
        has_sums = settings.embedding_optimizer == "adagrad"
        self.adagrad_sums = np.zeros(self.weights.shape if has_sums else (0, 0), np.float32)
        self.clocks = np.ones(layout.shard_rows, np.uint32)

    def push(self, requests: Sequence[RowRequest]) -> None:
        """Applies the gradients. Those of single updates make one optimizer step together."""
        single_rows, single_gradients = [], []
        for request in requests:
            rows, gradients = self._layout.positions_of(request.pushed), request.gradients
            self.clocks[rows] += request.update_counts if len(request.update_counts) else 1
            is_sum = request.update_counts > 1
            if is_sum.any() and len(self.adagrad_sums):
                self._apply_sums(rows[is_sum], gradients[is_sum], request.squares[is_sum])
                rows, gradients = rows[~is_sum], gradients[~is_sum]
            single_rows.append(rows)
            single_gradients.append(gradients)
        if sum(map(len, single_rows)):
            rows, gradients = np.concatenate(single_rows), np.concatenate(single_gradients)
            host().update_rows(self.weights, self.adagrad_sums, rows, gradients, *self._rates)

    def step(self, positions: Array, gradients: Array) -> None:
        """Takes one optimizer step on the rows at these distinct positions of the shard."""
        host().update_distinct_rows(
            self.weights, self.adagrad_sums, positions, gradients, *self._rates
        )

    def _apply_sums(self, rows: Array, gradients: Array, squares: Array) -> None:
        """Takes an Adagrad step for several updates at once, given their squared gradients.

        The square of their sum would not do. It would limit the step to that of a single update.
        """
        matrices = self.weights, self.adagrad_sums
        host().apply_gradient_sums(rows, gradients, squares, *matrices, *self._rates)

    def pull(self, request: RowRequest) -> RowReply:
        """Returns the rows that the trainer lacks, or of which its copies are too far behind."""
        rows = self._layout.positions_of(request.pulled)
        if not len(request.clocks):
            return RowReply(self.weights.take(rows, axis=0), _NOTHING, _NOTHING, _NOTHING)
        clocks = self.clocks[rows]
        # The difference of unsigned clocks is right even after one has wrapped around.
        is_sent = (clocks - request.clocks > self._staleness) | (request.clocks == NOT_HELD)
        rows = rows[is_sent]
        squares = _NOTHING
        if len(self.adagrad_sums):
            squares = self.adagrad_sums.take(rows, axis=0).mean(axis=1)
        values = self.weights.take(rows, axis=0)
        return RowReply(values, np.packbits(is_sent), clocks[is_sent], squares)

    def fill(self, target: Array, start: int, values: Array) -> None:
        """Copies this server's share of some matrix rows, which begin at `start`, to `target`."""
        for rows, positions in self._layout.runs(self._index, start, start + len(values)):
            target[positions] = values[rows.start - start : rows.stop - start]

    def save(self, source: Array, path: Path) -> Array:
        """Writes the rows of `source` to their places in a file that all servers share.

        It returns the offset, the size and the checksum of each section that it has written.
        """
        shape = self._layout.row_count, source.shape[1]
        header = tensors.encode_header({EMBEDDINGS_TENSOR: shape})
        row_bytes = source.shape[1] * tensors.FLOAT32_BYTES
        sections: list[tuple[int, bytes | memoryview]] = [(0, header)] if self._index == 0 else []
        for rows, positions in self._layout.runs(self._index, 0, self._layout.row_count):
            sections.append(
                (len(header) + rows.start * row_bytes, source[positions].data.cast("B"))
            )
        path.touch()
        written = np.zeros((len(sections), 3), np.int64)
        for index, (offset, data) in enumerate(sections):
            fingerprint = write_at(path, offset, [data], durable=index == len(sections) - 1)
            written[index] = offset, fingerprint.size, fingerprint.checksum
        return written
