"""The kernels that only the CPU has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from clickmill.arrays import Array, Block, Codes, Counts
from clickmill.backends.matrices import Matrix
from clickmill.backends.parquet_chunks import ChunkFacts
from clickmill.backends.steps import Backend
from clickmill.backends.tiles import KdTree, Tiles
from clickmill.schema import Column, LineRules, Schema


class HostMatrix(Matrix, Protocol):
    """A matrix in the host's memory. Every backend can load one."""

    @property
    def tiles(self) -> Tiles:
        """The rows as tiles. Those of a table are valid until this thread asks for more."""

    @property
    def profile(self) -> Array:
        """Each column's minimum, maximum, mean and sum of squared deviations."""


class Host(Backend, Protocol):
    """The CPU backend. It also does the work for each distinct value, and all other jobs' work."""

    def scratch_block(self, schema: Schema, rows: int, *, labelled: bool) -> Block:
        """An unfilled block, valid until this thread asks for another."""

    def release_scratch(self) -> None:
        """Give back this thread's working memory."""

    def parse_lines(
        self,
        text: Array,
        start: int,
        stop: int,
        schema: Schema,
        rules: LineRules,
        block: Block,
        row: int,
    ) -> tuple[int, int, int, int]:
        """Does what `LineParser.parse` does, for any text and block."""

    def merge_counts(self, runs: Sequence[Counts]) -> Counts: ...

    def look_up(self, keys: Array, table: tuple[Array, Array, Array], default: int) -> Array:
        """Returns the id of each key.

        `table` has the known keys in sorted order, their ids, and where each key prefix starts.
        """

    def matrix(self, rows: Tiles | Array) -> HostMatrix:
        """Wraps tiles or a table of rows, without a copy."""

    def starts_with_dictionary_of_hashes(self, head: bytes) -> bool:
        """Tells whether a Parquet column chunk starts with a dictionary of eight-byte values."""

    def longest_prefix(self, file: Any, chunk: Any, *, is_optional: bool) -> int:
        """Returns the most bytes that a cell shares with the one before it in DELTA_BYTE_ARRAY.

        `chunk` is pyarrow's metadata of a column chunk. It may raise an UnusualChunkError.
        """

    def take_cells(self, path: Any, names: Sequence[str], rows: Array) -> list[Array]:
        """Returns each named column's cells in these rising rows of prepared Parquet.

        It raises an UnusualChunkError for a column that may have nulls, and for other layouts.
        """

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
    ) -> Callable[[Block], tuple[Array, list[int]]]:
        """A function that gives a block's 32-bit outputs, column by column.

        `near` has each dense column's outputs for the keys from `least_key` on. The function also
        lists the dense columns that have a key beyond those, which the caller must finish.
        `tables` has each other column's keys, ids, directory and default id.
        """

    def join_lines(self, framed: Array, text: Array, ends: Array) -> bool:
        """Copy strings that each follow their 32-bit length, so that each ends in one newline.

        False unless there are just as many as `ends` has room for.
        """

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

    def unpack_codes(self, codes: Codes) -> Array:
        """As integers, valid until this thread next counts or unpacks."""

    def format_lines(self, block: Block, schema: Schema) -> Array:
        """Labelled rows as tab-separated text."""

    def format_hashes(self, keys: Array) -> Array:
        """Eight lower-case hex digits for each key."""

    def tile(self, columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
        """Without `keep`, the tiles are valid only until this thread asks for more."""

    def nearest(self, tiles: Tiles, centers: Array) -> tuple[Array, Array]:
        """Each row's nearest center, and its squared distance from plain differences."""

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

    def are_core_points(self, tree: KdTree, weights: Array, eps: float, least: int) -> Array:
        """Whether the weights within eps of each of the tree's rows, its own too, reach `least`."""

    def connected_components(self, tree: KdTree, eps: float) -> Array:
        """A number for each of the tree's rows, shared by those that steps of eps lead to."""

    def nearest_within(self, tree: KdTree, points: Array, eps: float) -> Array:
        """The tree's nearest row to each point, or -1 where none is within eps."""

    def kth_distances(self, tree: KdTree, weights: Array, points: Array, k: int) -> Array:
        """The distance from each point within which the weights reach k."""
