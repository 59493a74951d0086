"""Copies the rows of a user's files of edges and nodes, and says where a bad one is."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.errors import DataError
from clickmill.jobs.graph_build import tables
from clickmill.jobs.graph_build.copies import (
    FEATURES_SCHEMA,
    Copies,
    copy_writer,
    edges_schema,
    nodes_schema,
    task_result,
)
from clickmill.jobs.graph_build.features import FeatureCells
from clickmill.jobs.graph_build.files import open_file
from clickmill.jobs.graph_build.options import GraphBuildOptions
from clickmill.jobs.graph_build.tables import Table, node_cells
from clickmill.jobs.session import Session, Step
from clickmill.models.stored import SplitDay
from clickmill.runtime.tasks import Task, report_progress
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.file_format import RawFile
from clickmill.sources.logs.cells import TEXT, as_mask
from clickmill.sources.logs.formats.base import LogFile, RawBatch
from clickmill.sources.logs.numbers import PLAIN_NUMBER
from clickmill.sources.problems import Problem, quote_value
from clickmill.storage.documents import digest
from clickmill.storage.files import stat_times
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import OUTPUTS
from clickmill.workspace.work_directory import WorkDirectory

FILE_ROWS = 1 << 40
"""The rows of each file are numbered from the next multiple of this."""
MIN_WEIGHT, MAX_WEIGHT = 1e-20, 1e20
"""Sums of weights within these bounds fit in a float32."""
_SKIP_ADVICE = "To leave such rows out, use --bad-rows skip."


class FileSource:
    """A graph that --edges and --nodes name. It is also the `Explainer` of that graph."""

    days: Sequence[SplitDay] = ()
    synthetic = False

    def __init__(self, session: Session[GraphBuildOptions]) -> None:
        options = session.options
        assert options.edges
        self._session = session
        self._skips = options.bad_rows == "skip"
        self._encoding = options.encoding or ""
        self._raw_edges = self._find(options.edges)
        self._raw_nodes = self._find(options.nodes) if options.nodes else []
        identities = [list(map(_identity, each)) for each in (self._raw_edges, self._raw_nodes)]
        self.key = digest(identities, self._skips, self._encoding, options.edge_columns)

    @property
    def columns(self) -> Sequence[str]:
        """Returns the two columns of the edges if their values are nodes of different kinds."""
        [first, *_], node_tables = self._tables
        return first.ends if first.joins_two_kinds and not node_tables else ()

    def copy(self, work_dir: WorkDirectory, key: str) -> Copies:
        """Writes the copies that no earlier run has finished."""
        edge_tables, node_tables = self._tables
        self._describe(edge_tables[0], "weights")
        if node_tables:
            self._describe(node_tables[0], "classes")
        kinds = self.columns
        folder = work_dir.scratch
        edges = [folder / f"edges-{index}.parquet" for index in range(len(edge_tables))]
        nodes, features = folder / "nodes.parquet", folder / "features.parquet"
        tasks = [
            Task(
                partial(_copy_edges, table, index, path, self._skips, bool(kinds)),
                table.file.expected_rows,
            )
            for index, (table, path) in enumerate(zip(edge_tables, edges, strict=True))
        ]
        if node_tables:
            rows = sum(table.file.expected_rows for table in node_tables)
            tasks.append(
                Task(partial(_copy_nodes, node_tables, nodes, features, self._skips), rows)
            )
        steps = [Step(digest(key, "read", index), task) for index, task in enumerate(tasks)]
        results = self._session.perform(work_dir.journal, "read", steps)
        return Copies(
            edges,
            nodes=[nodes] if node_tables else [],
            features=[features] if node_tables else [],
            skipped_rows=sum(result.details for result in results),
            keeps_unlinked_nodes=True,
            kinds=kinds,
        )

    def repeated_node(self, node: str, first_row: int, row: int) -> DataError | None:
        if self._skips:
            return None
        _, node_tables = self._tables
        return DataError(
            f"{_locate(node_tables, row)}: the node {quote_value(node)} is already in "
            f"{_locate(node_tables, first_row)}.\nKeep one row for each node. {_SKIP_ADVICE}"
        )

    def unknown_node(self, node: str, row: int) -> DataError | None:
        if self._skips:
            return None
        return DataError(
            f"{_locate(self._tables[0], row)}: the node {quote_value(node)} is not in "
            f"{self._session.options.nodes}.\nAdd it there, or correct the edge. {_SKIP_ADVICE}"
        )

    def feature_name(self, field: int) -> str:
        table = self._tables[1][0]
        return f"{table.file.file}, column {table.others[field]}"

    @cached_property
    def _tables(self) -> tuple[list[Table], list[Table]]:
        """Returns the tables of the edges, and those of the nodes."""
        edge_files, node_files = self._open(self._raw_edges), self._open(self._raw_nodes)
        nodes: list[Table] = []
        named = self._session.options.edge_columns

        def is_in_edges(names: Collection[str]) -> bool:
            return any(tables.may_name(file, names) for file in edge_files)

        if node_files:
            nodes = tables.alike(node_files, lambda file: tables.node_table(file, is_in_edges))
        is_node = (lambda names: any(each.has_any(names) for each in nodes)) if nodes else None
        return tables.alike(edge_files, lambda file: tables.edge_table(file, is_node, named)), nodes

    def _describe(self, table: Table, values: str) -> None:
        """Says which columns are used, and warns if a row may be lost as a header."""
        progress, file = self._session.progress, table.file
        sentence = f"{file.file} is {file.description}. Its nodes are in {' and '.join(table.ends)}"
        progress.info(
            f"{sentence}, and its {values} in {table.value}." if table.value else f"{sentence}."
        )
        if table.has_doubtful_header:
            progress.warn(
                f"The row of {file.file} that starts with {quote_value(file.columns[0])} is taken "
                "for a header. If it is data, put a header above it."
            )

    def _find(self, name: str) -> list[RawFile]:
        session = self._session
        outputs = [session.layout.root / each for each in OUTPUTS]
        days = DayFinder(session.workspace.manifest.schema, outputs).find([name])
        return [file for day in sorted(days) for file in days[day].raw_files]

    def _open(self, raw_files: Sequence[RawFile]) -> list[LogFile]:
        files = [open_file(raw, self._encoding) for raw in raw_files]
        with_rows = list(filter(tables.may_have_rows, files))
        if files and not with_rows:
            raise DataError(f"{raw_files[0]} is empty: it holds no rows.\nGet it again.")
        return with_rows


def _identity(file: RawFile) -> tuple[str, int, tuple[int, int]]:
    status = file.path.stat()
    return str(file), status.st_size, stat_times(status)


def _locate(files: Sequence[Table], row: int) -> str:
    """Reads a file again to find a row's line, which the copies do not keep."""
    index, row = divmod(row, FILE_ROWS)
    for batch in files[index].batches(files[index].ends):
        if row < len(batch.bad_rows.is_bad):
            return batch.locate(batch.line_of(row))
        row -= len(batch.bad_rows.is_bad)
    return str(files[index].file.file)


