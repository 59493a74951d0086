"""Defines `LogFile`, the interface to one file of a user's log, and matches columns by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from clickmill.errors import DataError
from clickmill.sources.file_format import RawFile
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.readers.base import InputSplit, ReadState, Span

BYTES_PER_PART_ROW = 80
"""A part has at most this many raw bytes for each row that it may have, which bounds its memory."""
MIN_PART_BYTES = 1 << 20


@dataclass(frozen=True)
class RawBatch:
    """The raw rows of one part. It is valid until the next batch is read."""

    table: pa.Table
    """The requested columns. A row that could not be divided into cells has only nulls."""
    bad_rows: BadRows
    """The rows that are known to be bad so far."""
    line_of: Callable[[int], int]
    """A function that returns a row's line in its input split, or its number there in Parquet."""
    text_of: Callable[[int], str]
    """A function that returns a whole row as text."""
    locate: Callable[[int], str]
    """A function that names the file and the line, given a result of `line_of`."""


Batches = Generator[RawBatch, None, None]


@dataclass(frozen=True, kw_only=True)
class LogFile(ABC):
    """A file whose format has been recognized. It travels to the workers with each input split."""

    file: RawFile
    columns: tuple[str, ...]
    """The names of the file's columns, as it spells them."""
    description: str
    """The format in words for the user."""
    expected_rows: int
    """The number of rows, which may be an estimate. It is 0 only if the file has no rows."""
    codecs: tuple[str, ...] = ()
    is_sequential: bool = True
    may_omit_columns: bool = False
    """Whether a column that is not in `columns` may still occur in later rows."""
    decimal_commas: frozenset[str] = frozenset()
    """The columns whose first rows have a number with a clear decimal comma."""

    def spans(self, file_size: int, part_rows: int) -> list[Span]:
        """Cuts the file into ranges that can be read independently. By default there is one."""
        return [Span(0, file_size, self.expected_rows)]

    @abstractmethod
    def read(self, split: InputSplit, state: ReadState, names: Mapping[str, str]) -> Batches:
        """Yields the split's rows, and updates `state` as `Reader.read` describes.

        `names` has the file's name of each column to read, by the name that it is to get.
        """


def part_bytes(part_rows: int) -> int:
    """Returns the most raw bytes that a part has, unless a single row is larger."""
    return max(MIN_PART_BYTES, part_rows * BYTES_PER_PART_ROW)


def fold(name: str) -> str:
    """Returns the form in which names are compared: without letter case and surrounding blanks."""
    return name.strip().casefold()


def match_columns(wanted: Iterable[str], available: Sequence[str], source: str) -> dict[str, str]:
    """Returns the available name for each wanted one that has a match. An exact match wins."""
    by_folded: dict[str, list[str]] = {}
    for name in available:
        by_folded.setdefault(fold(name), []).append(name)
    matches = {}
    for name in wanted:
        candidates = by_folded.get(fold(name), [])
        candidates = [candidate for candidate in candidates if candidate == name] or candidates
        if len(candidates) > 1:
            raise DataError(f'{source} has more than one column "{name}".\nRename all but one.')
        if candidates:
            matches[name] = candidates[0]
    return matches
