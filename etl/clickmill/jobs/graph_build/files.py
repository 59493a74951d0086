"""Recognizes the format of a file of edges or nodes, with its comments and any header."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing

from msgspec import structs

from clickmill.errors import DataError
from clickmill.log_schema import FileSettings
from clickmill.sources.file_format import FileProbe, RawFile
from clickmill.sources.logs.cells import show_cell
from clickmill.sources.logs.formats.base import LogFile, RawBatch, fold
from clickmill.sources.logs.formats.delimited import DelimitedFile
from clickmill.sources.logs.formats.records import TextHead
from clickmill.sources.logs.formats.selection import recognize
from clickmill.sources.logs.sampling import read_whole_file

# These names are as `plain_name` returns them.
SOURCE_NAMES = "source", "src", "from", "fromnode", "head", "node1", "id1"
TARGET_NAMES = "target", "dst", "dest", "destination", "to", "tonode", "tail", "node2", "id2"
USER_NAMES = "user", "customer"
ITEM_NAMES = "item", "ad", "article", "book", "movie", "product", "song", "track", "video"
ID_NAMES = "id", "node"
BATCH_CELLS = 1 << 20
"""A batch has about this many cells at most."""

_COMMENTS_ABOVE_NUMBERS = re.compile(rb"([#%]).*\n(?:\1.*\n|\s*\n)*[0-9]")


def open_file(raw: RawFile, encoding: str) -> LogFile:
    """Recognizes a file's format. It takes a first row of words for a header."""
    probe = FileProbe(raw)
    settings = FileSettings(encoding=encoding, comment="# ")
    file = recognize(probe, settings, None)
    if not isinstance(file, DelimitedFile):
        return file
    head = TextHead.of(raw, probe.head, encoding)
    if (comment := _comment_mark(head.text[head.mark_bytes :], raw)) != settings.comment:
        settings = structs.replace(settings, comment=comment)
        file = recognize(probe, settings, None)
    assert isinstance(file, DelimitedFile)
    if not file.expected_rows:
        return file
    first_row = file.columns if file.has_header else _first_row(file)
    if len(file.columns) == 1 and (separator := next(filter(first_row[0].count, "\t;"), None)):
        # So many of the first lines are ragged that no separator was found.
        return recognize(probe, structs.replace(settings, separator=separator), None)
    if file.has_header:
        return file
    if has_known_names(first_row):
        return recognize(probe, settings, None, first_row)
    for number, line in enumerate(head.text[head.mark_bytes : file.head_bytes].splitlines(), 1):
        if line.strip().isdigit():  # Any other line without a separator is a title.
            raise DataError(
                f"{raw}, line {number}: the row has 1 cell, and should have "
                f"{len(file.columns):,}.\nCorrect it, or remove it."
            )
    return file


def with_columns(file: DelimitedFile, names: Sequence[str]) -> LogFile:
    """Returns the file with these names for its columns, and a header only if it has them."""
    settings = FileSettings(
        separator=file.rules.separator.decode(),
        names=tuple(names),
        encoding=file.encoding,
        comment=file.rules.comment.decode(),
    )
    return recognize(FileProbe(file.file), settings, None)


def without_header(file: LogFile) -> LogFile:
    """Returns a text file with its header as its first row."""
    assert isinstance(file, DelimitedFile)
    return with_columns(file, [f"column_{index + 1}" for index in range(len(file.columns))])


def read_batches(file: LogFile, names: Sequence[str], max_rows: int = 0) -> Iterator[RawBatch]:
    """Yields all rows with the named columns, in batches of a bounded size."""
    rows = max_rows or max(1, BATCH_CELLS // max(4, len(file.columns)))
    with closing(read_whole_file(file, names, rows)) as batches:
        yield from batches


def plain_name(name: str) -> str:
    """Returns a column's name without letter case, punctuation and a final "id"."""
    return re.sub(r"(?<=..)id$", "", re.sub(r"[\W_]", "", fold(name)))


def find_name(names: Sequence[str], known: Sequence[str]) -> str | None:
    """Returns the first of the names that is one of the known ones."""
    return next((name for name in names if plain_name(name) in known), None)


def find_ends(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns the two columns whose names show that they hold the ends of edges, if there are."""
    for first_names, second_names in (SOURCE_NAMES, TARGET_NAMES), (USER_NAMES, ITEM_NAMES):
        first, second = find_name(names, first_names), find_name(names, second_names)
        if first and second:
            return first, second
    return None


def has_names(file: LogFile) -> bool:
    """Returns whether the file itself names its columns."""
    return not isinstance(file, DelimitedFile) or file.has_header


def has_known_names(cells: Sequence[str]) -> bool:
    """Returns whether a first row is surely a header. A dataframe's index has no name in it."""
    first_named = cells[1:2] if cells[0] in ("", "column_1") else cells[:1]
    return bool(find_ends(cells) or find_name(first_named, ID_NAMES))


def has_guessed_header(file: LogFile) -> bool:
    """Returns whether the file's first row is a header only because it has words."""
    is_text_header = isinstance(file, DelimitedFile) and file.has_header
    return is_text_header and not has_known_names(file.columns)


def _comment_mark(text: bytes, raw: RawFile) -> str:
    """Returns what comments start with. Without its space, the mark could start a node's name."""
    if text.startswith(b"%%MatrixMarket"):
        raise DataError(
            f"{raw} is a Matrix Market file.\nRemove its first line, and the one with its sizes."
        )
    if match := _COMMENTS_ABOVE_NUMBERS.match(text):
        return match[1].decode()
    return "% " if text.startswith(b"% ") else "# "


def _first_row(file: LogFile) -> list[str]:
    batch = next(read_batches(file, file.columns, max_rows=1), None)
    return [show_cell(column[0]) for column in batch.table.columns] if batch else [""]