def _copy_edges(
    table: Table, file_index: int, path: Path, skips: bool, has_kinds: bool
) -> TaskResult:
    first_row = row_count = skipped = 0
    with copy_writer(path, edges_schema(TEXT)) as append:
        for batch in table.batches([*table.ends, table.value]):
            first_row, row_count = row_count, row_count + len(batch.bad_rows.is_bad)
            rows = file_index * FILE_ROWS + np.arange(first_row, row_count)
            ends = [_node_names(batch, name) for name in table.ends]
            if has_kinds:
                ends = [pc.utf8_replace_slice(each, 0, 0, str(n)) for n, each in enumerate(ends, 1)]
            weights = _weights(batch, table.value) if table.value else np.ones(len(rows))
            is_good = _good_rows(batch, skips)
            append(_filtered([*ends, weights, rows, np.ones(len(rows), np.int64)], is_good))
            skipped += int(np.count_nonzero(~is_good))
            report_progress(row_count, min(1, row_count / table.file.expected_rows))
    return task_result([path], skipped)


def _copy_nodes(files: Sequence[Table], path: Path, features_path: Path, skips: bool) -> TaskResult:
    """Reads the files twice if they have features, since only all rows show which are flags."""
    fields = files[0].others
    has_flags = np.ones(len(fields), np.bool_)
    for table in files if fields else ():
        for batch in table.batches(fields):
            has_flags &= FeatureCells(batch, fields).flag_columns(~batch.bad_rows.is_bad)
            report_progress(0, 0)
    skipped = 0
    with (
        copy_writer(path, nodes_schema(TEXT)) as add_nodes,
        copy_writer(features_path, FEATURES_SCHEMA) as add_features,
    ):
        for file_index, table in enumerate(files):
            row_count = 0
            for batch in table.batches([*table.ends, table.value, *fields]):
                first_row, row_count = row_count, row_count + len(batch.bad_rows.is_bad)
                rows = file_index * FILE_ROWS + np.arange(first_row, row_count)
                names, classes = _node_names(batch, table.ends[0]), pa.nulls(len(rows), TEXT)
                columns = classes
                if table.value:
                    cells = node_cells(batch, table.value)
                    classes = cells.expand(cells.values)
                if fields:
                    owners, field_numbers, words = FeatureCells(batch, fields).features(has_flags)
                    add_features([rows[owners], field_numbers.astype(np.int32), words])
                is_good = _good_rows(batch, skips)
                add_nodes(_filtered([names, names, columns, classes, rows], is_good))
                skipped += int(np.count_nonzero(~is_good))
                report_progress(row_count, min(1, row_count / table.file.expected_rows))
    return task_result([path, features_path], skipped)


