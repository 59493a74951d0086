"""Fits a new transform to the counts of some days."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import UNSET, UnsetType

from clickmill.errors import DataError
from clickmill.jobs.prepare.encodings import FitPart, Totals, fit_encodings
from clickmill.jobs.prepare.engines.base import Engine, FitRequest
from clickmill.jobs.prepare.recipes import recipe_name
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.jobs.prepare.tasks import FittedColumn
from clickmill.jobs.scan.count import counts_files_of
from clickmill.jobs.scan.day_state import DayState
from clickmill.schema import Schema
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.metadata import (
    FORMAT,
    OLDEST_FORMAT,
    SIDE_TABLES,
    TransformMetadata,
    has_text_vocabulary,
)
from clickmill.transform.rules import Rules
from clickmill.transform.vocabulary import Vocabulary, vocabulary_files
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.manifest import CountedDay


@dataclass(frozen=True)
class CountedRows:
    """Consecutive rows of a fit, such as a day, and the files that hold their counts."""

    rows: int
    """The number of rows."""
    files: list[Path]
    nulls: dict[str, int]
    """The number of missing values in each column."""
    first_nulls: dict[str, int]
    """The row index of each column's first null, if the counts keep first-row indices."""

    @classmethod
    def from_day(cls, day: CountedDay, root: Path) -> "CountedRows":
        """Returns the rows of a whole day. `root` is the workspace's folder."""
        return cls(day.rows, [root / name for name in day.files], day.nulls, day.first_nulls or {})


def fit_transform(
    engine: Engine,
    states: Sequence[DayState],
    settings: PrepareSettings,
    rules: Rules,
    folder: Path,
    key: str,
) -> tuple[TransformMetadata, dict[str, FileFingerprint]]:
    """Fits `rules` to these counted days, and writes the vocabularies to `folder`.

    Returns the transform's metadata, and its files by their names within `folder`. `key` is the
    transform's cache key.
    """
    session = engine.session
    counts_files_of(session, states)  # This raises an error if a day's counts are lost for good.
    days = [state.counted for state in states]
    counted_rows = [CountedRows.from_day(day, session.layout.root) for day in days]
    schema = session.workspace.manifest.schema
    if rules.has_targets and not days[0].labelled:
        raise DataError(
            "The recipe adds target encoding, and the days of the fit have no labels.\n"
            'Prepare days with labels, or remove "target" from the recipe.'
        )
    columns = list(column_fits(counted_rows, rules, schema, folder, engine.work_dir.scratch))
    request = FitRequest(states, columns, settings.min_count, key)
    dense, vocabularies, files = fitted_columns(engine.fit(request), rules, schema, folder)
    files |= copy_side_tables(schema, session.layout.side_tables, folder)
    fold_totals: Totals | UnsetType = UNSET
    if rules.additions:
        parts = [part for state in states for part in state.parts]
        fit_parts = [
            FitPart(path, part.rows, part.first_row)
            for part, path in zip(parts, engine.stager.ensure_staged(parts), strict=True)
        ]
        fold_totals, tables = fit_encodings(
            session, engine.work_dir, fit_parts, rules, schema, folder, key
        )
        files |= tables
    custom_schema = session.workspace.manifest.request.schema
    metadata = TransformMetadata(
        format=OLDEST_FORMAT if custom_schema is UNSET and not rules.additions else FORMAT,
        recipe=recipe_name(settings),
        min_count=settings.min_count,
        max_vocab=settings.max_vocab or None,
        fit_days=[day.name for day in days],
        rows=request.rows,
        synthetic=days[0].synthetic,
        dense=dense,
        categorical=vocabularies,
        files=files,
        rules=rules,
        custom_schema=custom_schema,
        longest_lists={name: max(day.lists[name].longest for day in days) for name in schema.lists}
        or UNSET,
        fold_totals=fold_totals,
        fit_keys=[day.key for day in days] if rules.has_targets else UNSET,
    )
    return metadata, files


def copy_side_tables(schema: Schema, source: Path, folder: Path) -> dict[str, FileFingerprint]:
    """Copies the schema's side tables into a transform's folder, and returns them by name there."""
    names = schema.log.table_files if schema.log else []
    return {
        f"{SIDE_TABLES}/{name}": copy_file(source / name, folder / SIDE_TABLES / name)
        for name in names
    }


def column_fits(
    counted: Sequence[CountedRows], rules: Rules, schema: Schema, folder: Path, scratch: Path
) -> Iterator[ColumnFit]:
    """Yields the work of fitting each column to these rows. Vocabularies will go to `folder`."""
    start_rows = itertools.accumulate((chunk.rows for chunk in counted), initial=0)
    chunks = list(zip(counted, start_rows, strict=False))
    counts_files = [path for chunk in counted for path in chunk.files]
    start_row_by_file = [start_row for chunk, start_row in chunks for _ in chunk.files]
    categorical_columns = [
        column for column in schema.categorical if column not in schema.shared_vocabularies
    ]
    for column in *categorical_columns, *rules.dense:  # The slowest columns start first.
        sharing = [name for name, owner in schema.shared_vocabularies.items() if owner == column]
        first_nulls = (
            start_row + chunk.first_nulls[column]
            for chunk, start_row in chunks
            if column in chunk.first_nulls
        )
        yield ColumnFit(
            column,
            rules.dense.get(column),
            rules.categorical.get(column),
            counts_files,
            start_row_by_file,
            sum(chunk.nulls[name] for chunk in counted for name in (column, *sharing)),
            next(first_nulls, None),
            folder,
            scratch,
            has_text_vocabulary(schema, rules, column),
            sharing,
        )


def fitted_columns(
    task_result: TaskResult, rules: Rules, schema: Schema, folder: Path
) -> tuple[dict[str, Any], dict[str, Vocabulary], dict[str, FileFingerprint]]:
    """Unpacks the result of fitting all columns, whose details have one entry for each column.

    Returns what the dense steps learned, the vocabularies, and the vocabularies' files.
    """
    fitted = {name: FittedColumn.from_json(entry) for name, entry in task_result.details.items()}
    dense = {column: fitted[column].learned for column in rules.dense}
    vocabularies = {}
    files = {}
    for column in rules.with_vocabulary:
        owner = schema.vocabulary_of(column)
        vocabulary = fitted[owner].vocabulary
        assert vocabulary
        vocabularies[column] = vocabulary
        for name in vocabulary_files(owner, has_texts=has_text_vocabulary(schema, rules, owner)):
            files[name] = task_result.files[folder / name]
    return dense, vocabularies, files
