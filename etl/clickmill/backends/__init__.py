"""The seam between jobs and kernels: everything that touches each row goes through `Backend`.

Blocks and held tiles live in the backend's own memory, and are handed back to it as they are. All
other arrays that cross the seam are NumPy's.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

from clickmill.schema import (
    Array,
    Assignment,
    Block,
    ChunkFacts,
    CodedColumn,
    Codes,
    Column,
    ColumnChunk,
    Counts,
    LineRules,
    Tiles,
    Tree,
)

CPU, GPU = "cpu", "gpu"

TEXT_PADDING = 64
"""Spare bytes that `parse_lines` needs after the text."""
CHUNK_BYTES = 1 << 19
"""Text is read in multiples of this. One is small enough to be in the cache when it is parsed."""

_thread = threading.local()


class UnusualChunkError(Exception):
    """A Parquet column chunk that is left to pyarrow."""


class Backend(Protocol):
    def working(self) -> AbstractContextManager[object]:
        """Surrounds each task."""

    def scratch_block(self, rows: int, *, labelled: bool) -> Block:
        """An unfilled block, valid until this thread asks for another."""

    def release_scratch(self) -> None:
        """Give back this thread's working memory."""

    def text_buffers(self) -> Sequence[Array]:
        """Where text is read to. With two, one is filled while the other is parsed."""

    def load_text(self, buffer: Array, start: int, stop: int) -> Any:
        """The whole lines in `buffer[start:stop]`, for `parse_lines`."""

    def parse_lines(
        self, text: Any, start: int, stop: int, rules: LineRules, block: Block, row: int
    ) -> tuple[int, int, int, int]:
        """Fill `block` from `row` with the lines of `text` between these bytes of its buffer.

        Returns the next byte, the next row, the lines passed and the rows padded. It stops early
        at a full block, or at a line that is neither a row nor blank.
        """

    def read_groups(self, path: Path, groups: range, names: Mapping[int, str]) -> Block | None:
        """Parquet row groups of hex strings and 32-bit integers. `names` has each role's column.

        None where the host decodes them. It may raise an UnusualChunkError.
        """

    def code_columns(self, keys: Array, missing: Array, labels: Array) -> Iterator[CodedColumn]:
        """Count some columns of a block, which may also be one of the host's."""

    def pair_sums(self, block: Block) -> tuple[Array, Array]:
        """The sum of the products of each two dense logarithms, and the rows that miss each two.

        The products are Python's integers, of `rint(ln(1 + x) * 2^LOG_STEP_BITS)` and a last column
        of ones. Missing and negative values count as 0.
        """

    def merge_counts(self, runs: Sequence[Counts]) -> Counts: ...

    def load_look_up(self, known: Array, ids: Array, directory: Array) -> Any:
        """For `look_up`. `directory` tells where each key prefix starts in sorted `known`."""

    def look_up(self, keys: Array, table: Any, default: int) -> Array:
        """The id of each key."""

    def encode_parquet(
        self, columns: Mapping[str, tuple[Array, Codes]], metadata: Mapping[str, str]
    ) -> Iterator[Any]:
        """The buffers of a Parquet file in which each column is `values[codes]`."""

    def hold(self, tiles: Tiles) -> Tiles:
        """A copy that spares later passes a transfer, or else the tiles themselves."""

    def assign(self, tiles: Tiles, centres: Array, state: Assignment, grid: Array) -> None:
        """Give each row its nearest centre, and bring `state.sums` up to date.

        `state.labels` is for the backend's own use, and has a place for every row of every tile.
        A row counts in the sums as the integers `rint((row - grid[0]) * grid[1])`, which must stay
        below 2^51, followed by a 1.
        """

    def nearest(self, tiles: Tiles, centres: Array) -> tuple[Array, Array]:
        """Each row's nearest centre, and its squared distance from plain differences."""


