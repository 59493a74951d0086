"""Defines `Reader`, the interface to a file format, and the values that pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from clickmill.backends.steps import Backend, Position, Rows
from clickmill.schema import Schema
from clickmill.sources.file_format import FileProbe, RawFile, TextFormat
from clickmill.sources.parquet.partition_columns import Constants
from clickmill.sources.problems import Rejection
from clickmill.storage.files import FileFingerprint

Items = Generator[Rows | Rejection, None, None]
"""The blocks of an input split, each of which is one part, and the bad rows that were skipped."""


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """What a reader has found out about one file, without reading all of it."""

    description: str
    """The format in words for the user, such as "Parquet, with labels"."""
    labelled: bool
    """Whether the rows have labels, either in the file or in `constants`."""
    expected_rows: int
    """The number of rows, which may be an estimate. It is 0 only if the file has no rows."""
    codecs: tuple[str, ...] = ()
    """The compression around the whole file, outermost first."""
    is_sequential: bool = True
    """Whether the file can only be read from its start, and is therefore one input split."""
    constants: Constants = ()
    """The columns that the file lacks, and whose values come from its partition folders."""
    unused_columns: tuple[str, ...] = ()
    """The columns of a user's log that the schema does not read."""
    details: Any = None
    """Anything else that the reader needs in order to split and read the file."""


class Span(NamedTuple):
    """A range of a file, in a unit that the reader chooses, such as bytes or row groups."""

    start: int
    stop: int
    expected_rows: int


@dataclass(frozen=True, kw_only=True)
class InputSplit:
    """A piece of a file that one task can read independently of the others.

    The values of `start`, `stop`, `part_rows`, `file_size` and `file_times` go into cache keys, so
    a reader must always cut the same file in the same way.
    """

    reader: "Reader"
    schema: Schema
    file: RawFile
    info: FileInfo
    start: int
    """The start of the range, which counts bytes for text and row groups for Parquet."""
    stop: int
    """The end of the range, which is not included."""
    expected_rows: int
    """The number of rows in the range, which may be an estimate."""
    part_rows: int
    """The maximum number of rows in a block."""
    file_size: int
    """The size of the file in bytes when it was split. For a member, it is that of the archive."""
    file_times: tuple[int, int]
    """The mtime and ctime of the same file, in nanoseconds."""
    fractional: bool = False
    """Whether the dense columns are floats that another tool has already normalized."""
    side_tables: Path | None = None
    """The folder with the copies of the side tables that the schema joins."""

    @property
    def labelled(self) -> bool:
        """Returns whether the rows have labels."""
        return self.info.labelled

    @property
    def is_sequential(self) -> bool:
        """Returns whether the split is a whole file that can only be read from its start."""
        return self.info.is_sequential

    @property
    def text(self) -> TextFormat | None:
        """Returns the format of a delimited text file, and None for any other file."""
        details = self.info.details
        return details if isinstance(details, TextFormat) else None

    @property
    def description(self) -> str:
        """Returns the file's archive, compression and format in words for the user."""
        archive_layers = self.file.member.layers if self.file.member else ()
        phrases = [*archive_layers, *self.info.codecs, self.info.description]
        if self.info.constants:
            names = [self.schema.role_name(constant.role) for constant in self.info.constants]
            phrases.append(f"{' and '.join(names)} from the folders' names")
        return ", ".join(phrases)


@dataclass(kw_only=True)
class ReadState:
    """The settings and the progress of one pass over an input split."""

    backend: Backend
    """The backend that the blocks must belong to. Its `from_host` converts a `Block`."""
    position: Position
    """How far the split has been read. It starts further on if a stopped task is resumed."""
    skip_bad_rows: bool
    """Whether a bad row is yielded as a `Rejection`, instead of raising a DataError."""
    pad_short_rows: bool
    """Whether a row with too few fields is completed with missing cells."""
    spare_core: bool
    """Whether an idle core is available for a second thread."""
    only_for_counting: bool = False
    """Whether the caller does nothing with the rows but pass them to the backend's `count`."""
    needs_fingerprints: bool = True
    """Whether the caller uses the next two fields. If not, a reader need not set them."""
    stored: FileFingerprint | None = None
    """The fingerprint of the split's bytes as they are stored. A file's splits add up to it."""
    content: FileFingerprint | None = None
    """The same after decompression. It identifies the rows, and so goes into cache keys."""


class Reader(ABC):
    """The code for one file format.

    A reader has no state of its own. It travels to the workers with each input split, so they must
    be able to import its class.
    """

    @abstractmethod
    def recognizes(self, first_bytes: bytes) -> bool:
        """Returns whether a file that starts with these decompressed bytes has this format."""

    @abstractmethod
    def inspect(self, probe: FileProbe, schema: Schema) -> FileInfo:
        """Examines a recognized file, and raises a DataError if it cannot be read as the schema."""

    def split(self, info: FileInfo, file_size: int, part_rows: int, schema: Schema) -> list[Span]:
        """Cuts a file into one or more ranges that can be read independently, in row order.

        A range should have about `part_rows` rows. By default, the whole file is one range.
        """
        return [Span(0, file_size, info.expected_rows)]

    @abstractmethod
    def read(self, split: InputSplit, state: ReadState) -> Items:
        """Yields the split's rows from `state.position` on, in blocks of 1 to `part_rows` rows.

        It updates `state.position` before it yields an item. By the end, it must have set
        `state.stored` and `state.content`, which `streams.open_content` can do for it.

        A `Rejection` must come before the block that holds the next good row, so that `predict`
        can give the bad row a null score in its own position.
        """

    def check_day(self, splits: Sequence[InputSplit], schema: Schema) -> None:  # noqa: B027
        """Raises a DataError if a day's files contradict each other. By default, it does nothing.

        `splits` are all of the day's splits that have rows, including those of other readers.
        """

    def is_normalized(self, file: RawFile, info: FileInfo, schema: Schema) -> bool:
        """Returns whether a file in another tool's crit_parquet/ has normalized dense columns."""
        return False
