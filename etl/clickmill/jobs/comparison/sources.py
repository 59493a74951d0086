"""Decides where the rows of each compared day are read from.

The prepared files are the fastest, but only serve models of the very transform that wrote them. The
raw files serve all models. Without those, Criteo's prepared files can often be decoded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.comparison.batches import PreparedFile, RawSplit, Source
from clickmill.jobs.comparison.columns import Kind, RowColumn
from clickmill.jobs.comparison.day_rows import WorkspaceDays
from clickmill.jobs.holdout.refit import kept_copy_of_day
from clickmill.jobs.holdout.refit_parts import days_with_raw_files
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.holdout.split import table_of_days
from clickmill.jobs.predict.origins import find_origins
from clickmill.jobs.row_output.chunks import PART_ROWS
from clickmill.jobs.row_output.files import parquet_metadata
from clickmill.jobs.row_output.prepared_inputs import TRANSFORM_KEY, transform_fingerprints
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.models.stored import Model
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day, check_decompressed_copies
from clickmill.sources.input_splits import cut_day
from clickmill.sources.parquet.files import open_parquet
from clickmill.sources.reading import ReadSettings
from clickmill.storage.remote.urls import Location


@dataclass(frozen=True)
class DayPiece:
    """A source of some consecutive rows of a day."""

    source: Source
    rows: int
    """The number of rows. For a day that the workspace has not counted, it is an estimate."""


@dataclass(frozen=True)
class SourceChooser:
    """The needs of one comparison, from which it follows how each day can be read."""

    session: Session
    models: Sequence[Model]
    columns: Sequence[RowColumn]
    scratch_folder: Path

    def of_workspace_day(self, workspace: WorkspaceDays, name: str) -> list[DayPiece]:
        """Returns the sources of a prepared day, in row order."""
        self._check_schemas(workspace.prepared.fit.schema)
        files = [file.path for file in table_of_days(workspace.prepared.table, [name]).files]
        # Within its fit, a prepared row has a target from the other folds, unlike a served row.
        has_folds = any(model.transform_metadata.fit_keys for model in self.models)
        if self._takes_as_prepared(files) and not has_folds:
            return _prepared_pieces(files)
        counted = workspace.counts.counted.get(name)
        state = days_with_raw_files(self.session, [counted]).get(name) if counted else None
        if state and (self._needs_raw_values or isinstance(state.day.location, Path)):
            return _raw_pieces(state)
        for copy in files, kept_copy_of_day(self.session.workspace, workspace.prepared, name):
            if self._takes_as_prepared(copy):
                return _prepared_pieces(copy)
        try:
            return self._traced_pieces(files)
        except DataError:
            if state:
                return _raw_pieces(state)
            consumer = self._needs_raw_values or "a model with another transform"
            raise DataError(
                f"The raw files of {name} are gone or have changed, and the prepared rows do not "
                f"keep all the values that {consumer} needs.\nPut the raw files back, or name "
                "their new location with `clickmill prepare INPUT`."
            ) from None

    def of_input_day(self, day: Day, reading: ReadSettings) -> list[DayPiece]:
        """Returns the sources of a day that --input names, which the first model's schema reads."""
        schema = self.models[0].transform_metadata.schema
        self._check_schemas(schema)
        if transform_fingerprints(day):
            if self._takes_as_prepared(day.files):
                return _prepared_pieces(day.files)
            return self._traced_pieces(day.files)
        check_decompressed_copies(day)
        splits = cut_day(day, PART_ROWS, schema, self.models[0].side_tables)
        if not all(split.labelled for split in splits if split.expected_rows):
            raise _unlabelled_error(day)
        return [DayPiece(RawSplit(split, reading), split.expected_rows) for split in splits]

    @property
    def _needs_raw_values(self) -> str | None:
        """Returns the name of a column whose values the prepared rows have lost, if any."""
        return next((each.name for each in self.columns if each.kind is not Kind.CARRIED), None)

    def _takes_as_prepared(self, files: Sequence[Location]) -> bool:
        if self._needs_raw_values:
            return False
        fingerprints = {parquet_metadata(file).get(TRANSFORM_KEY) for file in files}
        return all(fingerprints == {model.metadata.transform.encode()} for model in self.models)

    def _traced_pieces(self, files: Sequence[Location]) -> list[DayPiece]:
        """Returns sources of the raw values of prepared files, or raises a DataError."""
        if name := self._needs_raw_values:
            raise DataError(
                f"{files[0]} is prepared already, so it lacks the raw values of {name}.\n"
                "Give the raw logs, or name the day with --days."
            )
        pieces = []
        for model in {model.metadata.transform: model for model in self.models}.values():
            origins = find_origins(self.session, model, files, self.scratch_folder)
            if states := [origin for origin in origins if isinstance(origin, DayState)]:
                return [piece for state in states for piece in _raw_pieces(state)]
            parts = [origin for origin in origins if isinstance(origin, DecodedPart)]
            for part in parts:
                if part.schema.label_column not in part.columns:
                    raise _unlabelled_error(part.path)
            pieces = [DayPiece(part, part.rows) for part in parts]
        return pieces

    def _check_schemas(self, schema: Schema) -> None:
        """Raises unless one reader serves all models. Users' schemas may differ from each other."""
        for model in self.models:
            own = model.transform_metadata.schema
            if own != schema and not (own.log and schema.log):
                raise DataError(
                    f"The model in {model.folder} takes {own.describe_features()}, and these rows "
                    f"are read as {schema.describe_features()}.\nEvaluate it on rows of its own."
                )


def _prepared_pieces(files: Sequence[Location]) -> list[DayPiece]:
    pieces = []
    for path in files:
        with open_parquet(path) as file:
            pieces.append(DayPiece(PreparedFile(path), file.metadata.num_rows))
    return pieces


def _unlabelled_error(source: object) -> DataError:
    return DataError(
        f"{source} has no labels, so scores cannot be judged on it.\n"
        "Give labelled rows, or score these with `clickmill predict`."
    )


def _raw_pieces(state: DayState) -> list[DayPiece]:
    if not state.labelled:
        raise _unlabelled_error(state.day)
    return [
        DayPiece(RawSplit(split, state.reading), sum(part_rows))
        for split, part_rows in zip(state.splits, state.counted.parts, strict=True)
    ]