def _node_names(batch: RawBatch, column: str) -> pa.Array:
    cells = node_cells(batch, column)
    cells.reject_missing(cells.values, "Name a node there, with only one separator before it.")
    return cells.expand(cells.values)


def _weights(batch: RawBatch, column: str) -> Array:
    """Returns each edge's weight. An empty cell gives 1."""
    cells = node_cells(batch, column)
    texts = pc.replace_substring_regex(cells.values.fill_null("1"), r"^(\d+),(\d\d?)$", r"\1.\2")
    is_number = as_mask(pc.match_substring_regex(texts, PLAIN_NUMBER))
    numbers = pc.if_else(is_number, texts, pa.scalar("0", TEXT)).cast(pa.float64()).to_numpy()
    is_valid = (numbers >= MIN_WEIGHT) & (numbers <= MAX_WEIGHT)
    remedy = "If the column is not a weight, name only the two others with --edge-columns."
    cells.reject(~is_valid, "is not a weight above 0", remedy)
    return np.asarray(np.append(1, numbers)[cells.indices])


def _good_rows(batch: RawBatch, skips: bool) -> Array:
    """Returns a mask of the rows to keep, or raises at a bad row unless those are skipped."""
    bad_rows = batch.bad_rows
    if bad_rows.is_bad.any() and not skips:
        row = int(bad_rows.is_bad.argmax())
        raise _for_graphs(bad_rows.problem(row)).to_error(batch.locate(batch.line_of(row)))
    return ~bad_rows.is_bad


def _for_graphs(problem: Problem) -> Problem:
    """Replaces the remedies that need a schema or an option of the commands for logs."""
    if "encoding" in problem.remedy:
        return Problem(problem.column, problem.reason, "Name the encoding with --encoding.")
    if "schema" in problem.remedy or "--pad-short-rows" in problem.remedy:
        return Problem(problem.column, problem.reason, "Correct it.")
    return problem


def _filtered(columns: Sequence[Array | pa.Array], is_good: Array) -> list[pa.Array]:
    arrays = [pa.array(each) if isinstance(each, np.ndarray) else each for each in columns]
    return arrays if is_good.all() else [each.filter(is_good) for each in arrays]
