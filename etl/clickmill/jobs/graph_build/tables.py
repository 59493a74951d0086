"""Finds the columns of the files that hold a graph's edges and nodes, and reads their rows.

Names can stand in the first row as a header or as nodes. Where only words tell the two apart, the
row is a header if its words are not nodes elsewhere.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from clickmill.errors import DataError
from clickmill.log_schema import FileSettings
from clickmill.sources.file_format import FileProbe, RawFile
from clickmill.sources.logs.cells import TEXT, Cells, show_cell
from clickmill.sources.logs.formats.base import LogFile, RawBatch, fold
from clickmill.sources.logs.formats.delimited import DelimitedFile
from clickmill.sources.logs.formats.selection import recognize
from clickmill.sources.logs.sampling import read_whole_file
from clickmill.sources.problems import quote_value
from clickmill.sources.readers.logs import LogDetails
from clickmill.units import format_names

SOURCE_NAMES = "source", "src", "from", "source_id", "src_id", "fromnodeid", "node1", "id_1", "user"
TARGET_NAMES = "target", "dst", "to", "target_id", "dst_id", "tonodeid", "node2", "id_2", "item"
WEIGHT_NAMES = "weight", "count"
ID_NAMES = "id", "node", "node_id", "nodeid"
CLASS_NAMES = "class", "label"
COMMENT_MARKS = "# ", "% "
"""A file that starts with one of these has comments, as those of SNAP and KONECT do."""
PANDAS_INDEX = "__index_level_0__"
BATCH_CELLS = 1 << 20
"""A batch has about this many cells at most."""
SAMPLE_ROWS = 200

NodeSearch = Callable[[Collection[str]], bool]
"""A function that returns whether any of some names is a node in the graph's other files."""


@dataclass(frozen=True)
class Table:
    """A file of edges or nodes, with the roles of its columns."""

    file: LogFile
    ends: tuple[str, ...]
    """The columns that name nodes: two for edges, and one for nodes."""
    value: str | None
    """The column of an edge's weight, or of a node's class."""
    others: tuple[str, ...]
    """The remaining columns, which hold a node's features. Those of edges are not used."""

    def batches(self, names: Iterable[str | None]) -> Iterator[RawBatch]:
        """Yields all rows, with the named columns."""
        return _batches(self.file, [name for name in names if name])

    def has_any(self, nodes: Collection[str]) -> bool:
        """Returns whether any row names one of these nodes."""
        wanted = pa.array(list(nodes), TEXT)
        return any(
            pc.any(pc.is_in(node_cells(batch, name).values, wanted)).as_py()
            for batch in self.batches(self.ends)
            for name in self.ends
        )


def node_cells(batch: RawBatch, name: str) -> Cells:
    """Returns a column's cells, whose values are the names of nodes or classes, or null."""
    cells = Cells.of(name, batch.table[name], batch.bad_rows)
    return cells.with_values(cells.texts((), whole_numbers=True))


def open_file(raw: RawFile, encoding: str) -> LogFile:
    """Recognizes a file's format. It takes a first row of words for a header."""
    probe = FileProbe(raw)
    marks = (mark for mark in COMMENT_MARKS if probe.first_bytes.startswith(mark.encode()))
    settings = FileSettings(encoding=encoding, comment=next(marks, ""))
    file = recognize(probe, settings, None)
    if not isinstance(file, DelimitedFile) or not file.expected_rows:
        return file
    first_row = file.columns if file.has_header else _first_row(file)
    if len(file.columns) == 1 and (blank := next(filter(first_row[0].count, "\t;"), None)):
        # So many of the first lines are ragged that no separator was found.
        settings = structs.replace(settings, separator=blank)
        return recognize(probe, settings, None)
    if not file.has_header and _has_known_names(first_row):
        return recognize(probe, settings, None, [*ID_NAMES, *SOURCE_NAMES])
    return file


def edge_table(file: LogFile, is_node: NodeSearch | None) -> Table:
    """Returns the roles in a file of edges. `is_node` is None if there is no file of nodes."""
    table = _edge_roles(file)
    if not _has_guessed_header(file):
        return table
    if not (is_node or table.has_any)(table.ends):
        if is_node or _have_digits_unlike_header(table):
            return table
        raise DataError(
            f"The first row of {file.file} is {format_names(list(map(quote_value, file.columns)))}"
            ', which may be a header or an edge.\nMake "source" and "target" its header.'
        )
    return _edge_roles(_without_header(file))


def may_name(edge_file: LogFile, nodes: Collection[str]) -> bool:
    """Returns whether a file of edges has one of these nodes, in a row or in a guessed header."""
    table = _edge_roles(edge_file)
    is_in_header = _has_guessed_header(edge_file) and not set(nodes).isdisjoint(table.ends)
    return is_in_header or table.has_any(nodes)


def node_table(file: LogFile, is_node: NodeSearch) -> Table:
    """Returns the roles in a file of nodes."""
    table = _node_roles(file)
    if _has_guessed_header(file) and is_node(table.ends):
        return _node_roles(_without_header(file))
    return table


