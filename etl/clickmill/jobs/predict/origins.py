"""Lets `predict` score a workspace's prepared files with a model that has another Transform.

Such a model is the usual one, since `train` fits the recipe again on the training rows alone.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.holdout.refit_parts import Decoding, raw_sources
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.holdout.split import day_key
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.models.stored import Model
from clickmill.prepared.days import DAY_RESULT
from clickmill.storage.documents import digest
from clickmill.storage.files import find_intact_files
from clickmill.storage.remote.urls import Location
from clickmill.transform.metadata import TransformMetadata, read_metadata
from clickmill.workspace.layout import TRANSFORM, Layout
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import Workspace
from clickmill.workspace.work_directory import WorkDirectory

Origin = DecodedPart | DayState
"""What is scored instead of prepared rows: a decoded file, or the raw files of a whole day."""


@dataclass(frozen=True)
class _PreparedFile:
    path: Path
    day: CountedDay
    number: int
    """Its place among the day's files."""
    rows: int


def find_origins(
    session: Session, model: Model, places: Sequence[Location], scratch: Path
) -> Sequence[Origin]:
    """Returns where the files' raw values can be had, in their order. No workspace is changed."""
    first, layout = places[0], session.layout
    if isinstance(first, Path) and Layout(first.absolute().parent.parent).manifest.is_file():
        layout = Layout(first.absolute().parent.parent)  # This need not be --base-dir.
    with closing(Workspace(layout, read_only=True)) as workspace:
        if not workspace.is_intact(TRANSFORM):
            raise _another_fit(first, model)
        fit = read_metadata(layout.root / TRANSFORM)
        own = _own_files(workspace, fit, places)
        if others := [place for place in places if place not in own]:
            raise _another_fit(others[0], model)
        session = Session(workspace, session.runtime, session.progress, session.options)
        files = [own[place] for place in places]
        origins = _decoded(session, model, fit, files, scratch) or _raw_days(session, files)
    if not origins:
        raise _another_fit(first, model)
    return origins


def _another_fit(path: Location, model: Model) -> DataError:
    return DataError(
        f"{path} was prepared by another fit than the model in {model.folder}, so its ids "
        "mean other values.\nGive the raw logs, which the model's own Transform prepares."
    )


def _own_files(
    workspace: Workspace, fit: TransformMetadata, places: Sequence[Location]
) -> dict[Location, _PreparedFile]:
    """Returns those of the files that the workspace wrote, or that are copies of such files."""
    written, fingerprint = {}, fit.fingerprint
    for day in workspace.manifest.counted:
        result = workspace.manifest.results.get(DAY_RESULT + day.name)
        if result and result.key == day_key(day, fingerprint, result.details["folder"]):
            for number, (name, rows) in enumerate(sorted(result.details["rows"].items())):
                written[Path(name).name] = result.files[name], (day, number, rows)
    paths = [place for place in places if isinstance(place, Path) and place.name in written]
    whole = find_intact_files({path: written[path.name][0] for path in paths})
    return {path: _PreparedFile(path, *written[path.name][1]) for path in whole}


def _decoded(
    session: Session,
    model: Model,
    fit: TransformMetadata,
    files: Sequence[_PreparedFile],
    scratch: Path,
) -> list[DecodedPart] | None:
    """Returns None if the files have lost something that the model's Transform needs."""
    days = list({file.day.name: file.day for file in files}.values())
    if any(len(session.workspace.intact_files(day.files)) < len(day.files) for day in days):
        return None
    session.runtime.capacity(max(file.rows for file in files))
    work_dir = WorkDirectory(
        digest(fit.fingerprint, [day.key for day in days]), Layout(scratch), None
    )
    decoding = Decoding(session, work_dir, fit, days)
    if not decoding.suits(model.transform_metadata, model.folder / TRANSFORM):
        return None
    return [
        DecodedPart(f.day.name, f.rows, f.path, fit.columns, decoding.decoders, fit.schema)
        for f in files
    ]


def _raw_days(session: Session, files: Sequence[_PreparedFile]) -> list[DayState] | None:
    """Returns None unless the files have exactly the rows of raw days that are still there."""
    days = [file.day for file in files if file.number == 0]
    whole = [(day.name, number) for day in days for number in range(sum(map(len, day.parts)))]
    if whole != [(file.day.name, file.number) for file in files]:
        return None
    sources = raw_sources(session, days)
    if any(day.rejected or day.name not in sources for day in days):
        return None
    return [sources[day.name] for day in days]
