"""Lets `predict` score a workspace's prepared files with a model that has another transform.

This is the usual case, since `train` fits the recipe again on the training rows alone. The files'
ids mean nothing to such a model, so it needs the raw values. They are decoded from the prepared
files where that loses nothing, and otherwise read from the raw files again.

That holds for another generation of the model's own transform too. An earlier one has written the
rare id for some values that the model knows, and a later one has ids beyond the model's tables.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.holdout.refit_parts import DayDecoders, days_with_raw_files
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.models.stored import Model
from clickmill.prepared.days import DAY_RESULT, generation_of
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint, find_intact_files
from clickmill.storage.remote.urls import Location
from clickmill.transform.decoding import can_be_decoded
from clickmill.transform.metadata import TransformMetadata, read_metadata
from clickmill.workspace.details import DayDetails
from clickmill.workspace.layout import TRANSFORM, Layout
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import Workspace
from clickmill.workspace.work_directory import WorkDirectory

Origin = DecodedPart | DayState
"""A source of raw values: one prepared file to decode, or the raw files of a whole day."""


@dataclass(frozen=True)
class _PreparedPart:
    """A prepared file, with what the workspace's manifest records about it."""

    path: Path
    fingerprint: FileFingerprint
    day: CountedDay
    index: int
    """The file's index among the files of its day."""
    rows: int


def find_origins(
    session: Session, model: Model, files: Sequence[Location], scratch_folder: Path
) -> Sequence[Origin]:
    """Returns the sources of the files' raw values, in order, or raises a DataError if it cannot.

    No workspace is changed. Temporary files go to `scratch_folder`.
    """
    layout = _layout_around(files[0]) or session.layout
    with closing(Workspace(layout, read_only=True)) as workspace:
        if not workspace.is_intact(TRANSFORM):
            raise _other_transform_error(files[0], model)
        transform = read_metadata(layout.root / TRANSFORM)
        parts_by_file = _identify_parts(workspace, transform, files)
        for file in files:
            if file not in parts_by_file:
                raise _other_transform_error(file, model)
        parts = [parts_by_file[file] for file in files]
        owner_session = Session(workspace, session.runtime, session.progress, session.options)
        if decoded := _decoded_parts(owner_session, model, transform, parts, scratch_folder):
            return decoded
        if raw_days := _raw_days(owner_session, parts):
            return raw_days
    raise _other_transform_error(files[0], model)


def _layout_around(file: Location) -> Layout | None:
    """Returns the workspace that a prepared file is in, if any. It need not be --base-dir."""
    if not isinstance(file, Path):
        return None
    layout = Layout(file.absolute().parent.parent)
    return layout if layout.manifest.is_file() else None


def _other_transform_error(file: Location, model: Model) -> DataError:
    return DataError(
        f"{file} was prepared by another fit than the model in {model.folder}, so its ids "
        "mean other values.\nGive the raw logs, which the model's own Transform prepares."
    )


def _identify_parts(
    workspace: Workspace, transform: TransformMetadata, files: Sequence[Location]
) -> dict[Location, _PreparedPart]:
    """Returns those of the files that this transform prepared, or that are copies of such files."""
    parts_by_name = {part.path.name: part for part in _recorded_parts(workspace, transform)}
    candidates = {
        file: parts_by_name[file.name]
        for file in files
        if isinstance(file, Path) and file.name in parts_by_name
    }
    intact = find_intact_files({path: part.fingerprint for path, part in candidates.items()})
    return {path: replace(candidates[path], path=path) for path in intact}


def _recorded_parts(workspace: Workspace, transform: TransformMetadata) -> list[_PreparedPart]:
    """Returns the files that the workspace has prepared with any generation of this transform."""
    parts = []
    for day in workspace.manifest.counted:
        if not generation_of(day, workspace.manifest.results, transform.lineage):
            continue
        result = workspace.manifest.results[DAY_RESULT + day.name]
        details = DayDetails.from_result(result)
        for index, (name, rows) in enumerate(sorted(details.rows.items())):
            parts.append(_PreparedPart(workspace.root / name, result.files[name], day, index, rows))
    return parts


def _decoded_parts(
    session: Session,
    model: Model,
    transform: TransformMetadata,
    parts: Sequence[_PreparedPart],
    scratch_folder: Path,
) -> list[DecodedPart] | None:
    """Returns the parts ready to decode, or None if they lost detail that the model needs.

    Decoding uses the days' counts, so the result is also None if any of those is damaged.
    """
    if not (can_be_decoded(transform) and can_be_decoded(model.transform_metadata)):
        return None
    days = list({part.day.name: part.day for part in parts}.values())
    if any(len(session.workspace.intact_files(day.files)) < len(day.files) for day in days):
        return None
    session.runtime.capacity(max(part.rows for part in parts))
    key = digest(transform.fingerprint, [day.key for day in days])
    work_dir = WorkDirectory(key, Layout(scratch_folder), None)
    decoding = DayDecoders(session, work_dir, transform, days)
    if not decoding.is_exact_for(model.transform_metadata, model.folder / TRANSFORM):
        return None
    with_label = [transform.schema.label_column, *transform.columns]
    return [
        DecodedPart(
            part.day.name,
            part.rows,
            part.path,
            with_label if part.day.labelled else transform.columns,
            decoding.by_day[part.day.name],
            transform.schema,
        )
        for part in parts
    ]


def _raw_days(session: Session, parts: Sequence[_PreparedPart]) -> list[DayState] | None:
    """Returns the raw days that hold exactly the parts' rows, or None if there are no such days.

    The parts must be whole days in order, without rejected rows, whose raw files still exist.
    """
    log = session.workspace.manifest.schema.log
    if log and log.where:  # The raw days have more rows than the parts.
        return None
    days = [part.day for part in parts if part.index == 0]
    parts_of_whole_days = []
    for day in days:
        part_count = sum(len(split_parts) for split_parts in day.parts)
        parts_of_whole_days += [(day.name, index) for index in range(part_count)]
    if parts_of_whole_days != [(part.day.name, part.index) for part in parts]:
        return None
    states_by_day = days_with_raw_files(session, days)
    if any(day.rejected or day.name not in states_by_day for day in days):
        return None
    return [states_by_day[day.name] for day in days]
