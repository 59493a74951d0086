"""This module lists the kernels that only the CPU has. Callers reach them through `host()`.

The package `backends.cpu` implements `Host` with its module-level functions. The protocol lets
callers be type-checked without importing that package.

Some kernels return *scratch memory*, which belongs to the calling thread and is reused. Their
docstrings say how long such a result stays valid.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from clickmill.arrays import Array, Block, Codes, Counts, IndexedColumn, TextBuffers
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.matrices import Matrix
from clickmill.backends.parquet_chunks import ChunkMetadata
from clickmill.backends.steps import Backend, OutputColumn
from clickmill.backends.text import RecordRules, Records
from clickmill.backends.tiles import KdTree, NeighborSearch, Tiles
from clickmill.schema import Column, LineRules, Schema


class HostMatrix(Matrix, Protocol):
    """A matrix in host memory, which every backend can load."""

    @property
    def profile(self) -> Array:
        """Returns each column's minimum, maximum, mean and sum of squared deviations."""


class Host(Backend, Protocol):
    """The CPU backend, which has these kernels in addition to the steps of every `Backend`."""

    def load_kernels(self) -> None:
        """Loads every kernel now. Otherwise each is loaded, or compiled, on its first call."""

    # Scratch memory

    def scratch_block(self, schema: Schema, rows: int, *, labelled: bool) -> Block:
        """Returns an uninitialized block, which is valid until this thread asks for another."""

    def borrowed_bytes(self, size: int) -> AbstractContextManager[Array]:
        """Lends out an uninitialized buffer, which this thread reuses once the block has ended."""

    def release_scratch(self) -> None:
        """Frees this thread's scratch memory."""

    # Text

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
        """Parses the lines in `text[start:stop]` into the block, from `row` on.

        It stops where `LineParser.parse` does, and returns the same four numbers.
        """

    def parse_hashes(
        self, offsets: Array, text: Array, keys: Array, missing: Array, *, short_hashes: bool
    ) -> Array:
        """Parses the buffers of an Arrow array of hex strings into `keys` and `missing`.

        It returns a mask of the invalid cells, which is scratch memory until the next call.
        """

    def join_lines(self, framed: Array, text: Array, ends: Array) -> bool:
        """Copies length-prefixed strings from `framed` to `text`, as lines that end in a newline.

        Each prefix has 32 bits. `ends` receives the offset at which each line ends. The result is
        False unless `framed` holds exactly `len(ends)` strings.
        """

    def format_lines(self, block: Block, schema: Schema) -> Array:
        """Returns the bytes of labelled rows as tab-separated text."""

    def format_hashes(self, keys: Array) -> Array:
        """Returns the bytes of eight lower-case hex digits for each key."""

    # Users' own logs

    def find_records(
        self, text: Array, size: int, rules: RecordRules, max_records: int, *, is_last: bool
    ) -> Records:
        """Returns the first whole records in `size` bytes, which TEXT_PADDING more must follow.

        With `is_last`, the text ends there, so its last record needs no line break.
        """

    def move_quotes(self, rows: bytes, rules: RecordRules) -> Array:
        """Returns the rows with each opening quote in front of the spaces that came before it."""

    def index_texts(self, chunks: Sequence[TextBuffers]) -> tuple[TextBuffers, Array]:
        """Returns the distinct strings in order of appearance, and each row's index among those.

        The indices start at 1.
        """

    def hash_texts(self, texts: TextBuffers) -> Array:
        """Returns each string's 32-bit key."""

    def sort_texts(self, keys: Array, texts: TextBuffers) -> tuple[Array, Array]:
        """Returns one index for each distinct string in sorted order, and each string's rank."""

    def find_texts(
        self, sorted_keys: Array, sorted_texts: TextBuffers, keys: Array, texts: TextBuffers
    ) -> Array:
        """Returns the index of each of `texts` among the sorted strings, or -1 if it is absent."""

    def take_indices(self, table: Array, indices: Array) -> Array:
        """Returns `table[indices]`, where both hold uint32 and every index is valid."""

    def sum_by_rank(self, ranks: Array, values: Array, rank_count: int) -> Array:
        """Returns the sum of the int64 values that have each rank, as `sort_texts` gives them."""

    def take_texts(self, texts: TextBuffers, rows: Array) -> TextBuffers:
        """Returns the strings in these rows, which are uint32 and must be valid."""

    def leading_words(self, texts: TextBuffers) -> Array:
        """Returns each string's first eight bytes as a uint64 that sorts as those bytes do."""

    def index_items(
        self, chunks: Sequence[TextBuffers], separator: int, max_length: int
    ) -> tuple[TextBuffers, Array, Array]:
        """Returns what `index_texts` does for the items of lists, and the lists' lengths.

        Each string is cut at the byte `separator`. It keeps its last `max_length` items that are
        not empty, or all of them if that is 0.
        """

    def keep_last_items(
        self, indices: Array, lengths: Array, is_item: Array, max_length: int
    ) -> tuple[Array, Array]:
        """Returns the indices and lengths of lists with their last `max_length` items, or all if 0.

        `is_item` has a flag for each index. Those without it are dropped first.
        """

    def sum_pairs(
        self, logs: Sequence[IndexedColumn], missing: Sequence[Array | None], row_count: int
    ) -> tuple[Array, Array]:
        """Returns the `products` and `missing_together` of a `CountedPart`.

        The keys of `logs` are the factors, which must be below 2^26.5. `missing` has each feature's
        mask, or None if it has no missing cell.
        """

    # Counts and ids

    def unpack_codes(self, codes: Codes) -> Array:
        """Returns the codes as integers, which are valid until this thread counts or unpacks."""

    def merge_counts(self, runs: Sequence[Counts]) -> Counts:
        """Returns the total rows and clicks of each key, in ascending order of the keys.

        The keys of the input may be in any order, and may repeat. If the runs record first rows,
        each key keeps its earliest one.
        """

    def look_up(self, keys: Array, table: tuple[Array, Array, Array], default: int) -> Array:
        """Returns the id of each key, or `default` for a key that is not in the table.

        `table` holds the known keys in ascending order, their ids, and the prefix directory that
        transform/look_up.py describes.
        """

    def block_look_up(
        self,
        dense_tables: Array,
        min_key: int,
        id_tables: Sequence[tuple[Array, Array, Array, int]],
        fill_values: Array,
    ) -> Callable[[Block], tuple[Array, list[int]]]:
        """Returns a function that encodes all columns of a small block in one kernel call.

        `dense_tables` holds each dense column's outputs for consecutive keys from `min_key` on.
        `id_tables` holds each categorical column's keys, ids, prefix directory and default id.
        `fill_values` holds each column's output for a missing cell.

        The function returns the bits of the outputs as int32, shaped (features, rows). It also
        lists the dense columns that have a key outside their table. The caller must encode those
        cells itself.
        """

    # Parquet

    def starts_with_dictionary_of_hashes(self, head: bytes) -> bool:
        """Returns whether a column chunk starts with a dictionary page of eight-byte values."""

    def longest_prefix(self, file: Any, chunk: Any, *, is_optional: bool) -> int:
        """Returns the most bytes that a cell shares with the one before it in DELTA_BYTE_ARRAY.

        `chunk` is pyarrow's metadata of a column chunk. It may raise UnsupportedEncodingError.
        """

    def take_cells(self, path: Any, names: Sequence[str], rows: Array) -> list[Array]:
        """Returns each named column's cells at these ascending row indices of a prepared file.

        It raises UnsupportedEncodingError if a column can hold nulls, or if its pages are not laid
        out as clickmill writes them.
        """

    def encode_column(
        self, values: Array, present: Array | None, dtype: str
    ) -> tuple[list[Any], ChunkMetadata]:
        """Returns the buffers and metadata of a column chunk that stores 32-bit values as `dtype`.

        `present` marks the cells that are not null. It is None if the column cannot hold nulls.
        """

    def parquet_footer(
        self,
        columns: Sequence[Column],
        groups: Iterable[Sequence[ChunkMetadata]],
        metadata: Mapping[str, str],
    ) -> bytes:
        """Returns the footer of a file in which these chunks directly follow the magic bytes.

        `groups` lists the chunks of each row group, in the order of the file.
        """

    def list_file(self, output: OutputColumn, codes: Codes, lengths: Array) -> bytes:
        """Returns a file with one column of lists of int32, given the codes of all their items."""

    def string_file(self, name: str, texts: TextBuffers, is_present: Array) -> bytes:
        """Returns a file with one column of UTF-8 strings, which are null unless present."""

    def join_columns(
        self, files: Sequence[Any], sources: Sequence[int], metadata: Mapping[str, str]
    ) -> Iterator[Any]:
        """Yields the buffers of one file with the columns of several, which have one row group.

        For each column in turn, `sources` has the index of the file whose next column it is.
        """

    def split_file(self, file: Any) -> tuple[memoryview, bytes]:
        """Returns the pages of a Parquet file in memory, and its footer."""

    def join_footers(self, footers: Sequence[bytes]) -> bytes:
        """Returns the end of a file in which the pages of these files follow the magic bytes."""

    # Embeddings

    def take_rows(self, matrix: Array, rows: Array) -> Array:
        """Returns `matrix[rows]` for a float32 matrix, and prefetches the rows to do so faster."""

    def distinct_rows(self, rows: Array) -> tuple[Array, Array]:
        """Returns the distinct row numbers as uint32, and each given one's index among them."""

    def spread_bags(
        self, gradients: Array, offsets: Array, indices: Array, weights: Array, totals: Array
    ) -> None:
        """Adds each bag's gradient, times each entry's weight, to that entry's row of `totals`."""

    def add_to_rows(self, rows: Array, gradients: Array, sums: Array) -> None:
        """Adds `gradients` to `sums[rows]`."""

    def read_copies(
        self, slots: Array, values: Array, sums: Array, rates: Array, output: Array
    ) -> None:
        """Writes `values[slots] - rates[:, None] * sums[slots]` to `output`."""

    def apply_gradient_sums(
        self,
        rows: Array,
        gradients: Array,
        squares: Array,
        weights: Array,
        squared_sums: Array,
        rate: float,
        epsilon: float,
    ) -> None:
        """Takes an Adagrad step for several updates of each row, given their mean squares."""

    def update_distinct_rows(
        self,
        weights: Array,
        squares: Array,
        rows: Array,
        gradients: Array,
        rate: float,
        epsilon: float,
    ) -> None:
        """Does what `update_rows` does, for uint32 rows of which none occurs twice."""

    def update_rows(
        self,
        weights: Array,
        squares: Array,
        rows: Array,
        gradients: Array,
        rate: float,
        epsilon: float,
    ) -> None:
        """Applies one step of Adagrad to these rows of `weights`, or of SGD if `squares` is empty.

        `squares` holds Adagrad's sums of squared gradients. If a row occurs several times, its
        gradients are added up first.
        """

    # KMeans

    def tile(self, columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
        """Copies the columns into tiles.

        Unless `keep` is true, the tiles are valid only until this thread asks for others.
        """

    def read_rows(self, path: Any, names: Sequence[str], dtype: Any) -> Array:
        """Returns float32 or int32 columns of a prepared file, as one row-major array.

        It raises UnsupportedEncodingError as `take_cells` does, or if a column has another type.
        """

    def matrix(self, rows: Tiles | Array, layout: CategoryLayout | None = None) -> HostMatrix:
        """Wraps tiles, or an array shaped (rows, columns), without copying them.

        With a `layout`, the rows are mixed ones, and must be an array.
        """

    def nearest(self, tiles: Tiles, centers: Array) -> tuple[Array, Array]:
        """Returns each row's nearest center, and the sum of its squared differences from that."""

    def level_products(self, rows: Array, number_count: int, axes: Array) -> Array:
        """Returns `one_hot.T @ one_hot @ axes`, for the unweighted levels of mixed rows."""

    # Reading prepared columns for clustering and profiles

    def read_codes(self, file: Any, footer: Any, index: int, buffer: str) -> tuple[Array, Array]:
        """Returns the dictionary and the uint32 codes of a column of an open, prepared file.

        The codes are valid until this thread passes the same name as `buffer` again. It raises
        UnsupportedEncodingError as `take_cells` does.
        """

    def override_codes(self, codes: Array, overrides: Array, no_override: int, offset: int) -> None:
        """Replaces each code by `offset` plus its override, unless that is `no_override`."""

    def scratch_codes(self, column_count: int, row_count: int) -> Array:
        """Returns an unfilled array of codes that is valid until this thread asks for another."""

    def look_up_rows(self, codes: Array, sources: Array, tables: Sequence[Array]) -> Array:
        """Returns row-major float32 rows whose column i is `tables[i][codes[sources[i]]]`."""

    def count_bins(self, codes: Array, bins: Array, groups: Array, shape: tuple[int, int]) -> Array:
        """Returns the number of rows in each group and bin. A row's bin is `bins[code]`."""

    # DBSCAN

    def index_rows(self, rows: Array) -> tuple[Array, Array]:
        """Returns a hash table of float32 rows, and for each row the first one that equals it."""

    def match_rows(self, slots: Array, rows: Array, points: Array) -> Array:
        """Returns the row that equals each point, or NO_ROW, given the rows' hash table."""

    def sort_nodes(self, rows: Array, nodes: Array) -> None:
        """Sorts the row indices of each node in place, by the node's column of largest variance.

        `nodes` has the shape (nodes, rows in each node). The sort is stable.
        """

    def find_neighbors(self, tree: KdTree, search: NeighborSearch, batch: slice) -> None:
        """Runs the search for a batch of its points, and stores the results in it.

        Several threads may run different batches of one search at the same time.
        """

    def nearest_rows(
        self, tree: KdTree, weights: Array, points: Array, k: int, radius: float
    ) -> tuple[Array, Array]:
        """Returns the distance from each point within which the rows' weights add up to `k`.

        A distance is at most `radius`. If `k` is 1, the second array has each point's nearest row,
        or NO_ROW where none is within the radius.
        """

    # Graphs

    def sample_entries(
        self, offsets: Array, nodes: Array, fan_out: int, seed: int
    ) -> tuple[Array, Array]:
        """Draws up to `fan_out` distinct entries of each node's list.

        It returns how many it drew from each, and the positions of all.
        """

    def number_nodes(self, nodes: Array, numbers: Array, known_count: int) -> tuple[Array, Array]:
        """Returns the nodes that are new to a sample, and each given node's index in it.

        `numbers` has each node's index plus one, or 0 if it is not among the `known_count` so far.
        """

    def has_edges(self, offsets: Array, neighbours: Array, sources: Array, targets: Array) -> Array:
        """Returns whether each target is in its source's list. The lists must be ascending."""