class Host(Backend, Protocol):
    """The CPU backend. It also does what is too little work to send to a device."""

    def parse_hashes(
        self, offsets: Array, text: Array, keys: Array, missing: Array, *, short_hashes: bool
    ) -> Array:
        """Convert Arrow strings. Returns which of them are bad, valid until the next call."""

    def block_look_up(
        self,
        near: Array,
        least_key: int,
        tables: Sequence[tuple[Array, Array, Array, int]],
        fillings: Array,
    ) -> Callable[[Block], tuple[Array, int]]:
        """A function that gives a block's 32-bit outputs, column by column.

        `near` has each dense column's outputs for the keys from `least_key` on. The function also
        gives a bit for each column with a key beyond those, whose output is then left to do.
        `tables` has each other column's keys, ids, directory and default id.
        """

    def join_lines(self, framed: Array, text: Array, ends: Array) -> bool:
        """Copy strings that each follow their 32-bit length, so that each ends in one newline.

        False unless there are just as many as `ends` has room for.
        """

    def decode_chunk(self, chunk: ColumnChunk) -> Iterator[tuple[Array, Array]]:
        """The keys of each page, and which are missing. It may raise an UnusualChunkError."""

    def encode_parquet(
        self,
        columns: Mapping[str, tuple[Array, Codes]],
        metadata: Mapping[str, str],
        optional: Collection[str] = (),
    ) -> Iterator[Any]:
        """In the `optional` columns, a code past the values is a null."""

    def encode_column(
        self, values: Array, present: Array | None, dtype: str
    ) -> tuple[list[Any], ChunkFacts]:
        """The buffers of a Parquet column chunk that stores 32-bit values as `dtype`."""

    def parquet_footer(
        self,
        columns: Sequence[Column],
        groups: Iterable[Sequence[ChunkFacts]],
        metadata: Mapping[str, str],
    ) -> bytes:
        """For a file in which these chunks follow the magic bytes, and each other."""

    def first_rows(self, codes: Codes, size: int) -> Array:
        """Where each code below `size` first stands, or the number of rows if it never does."""

    def unpack_codes(self, codes: Codes) -> Array:
        """As integers, valid until this thread next counts or unpacks."""

    def format_lines(self, block: Block) -> Array:
        """Labelled rows as tab-separated text."""

    def format_hashes(self, keys: Array) -> Array:
        """Eight lower-case hex digits for each key."""

    def tile(self, columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
        """Without `keep`, the tiles are valid only until this thread asks for more."""

    def profile(self, tiles: Tiles) -> Array:
        """Each column's minimum, maximum, mean and sum of squared deviations."""

    def reassign(
        self, table: Array, extent: Array, centres: Array, state: Assignment, grid: Array
    ) -> None:
        """`assign`, for rows that are not tiled. `extent` is each column's minimum and maximum."""

    def take_rows(self, matrix: Array, rows: Array) -> Array:
        """`matrix[rows]`, of float32, with the reads started ahead."""

    def update_rows(
        self,
        weights: Array,
        squares: Array,
        rows: Array,
        gradients: Array,
        rate: float,
        epsilon: float,
    ) -> None:
        """A step of Adagrad, or with no `squares` of SGD. Gradients of one row add up first."""

    def are_crowded(self, tree: Tree, weights: Array, eps: float, least: int) -> Array:
        """Whether the weights within eps of each of the tree's rows, its own too, reach `least`."""

    def connect(self, tree: Tree, eps: float) -> Array:
        """A number for each of the tree's rows, shared by those that steps of eps lead to."""

    def nearest_within(self, tree: Tree, points: Array, eps: float) -> Array:
        """The tree's nearest row to each point, or -1 where none is within eps."""

    def kth_distances(self, tree: Tree, weights: Array, points: Array, k: int) -> Array:
        """The distance from each point within which the weights reach k."""


def host() -> Host:
    """Loads the kernels on first use, so that a process that only schedules never pays for them."""
    from clickmill.backends import cpu

    return cpu


def backend() -> Backend:
    """The one that this thread is `using`, and otherwise the host."""
    if getattr(_thread, "name", CPU) == CPU:
        return host()
    from clickmill.backends.gpu import backend as gpu

    return gpu


@contextmanager
def using(name: str) -> Iterator[None]:
    before, _thread.name = getattr(_thread, "name", CPU), name
    try:
        if name == before:
            yield
        else:
            with backend().working():
                yield
    finally:
        _thread.name = before
