"""Finds the columns of the files that hold a graph's edges and nodes, and reads their rows.

Names can stand in the first row as a header or as nodes. Where only words tell the two apart, the
row is a header if its words are not nodes elsewhere.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from clickmill.errors import DataError
from clickmill.jobs.graph_build.files import (
    ID_NAMES,
    ITEM_NAMES,
    USER_NAMES,
    find_ends,
    find_name,
    has_guessed_header,
    has_known_names,
    has_names,
    read_batches,
    with_columns,
    without_header,
)
from clickmill.sources.logs.cells import TEXT, Cells
from clickmill.sources.logs.formats.base import LogFile, RawBatch, fold
from clickmill.sources.logs.formats.delimited import DelimitedFile
from clickmill.sources.problems import quote_value
from clickmill.sources.readers.logs import LogDetails
from clickmill.units import format_columns

WEIGHT_NAMES = "weight", "count"
PANDAS_INDEX = "__index_level_0__"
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
        return read_batches(self.file, [name for name in names if name])

    @property
    def has_doubtful_header(self) -> bool:
        """Returns whether the header was guessed, and its names look like the nodes below them."""
        if not has_guessed_header(self.file):
            return False
        batch = next(read_batches(self.file, self.ends, SAMPLE_ROWS), None)
        return batch is None or not any(
            not any(map(str.isdigit, name))
            and pc.all(pc.match_substring_regex(node_cells(batch, name).values, "[0-9]")).as_py()
            for name in self.ends
        )

    @property
    def joins_two_kinds(self) -> bool:
        """Returns whether the edges are from users to items, whose ids may coincide."""
        return bool(find_name(self.ends, USER_NAMES) and find_name(self.ends, ITEM_NAMES))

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


def edge_table(file: LogFile, is_node: NodeSearch | None, named: Sequence[str]) -> Table:
    """Returns the roles in a file of edges. `is_node` is None if there is no file of nodes."""
    table = _edge_roles(file, named)
    if named:
        return table
    if has_guessed_header(file):
        if (is_node or table.has_any)(table.ends):
            return _edge_roles(without_header(file))
        if not is_node and table.has_doubtful_header:
            raise DataError(
                f"The first row of {file.file} starts with {quote_value(file.columns[0])}, and may "
                'be a header or an edge.\nMake "source" and "target" the names in its header.'
            )
    if has_names(file) and table.others and not find_ends(file.columns):
        raise DataError(
            f"{file.file} has the columns {format_columns(file.columns)}, and their names do not "
            "show which two are the nodes.\nName those with --edge-columns."
        )
    return table


def may_name(edge_file: LogFile, nodes: Collection[str]) -> bool:
    """Returns whether a file of edges has one of these nodes, in a row or in a guessed header."""
    table = _edge_roles(edge_file)
    is_in_header = has_guessed_header(edge_file) and not set(nodes).isdisjoint(table.ends)
    return is_in_header or table.has_any(nodes)


def node_table(file: LogFile, is_node: NodeSearch) -> Table:
    """Returns the roles in a file of nodes."""
    table = _node_roles(file)
    if has_guessed_header(file) and is_node(table.ends):
        return _node_roles(without_header(file))
    return table


def may_have_rows(file: LogFile) -> bool:
    """Returns whether a file has rows, or a single line that was only guessed to be a header."""
    return bool(file.expected_rows) or has_guessed_header(file)


def alike(files: Sequence[LogFile], find_roles: Callable[[LogFile], Table]) -> list[Table]:
    """Returns the roles in files that have the same columns, as the first long one shows them."""
    first = next((file for file in files if file.expected_rows), files[0])
    table = find_roles(first)
    return [table if file is first else _like_first(table, file) for file in files]


def _like_first(first: Table, file: LogFile) -> Table:
    is_named_alike = has_names(file) and not LogDetails.of(file, first.ends).absent(first.ends)
    if isinstance(file, DelimitedFile) and not is_named_alike:
        file = with_columns(file, first.file.columns)
    columns = [set(map(fold, each.columns)) for each in (first.file, file)]
    if columns[0] != columns[1] and not (file.may_omit_columns and columns[1] < columns[0]):
        raise DataError(
            f"{file.file} has the columns {format_columns(file.columns)}, and {first.file.file} "
            f"has {format_columns(first.file.columns)}.\nGive all files the same columns."
        )
    LogDetails.of(file, first.ends).require(first.ends)
    return replace(first, file=file)


def _edge_roles(file: LogFile, named: Sequence[str] = ()) -> Table:
    """Returns the roles that the user has named, or else the likeliest ones."""
    names = [name for name in _data_columns(file) if name != "column_1" or not has_names(file)]
    if named:
        details = LogDetails.of(file, named)
        if absent := details.absent(named):
            raise DataError(
                f"{file.file} has no column {format_columns(absent)}.\n"
                f"In --edge-columns, choose from {format_columns(file.columns)}."
            )
        source, target, *weights = (details.names[name] for name in named)
        return Table(file, (source, target), next(iter(weights), None), ())
    if len(names) < 2:
        raise DataError(
            f"{file.file} has only one column, and an edge needs two nodes.\n"
            "Put exactly one comma, tab or space between them in every line."
        )
    weight = find_name(names, WEIGHT_NAMES) if has_names(file) else next(iter(names[2:]), None)
    ends = find_ends(names) or tuple([name for name in names if name != weight] + names)[:2]
    return Table(file, ends, weight, tuple(n for n in names if n not in (*ends, weight)))


def _node_roles(file: LogFile) -> Table:
    names = _data_columns(file)
    if names[0] == "column_1" and has_known_names(names):
        del names[0]  # It is a dataframe's index.
    node = find_name(names[:1], ID_NAMES) or find_name(names, ID_NAMES) or names[0]
    others = [name for name in names if name != node]
    node_class = (
        find_name(others, ["class"])
        or find_name(others[-1:], ["label", "category"])
        or find_name(others, ["label"])
        or next(reversed(others), None)
    )
    return Table(file, (node,), node_class, tuple(name for name in others if name != node_class))


def _data_columns(file: LogFile) -> list[str]:
    """Returns the columns but not the index of pandas, or one after a last separator."""
    names = [name for name in file.columns if name != PANDAS_INDEX]
    if not isinstance(file, DelimitedFile):
        return names
    if len(names) > 1 and names[-1] == f"column_{len(file.columns)}":
        cells = (node_cells(batch, names[-1]).values for batch in read_batches(file, names[-1:]))
        if all(values.null_count == len(values) for values in cells):
            del names[-1]
    return names
