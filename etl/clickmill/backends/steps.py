"""This module defines the steps that the CPU backend and the GPU backend both implement.

A step works on a whole part. Rows pass from step to step as handles that only their backend
understands, so they stay in that backend's memory. Work that is done once for each distinct value,
such as merging counts, ranking a vocabulary or taking logarithms, runs on the host for both
backends. That is why they prepare the same rows to the last bit.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from clickmill.arrays import Array, ArrowArray, Block, Codes, Counts, IndexedColumn
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.matrices import LloydPass, Matrix
from clickmill.schema import LineRules, Schema

# parity.py compares the steps of the two backends under these names, which users see in messages.
PARSE = "parse text"
COUNT = "count"
WRITE = "write Parquet"
KMEANS = "KMeans"
READ = "read Parquet"

Rows = Any
"""A handle to the parsed rows of a part. `len` gives their number.

On the CPU it is a `Block`, unless it comes from `RowGroups` that are only for counting.
"""
CodesHandle = Any
"""A handle to the codes of one column. On the CPU it is `Codes`, which every backend accepts."""


class UnsupportedEncodingError(Exception):
    """The kernels cannot decode an unusual or faulty Parquet column chunk, so pyarrow has to."""


@dataclass
class Position:
    """A record of how far an input split has been read, from which reading can resume.

    The field names are a stored format, since task journals hold positions.
    """

    offset: int = 0
    """The bytes of text that have been consumed."""
    lines: int = 0
    """The lines of text, or the rows of Parquet, that have been consumed."""
    rejected: int = 0
    """The bad rows that were skipped. The reader counts these, and not the backend."""
    padded: int = 0
    """The rows that had too few fields, and were padded with missing cells."""
    parsed: int = 0
    """The rows that were parsed from text, including those in a block that is not yet full."""


@dataclass(frozen=True)
class RejectedLine:
    """A line of text that the parser could not turn into a row. The caller works out why."""

    text: bytes
    is_unfinished: bool
    """Whether the text ended without a newline after this line."""


@dataclass(frozen=True)
class RowGroups:
    """A range of row groups in a Parquet file whose columns hold hex strings or 32-bit integers."""

    path: Any
    """The file's path, or a URL object that has the same `open` method."""
    metadata: Any
    """The file's footer, as pyarrow has read it."""
    groups: range
    """The indices of the row groups."""
    names: Mapping[int, str]
    """The name that each column has in the file, by role."""
    only_for_counting: bool = False
    """Whether the rows will only be passed to `count`, so that a backend need not expand them."""

    @property
    def rows(self) -> int:
        """Returns the number of rows in these row groups."""
        return sum(self.metadata.row_group(group).num_rows for group in self.groups)


@dataclass(frozen=True)
class CodedColumn:
    """One column of a part, as the counts of its distinct keys and a code for each row."""

    counts: Counts
    codes: CodesHandle
    """Each row's index in `counts`. A missing cell has the code `len(counts)`."""
    first_null: int
    """The index of the first row whose cell is missing.

    It is the number of rows if no cell is missing, or if first rows were not asked for.
    """


@dataclass(frozen=True)
class ListTotals:
    """The totals of a column of lists. The field names are a stored format.

    Statistics take each item for a cell, and an empty list for one missing cell.
    """

    cells: int
    clicks: int
    """The number of cells in rows whose label is 1."""
    empty: int
    """The number of empty lists."""
    longest: int

    @classmethod
    def total(cls, totals: Sequence["ListTotals"]) -> "ListTotals":
        """Returns the totals of all of these rows together."""
        return cls(
            cells=sum(each.cells for each in totals),
            clicks=sum(each.clicks for each in totals),
            empty=sum(each.empty for each in totals),
            longest=max(each.longest for each in totals),
        )


@dataclass(frozen=True)
class CountedPart:
    """The result of counting a part."""

    clicks: int
    """The number of rows whose label is 1."""
    products: Array
    """For each pair of dense columns, the sum of the products of their logarithms.

    The factors are `rint(ln(1 + x) * 2^LOG_STEP_BITS)`, followed by an extra column of ones.
    Missing and negative values count as 0. The sums are Python integers, so they cannot overflow.
    """
    missing_together: Array
    """For each pair of features, the number of rows in which both are missing."""
    columns: Iterator[CodedColumn]
    """The features, and then the label if there is one. The CPU counts each one on demand."""
    carried: Mapping[str, ArrowArray] = field(default_factory=dict)
    """The columns of a user's log that are not counted, and the lengths of its lists."""
    lists: Mapping[str, ListTotals] = field(default_factory=dict)
    """The totals of each column of lists."""


