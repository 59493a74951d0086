"""The seam between jobs and kernels: everything that touches each row goes through `Backend`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from clickmill.schema import (
    Array,
    Assignment,
    Block,
    CodedColumn,
    Codes,
    ColumnChunk,
    Counts,
    LineRules,
    Tiles,
)

TEXT_PADDING = 64
"""Spare bytes that `parse_lines` needs after the text."""


class UnusualChunkError(Exception):
    """A Parquet column chunk that is left to pyarrow."""


class Backend(Protocol):
    def scratch_block(self, rows: int, *, labelled: bool) -> Block:
        """An unfilled block, valid until this thread asks for another."""

    def release_scratch(self) -> None:
        """Give back this thread's working memory."""

    def parse_lines(
        self, text: Array, start: int, stop: int, rules: LineRules, block: Block, row: int
    ) -> tuple[int, int, int, int]:
        """Fill `block` from `row` with the whole lines in `text[start:stop]`.

        Returns the next byte, the next row, the lines passed and the rows padded. It stops early
        at a full block, or at a line that is neither a row nor blank.
        """

    def parse_hashes(
        self, offsets: Array, text: Array, keys: Array, missing: Array, *, short_hashes: bool
    ) -> Array:
        """Convert Arrow strings. Returns which of them are bad, valid until the next call."""

    def decode_chunk(self, chunk: ColumnChunk) -> Iterator[tuple[Array, Array]]:
        """The keys of each page, and which are missing. It may raise an UnusualChunkError."""

    def format_lines(self, block: Block) -> Array:
        """Labelled rows as tab-separated text."""

    def format_hashes(self, keys: Array) -> Array:
        """Eight lower-case hex digits for each key."""

    def code_column(self, keys: Array, missing: Array, labels: Array) -> CodedColumn: ...

    def merge_counts(self, runs: Sequence[Counts]) -> Counts: ...

    def look_up(
        self, keys: Array, known: Array, ids: Array, directory: Array, default: int
    ) -> Array:
        """The id of each key. `directory` tells where each key prefix starts in sorted `known`."""

    def encode_parquet(
        self, columns: Mapping[str, tuple[Array, Codes]], metadata: Mapping[str, str]
    ) -> Iterator[Any]:
        """The buffers of a Parquet file in which each column is `values[codes]`."""

    def tile(self, columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
        """Without `keep`, the tiles are valid only until this thread asks for more."""

    def profile(self, tiles: Tiles) -> Array:
        """Each column's minimum, maximum, mean and sum of squared deviations."""

    def assign(self, tiles: Tiles, centres: Array, labels: Array, sums: Array, grid: Array) -> None:
        """Give each row its nearest centre, and move the rows that changed within `sums`.

        `labels` has a place for every row of every tile, and -1 for a row in no cluster yet. A row
        counts in `sums` as the integers `rint((row - grid[0]) * grid[1])`, which must stay below
        2^51, followed by a 1.
        """

    def reassign(
        self, table: Array, extent: Array, centres: Array, state: Assignment, grid: Array
    ) -> None:
        """`assign`, for rows that are not tiled. `extent` is each column's minimum and maximum."""

    def nearest(self, tiles: Tiles, centres: Array) -> tuple[Array, Array]:
        """Each row's nearest centre, and its squared distance from plain differences."""


def backend() -> Backend:
    """Loads the kernels on first use, so that a process that only schedules never pays for them."""
    from clickmill.backends import cpu

    return cpu
