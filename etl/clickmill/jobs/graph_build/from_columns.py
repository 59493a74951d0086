"""Copies the clicks on two category columns of the prepared rows as edges, and their values."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.errors import DataError, UsageError
from clickmill.jobs.graph_build.copies import (
    Copies,
    copy_writer,
    edges_schema,
    nodes_schema,
    task_result,
)
from clickmill.jobs.graph_build.options import GraphBuildOptions
from clickmill.jobs.holdout.learned_days import describe_days
from clickmill.jobs.holdout.split import PreparedDayCounts, days_for_testing, table_of_days
from clickmill.jobs.prepared_rows import find_prepared_rows
from clickmill.jobs.session import Session, Step
from clickmill.runtime.tasks import Task
from clickmill.sources.discovery.names import select_days
from clickmill.sources.logs.cells import TEXT
from clickmill.sources.logs.formats.base import match_columns
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.documents import digest
from clickmill.transform.metadata import TransformMetadata
from clickmill.units import format_columns
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.work_directory import WorkDirectory

BATCH_ROWS = 1 << 20
ID_BITS = 32
"""A node's key is the index of its vocabulary, above this many bits for its id."""


class ColumnSource:
    """A graph that --from-columns names. Rare and missing values are no nodes, and so no fault."""

    def __init__(self, session: Session[GraphBuildOptions]) -> None:
        self._session = session
        self._prepared = prepared = find_prepared_rows(session)
        if not prepared.has_labels:
            raise DataError("The prepared rows have no labels.\nPrepare days that have clicks.")
        self.columns = _category_columns(prepared.fit, session.options.from_columns)
        all_days = list(prepared.table.rows_by_day)
        if session.options.days is None:
            names = [day for day in all_days if day in prepared.fit.fit_days] or all_days
            names = [day for day in names if day not in days_for_testing(names)]
        else:
            names = select_days(session.options.days, all_days)
        described = describe_days(prepared, PreparedDayCounts(session.workspace, prepared))
        self.days = [described[name] for name in names]
        self.synthetic = prepared.table.synthetic
        self.key = digest(self.columns, self.days, [prepared.day_keys[name] for name in names])

    def copy(self, work_dir: WorkDirectory, key: str) -> Copies:
        """Writes the copies that no earlier run has finished."""
        fit, folder = self._prepared.fit, work_dir.scratch
        vocabularies = [fit.vocabulary_files(name).table for name in self.columns]
        sides = [vocabularies.index(each) for each in vocabularies]  # Columns may share one.
        files = table_of_days(self._prepared.table, [day.name for day in self.days]).files
        edges = [folder / f"edges-{index}.parquet" for index in range(len(files))]
        names = [*self.columns, fit.schema.label]
        tasks = [
            Task(partial(_copy_clicks, file.path, names, sides, path), file.rows, file.rows)
            for file, path in zip(files, edges, strict=True)
        ]
        nodes = [folder / f"nodes-{side}.parquet" for side in sorted(set(sides))]
        for side, path in enumerate(nodes):
            vocabulary = self._session.layout.root / TRANSFORM / vocabularies[side]
            tasks.append(Task(partial(_copy_values, vocabulary, self.columns[side], side, path)))
        steps = [Step(digest(key, "read", index), task) for index, task in enumerate(tasks)]
        self._session.perform(work_dir.journal, "read", steps)
        return Copies(edges, nodes, features=[], skipped_rows=0, keeps_unlinked_nodes=False)

    def repeated_node(self, node: str, first_row: int, row: int) -> None:
        return None

    def unknown_node(self, node: str, row: int) -> None:
        return None

    def feature_name(self, field: int) -> str:
        raise AssertionError("The values of a column have no features.")


def _category_columns(fit: TransformMetadata, names: Sequence[str]) -> list[str]:
    usable = [
        column.name
        for column in fit.columns
        if column.name in fit.categorical
        and column.name in fit.schema.categorical
        and not column.max_items
    ]
    matches = match_columns(names, usable, "The workspace")
    for name in names:
        if name not in matches:
            raise UsageError(
                f"--from-columns needs categories that have a vocabulary and are not lists, and "
                f"{name} is not one.\n"
                + (f"Choose from {format_columns(usable)}." if usable else "Use another --recipe.")
            )
    if len(set(matches.values())) < len(names):
        raise UsageError("--from-columns must be two different columns, such as user,item.")
    return [matches[name] for name in names]


def _copy_clicks(
    source: Path, names: Sequence[str], sides: Sequence[int], path: Path
) -> TaskResult:
    """Writes each batch's distinct pairs of ids in clicked rows, with the number of those rows."""
    with open_parquet(source) as file, copy_writer(path, edges_schema(pa.int64())) as append:
        for batch in file.iter_batches(BATCH_ROWS, columns=list(names), use_threads=False):
            first, second, labels = (
                batch[name].fill_null(-1).to_numpy().view(np.uint32) for name in names
            )
            is_click = labels == 1
            pairs = first[is_click].astype(np.uint64) << ID_BITS | second[is_click]
            pairs, counts = np.unique(pairs, return_counts=True)
            ids = np.divmod(pairs, 1 << ID_BITS)
            keys = [
                side << ID_BITS | each.view(np.int64) for side, each in zip(sides, ids, strict=True)
            ]
            append([*keys, counts.astype(np.float64), np.zeros_like(counts), counts])
    return task_result([path])


def _copy_values(vocabulary: Path, column: str, side: int, path: Path) -> TaskResult:
    with open_parquet(vocabulary) as file, copy_writer(path, nodes_schema(pa.int64())) as append:
        for batch in file.iter_batches(BATCH_ROWS, columns=["id", "value"], use_threads=False):
            keys = side << ID_BITS | batch["id"].to_numpy().astype(np.int64)
            columns, classes = (
                pa.repeat(pa.scalar(each, TEXT), len(keys)) for each in (column, None)
            )
            append([keys, batch["value"].cast(TEXT), columns, classes, keys])
    return task_result([path])