@dataclass(frozen=True)
class OutputColumn:
    """A column to write, in which each row gets the entry of `values` that its code points to."""

    name: str
    source: str
    """The name of the input column whose codes are used."""
    values: Array
    """The output value for each code."""
    is_optional: bool = False
    """Whether the column can hold nulls. If so, the code `len(values)` stands for a null."""
    value_rows: Callable[[], Array] | None = None
    """A function that returns the rows of each of `values`, by which the dictionary is ordered."""

    def source_codes(self, codes: Sequence[CodesHandle], schema: Schema) -> CodesHandle:
        """Returns the source column's codes, given all codes in the order that `count` yields."""
        return codes[(*schema.features, schema.label).index(self.source)]


class Backend(Protocol):
    """The steps that every backend implements.

    All methods but `end_job` and `cached_parts` must be called inside `task_context`.
    """

    def task_context(self) -> AbstractContextManager[object]:
        """Returns a context manager that must surround each task."""

    def end_job(self) -> list[str]:
        """Frees what the job has cached, and returns a sentence for each fallback that it took."""

    def read_text(
        self,
        stream: Any,
        schema: Schema,
        rules: LineRules,
        part_rows: int,
        position: Position,
        is_cut_short: Callable[[bytes], bool],
    ) -> Generator[Rows | RejectedLine, None, None]:
        """Parses a binary stream, and yields up to `part_rows` rows at a time and each bad line.

        It skips the first `position.offset` bytes, and updates `position` as it goes. Rows are
        valid until the next item is requested. If the last line has no newline, it is passed to
        `is_cut_short`, and is rejected without being parsed if that returns true.
        """

    def read_parquet(
        self, stored: RowGroups, schema: Schema, block_rows: int, part_rows: int
    ) -> Iterator[Rows]:
        """Decodes the row groups, and yields `block_rows` rows at a time.

        It may raise UnsupportedEncodingError, even after it has yielded some rows.
        """

    def from_host(self, block: Block) -> Rows:
        """Returns this backend's handle to a block in host memory, such as one from pyarrow."""

    def count(self, rows: Rows, schema: Schema, *, first_rows: bool) -> CountedPart:
        """Counts the distinct keys of each column, and replaces each cell with a code.

        With `first_rows`, the features' counts also record the first row that has each key.
        """

    def count_distinct(self, columns: Sequence[IndexedColumn], labels: Array) -> list[CodedColumn]:
        """Counts columns of a user's log, which have as many cells as there are labels.

        Key i of each column is i, so the counts tell which of a column's distinct values occur.
        """

    def cache_codes(self, name: Path, codes: Sequence[CodesHandle]) -> bool:
        """Caches a part's codes for a later task of this job. Returns False if there is no room."""

    def cached_parts(self) -> list[Path]:
        """Returns the names of the parts whose codes this process has cached for this job."""

    def take_codes(self, name: Path) -> Sequence[CodesHandle] | None:
        """Removes a part's codes from the cache and returns them, or None if they are not there."""

    def codes_to_host(self, codes: CodesHandle) -> Codes:
        """Returns the codes in host memory, which takes a copy if they are on a device."""

    def write_parquet(
        self,
        codes: Sequence[CodesHandle],
        schema: Schema,
        outputs: Sequence[OutputColumn],
        metadata: Mapping[str, str],
    ) -> Iterator[Any]:
        """Returns the buffers of a Parquet file. `codes` are in the order that `count` yields."""

    def cache_matrix(self, matrix: Matrix) -> Matrix | None:
        """Returns a copy on the device that outlives this task, or None if there is no room."""

    def load_matrix(self, matrix: Matrix) -> Matrix:
        """Returns the matrix if it is this backend's own, and otherwise a copy for this task."""

    def lloyd_pass(
        self, centers: Array, scaling: Array, layout: CategoryLayout | None = None
    ) -> LloydPass:
        """Starts a pass of KMeans with these centers. `LloydPass` explains `scaling`.

        Mixed rows need their `layout`.
        """
