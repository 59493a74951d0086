"""The seam between jobs and kernels: the steps that the CPU and the GPU backend both carry out.

A step works on a whole part. Rows pass from step to step as handles that only their backend
understands, so they stay where it put them. What is done once for each distinct value, such as
merging counts, ranking a vocabulary or taking logarithms, is done on the host for both backends.
That is why their results are equal to the last bit.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from clickmill.arrays import Array, Block, Codes, Counts
from clickmill.backends.matrices import LloydPass, Matrix
from clickmill.schema import LineRules, Schema

PARSE, COUNT, WRITE, KMEANS, READ = "parse text", "count", "write Parquet", "KMeans", "read Parquet"
"""The names under which the steps of the two backends are compared."""

Rows = Any
"""A handle to the parsed rows of a part. `len` gives their number. The CPU's is a `Block`."""
CodesHandle = Any
"""A handle to the codes of one column. The CPU's is `Codes`, which every backend also takes."""


class UnsupportedEncodingError(Exception):
    """A Parquet column chunk is unusual or faulty, and is left to pyarrow."""


@dataclass
class Position:
    """How far a stretch has been read. Reading can go on from any such position."""

    offset: int = 0
    """Bytes of text."""
    lines: int = 0
    rejected: int = 0
    padded: int = 0
    parsed: int = 0
    """Rows of text, including those of a block that is not yet full."""


@dataclass(frozen=True)
class RefusedLine:
    """A line of text that did not become a row. The caller works out why."""

    text: bytes
    is_unfinished: bool
    """Whether the text ended without a newline after it."""


@dataclass(frozen=True)
class RowGroups:
    """Some row groups of a Parquet file whose columns hold hex strings or 32-bit integers."""

    path: Any
    """A path, or a URL that opens as a path does."""
    metadata: Any
    """The file's footer, as pyarrow has read it."""
    groups: range
    names: Mapping[int, str]
    """The stored name of the column that has each role."""

    @property
    def rows(self) -> int:
        return sum(self.metadata.row_group(group).num_rows for group in self.groups)


@dataclass(frozen=True)
class CodedColumn:
    """A column as its counts, and each row's index in them. Missing cells come one past the end."""

    counts: Counts
    codes: CodesHandle
    first_null: int
    """If first rows were asked for, that of the missing cells. Otherwise the number of rows."""


@dataclass(frozen=True)
class CountedPart:
    """What counting a part gives."""

    clicks: int
    products: Array
    """The sum of the products of each two dense logarithms, as Python's integers.

    The factors are `rint(ln(1 + x) * 2^LOG_STEP_BITS)` and a last column of ones. Missing and
    negative values count as 0.
    """
    missing_together: Array
    """For each two features, the number of rows that miss both."""
    columns: Iterator[CodedColumn]
    """The features, and then the label if there is one. The CPU counts each as it is taken."""


@dataclass(frozen=True)
class OutputColumn:
    """A column to write. Each row holds the one of `values` that its code in `source` points to."""

    name: str
    source: str
    values: Array
    is_optional: bool = False
    """If so, the code past the last value is a null."""

    def codes_among(self, codes: Sequence[CodesHandle], schema: Schema) -> CodesHandle:
        return codes[(*schema.features, schema.label).index(self.source)]


class Backend(Protocol):
    """The steps. All but `end_job` and `held_names` must be called within `working`."""

    def working(self) -> AbstractContextManager[object]:
        """Surrounds each task."""

    def end_job(self) -> list[str]:
        """Frees what the job's tasks have left, and returns a sentence for each fallback taken."""

    def read_text(
        self,
        stream: Any,
        schema: Schema,
        rules: LineRules,
        part_rows: int,
        position: Position,
        is_cut_short: Callable[[bytes], bool],
    ) -> Generator[Rows | RefusedLine, None, None]:
        """Parses the stream from `position` on, and keeps that up to date.

        Rows are valid until the next item is taken. `is_cut_short` is asked about a last line
        that has no newline, and can have it refused.
        """

    def read_parquet(
        self, stored: RowGroups, schema: Schema, block_rows: int, part_rows: int
    ) -> Iterator[Rows]:
        """Decodes the rows, `block_rows` at a time. It may raise an UnusualChunkError midway."""

    def from_host(self, block: Block) -> Rows:
        """Takes over rows that pyarrow has decoded."""

    def count(self, rows: Rows, schema: Schema, *, first_rows: bool) -> CountedPart:
        """With `first_rows`, the features' counts tell the row in which each key first stands."""

    def hold_codes(self, name: Path, codes: Sequence[CodesHandle]) -> bool:
        """Keeps a part's codes for a later task of this job, unless there is no room for them."""

    def held_names(self) -> list[Path]:
        """Returns the names of the parts that this process holds for this job."""

    def take_codes(self, name: Path) -> Sequence[CodesHandle] | None:
        """Removes a held part's codes and returns them. It is None if they are not held here."""

    def codes_to_host(self, codes: CodesHandle) -> Codes: ...

    def write_parquet(
        self,
        codes: Sequence[CodesHandle],
        schema: Schema,
        outputs: Sequence[OutputColumn],
        metadata: Mapping[str, str],
    ) -> Iterator[Any]:
        """Returns the buffers of a Parquet file. `codes` are in the order that `count` gives."""

    def hold_matrix(self, matrix: Matrix) -> Matrix | None:
        """Returns a copy on the device that outlives this task, or None if there is no room."""

    def load_matrix(self, matrix: Matrix) -> Matrix:
        """Returns the matrix if it is this backend's own, and otherwise a copy for this task."""

    def lloyd_pass(self, centers: Array, grid: Array) -> LloydPass:
        """Starts a pass. See `LloydPass` for `grid`."""
