"""This module says which server holds each row of the embedding matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array

MAX_BLOCK_ROWS = 4096
MIN_BLOCKS_PER_SERVER = 64


@dataclass(frozen=True)
class RowLayout:
    """A layout that deals blocks of consecutive rows to the servers in turn.

    So every large table is spread over all servers, and each can still write its rows to the
    model's file in long runs.
    """

    row_count: int
    server_count: int

    @property
    def block_rows(self) -> int:
        """Returns the number of rows in each block but the last."""
        rows = self.row_count // (self.server_count * MIN_BLOCKS_PER_SERVER)
        return min(max(1, rows), MAX_BLOCK_ROWS)

    @property
    def shard_rows(self) -> int:
        """Returns the number of rows for which each server needs room."""
        round_rows = self.block_rows * self.server_count
        return (self.row_count + round_rows - 1) // round_rows * self.block_rows

    def servers_of(self, rows: Array) -> Array:
        """Returns the server that holds each row."""
        return np.asarray(rows // self.block_rows % self.server_count)

    def positions_of(self, rows: Array) -> Array:
        """Returns each row's index in its server's shard."""
        blocks, offsets = np.divmod(rows.astype(np.int64), self.block_rows)
        return np.asarray(blocks // self.server_count * self.block_rows + offsets)

    def runs(self, server: int, start: int, stop: int) -> Iterator[tuple[slice, slice]]:
        """Yields a server's runs of rows from `start` to `stop`, in the matrix and in its shard."""
        size = self.block_rows
        first_block = start // size + (server - start // size) % self.server_count
        for block in range(first_block, (stop + size - 1) // size, self.server_count):
            first, end = max(start, block * size), min(stop, (block + 1) * size)
            position = block // self.server_count * size + first - block * size
            yield slice(first, end), slice(position, position + end - first)