def may_have_rows(file: LogFile) -> bool:
    """Returns whether a file has rows, or a single line that was only guessed to be a header."""
    return bool(file.expected_rows) or _has_guessed_header(file)


def alike(files: Sequence[LogFile], find_roles: Callable[[LogFile], Table]) -> list[Table]:
    """Returns the roles in files that have the same columns, as the first long one shows them."""
    first = next((file for file in files if file.expected_rows), files[0])
    table = find_roles(first)
    return [table if file is first else _like_first(table, file) for file in files]


def _like_first(first: Table, file: LogFile) -> Table:
    if isinstance(file, DelimitedFile) and file.has_header and not _has_names(first.file):
        file = _without_header(file)
    elif isinstance(file, DelimitedFile) and not file.has_header and _has_names(first.file):
        settings = FileSettings(encoding=file.encoding, comment=file.rules.comment.decode())
        file = recognize(FileProbe(file.file), settings, first.file.columns)
    if not _has_names(file) and len(file.columns) != len(first.file.columns):
        raise DataError(
            f"{file.file} has {len(file.columns):,} cells in a row, and {first.file.file} has "
            f"{len(first.file.columns):,}.\nGive all files the same columns."
        )
    names = [*first.ends, *filter(None, [first.value])]
    LogDetails.of(file, names).require(names)
    return replace(first, file=file)


def _edge_roles(file: LogFile) -> Table:
    names = _data_columns(file)
    if len(names) < 2:
        raise DataError(
            f"{file.file} has only one column, and an edge needs two nodes.\n"
            "Put a comma, a tab or a space between them in every line."
        )
    source, target = _find(names, SOURCE_NAMES), _find(names, TARGET_NAMES)
    weight = _find(names, WEIGHT_NAMES) if _has_names(file) else next(iter(names[2:]), None)
    if not (source and target):
        source, target, *_ = [name for name in names if name != weight] + names
    others = [name for name in names if name not in (source, target, weight)]
    return Table(file, (source, target), weight, tuple(others))


def _node_roles(file: LogFile) -> Table:
    names = _data_columns(file)
    node = _find(names, ID_NAMES) or names[0]
    others = [name for name in names if name != node]
    node_class = _find(others[::-1], CLASS_NAMES) or next(reversed(others), None)
    return Table(file, (node,), node_class, tuple(name for name in others if name != node_class))


def _data_columns(file: LogFile) -> list[str]:
    """Returns the columns without a dataframe's index, and without any after a last separator."""
    names = [name for name in file.columns if name != PANDAS_INDEX]
    if not isinstance(file, DelimitedFile):
        return names
    if file.has_header and names[0] == "column_1" and len(names) > 2:
        is_edge_list = len(names) <= 4 and not _find(names, CLASS_NAMES)
        if _has_known_names(names) or is_edge_list:
            del names[0]
    if len(names) > 1 and names[-1] == f"column_{len(file.columns)}":
        cells = (node_cells(batch, names[-1]).values for batch in _batches(file, names[-1:]))
        if all(values.null_count == len(values) for values in cells):
            del names[-1]
    return names


def _batches(file: LogFile, names: Sequence[str], max_rows: int = 0) -> Iterator[RawBatch]:
    rows = max_rows or max(1, BATCH_CELLS // max(4, len(file.columns)))
    with closing(read_whole_file(file, names, rows)) as batches:
        yield from batches


def _find(names: Sequence[str], known: Sequence[str]) -> str | None:
    return next((name for name in names if fold(name) in known), None)


def _has_names(file: LogFile) -> bool:
    return not isinstance(file, DelimitedFile) or file.has_header


def _has_known_names(cells: Sequence[str]) -> bool:
    is_edge_header = _find(cells, SOURCE_NAMES) and _find(cells, TARGET_NAMES)
    return bool(is_edge_header or _find(cells[:1], ID_NAMES) or _is_index_and_id(cells))


def _is_index_and_id(cells: Sequence[str]) -> bool:
    return cells[0] in ("", "column_1") and bool(_find(cells[1:2], ID_NAMES))


def _has_guessed_header(file: LogFile) -> bool:
    is_text_header = isinstance(file, DelimitedFile) and file.has_header
    return is_text_header and not _has_known_names(file.columns)


def _first_row(file: LogFile) -> list[str]:
    batch = next(_batches(file, file.columns, max_rows=1), None)
    return [show_cell(column[0]) for column in batch.table.columns] if batch else [""]


def _have_digits_unlike_header(table: Table) -> bool:
    """Returns whether a column's first names all have a digit, and its header has none."""
    batch = next(_batches(table.file, table.ends, SAMPLE_ROWS), None)
    return batch is not None and any(
        not any(map(str.isdigit, name))
        and pc.all(pc.match_substring_regex(node_cells(batch, name).values, "[0-9]")).as_py()
        for name in table.ends
    )


def _without_header(file: LogFile) -> LogFile:
    assert isinstance(file, DelimitedFile)
    settings = FileSettings(
        separator=file.rules.separator.decode(),
        names=tuple(f"column_{number}" for number in range(1, len(file.columns) + 1)),
        encoding=file.encoding,
        comment=file.rules.comment.decode(),
    )
    return recognize(FileProbe(file.file), settings, None)
