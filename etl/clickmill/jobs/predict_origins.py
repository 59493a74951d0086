"""Lets `predict` score a workspace's prepared files with a model that has another Transform.

Such a model is the usual one, since `train` fits the recipe again on the training rows alone.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.division import day_key
from clickmill.jobs.prepared import DAY_RESULT
from clickmill.jobs.refit_parts import Decoding, raw_sources
from clickmill.jobs.refit_tasks import DecodedPart
from clickmill.jobs.session import Session
from clickmill.jobs.survey import Source
from clickmill.models.stored import Model
from clickmill.remote.urls import Place
from clickmill.sources.day import Day
from clickmill.storage.documents import digest
from clickmill.storage.files import intact
from clickmill.transform.description import Description, read_description
from clickmill.workspace.layout import TRANSFORM, Layout
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import Workspace
from clickmill.workspace.worksite import Worksite

Origin = list[DecodedPart] | Source
"""What is scored in a prepared day's place: its decoded files, or else its raw files."""


@dataclass(frozen=True)
class _PreparedFile:
    path: Path
    counted: CountedDay
    rows: int


_Files = Mapping[Day, Sequence[_PreparedFile]]


def find_origins(
    session: Session, model: Model, days: Sequence[Day], scratch: Path
) -> Mapping[Day, Origin]:
    """Returns where the raw values of each day can be had. No workspace is changed."""
    first, layout = days[0].files[0], session.layout
    if isinstance(first, Path) and Layout(first.absolute().parent.parent).manifest.is_file():
        layout = Layout(first.absolute().parent.parent)  # This need not be --base-dir.
    with closing(Workspace(layout, read_only=True)) as workspace:
        result = workspace.manifest.results.get(TRANSFORM)
        if not result or not workspace.current(TRANSFORM, result.key):
            raise _another_fit(first, model)
        fit = read_description(layout.root / TRANSFORM)
        own = _own_files(workspace, fit, [path for day in days for path in day.files])
        if others := [path for day in days for path in day.files if path not in own]:
            raise _another_fit(others[0], model)
        session = Session(workspace, session.runtime, session.progress, session.options)
        files = {day: [own[path] for path in day.files] for day in days}
        origins = _decoded(session, model, fit, files, scratch) or _raw_days(session, files)
    if not origins:
        raise _another_fit(first, model)
    return origins


def _another_fit(path: Place, model: Model) -> DataError:
    return DataError(
        f"{path} was prepared by another fit than the model in {model.folder}, so its ids "
        "mean other values.\nGive the raw logs, which the model's own Transform prepares."
    )


def _own_files(
    workspace: Workspace, fit: Description, places: Sequence[Place]
) -> dict[Place, _PreparedFile]:
    """Returns those of the files that the workspace wrote, or that are copies of such files."""
    stamps, contents, fingerprint = {}, {}, fit.fingerprint
    for day in workspace.manifest.counted:
        result = workspace.manifest.results.get(DAY_RESULT + day.name)
        if result and result.key == day_key(day, fingerprint, result.details["folder"]):
            for name, rows in result.details["rows"].items():
                stamps[Path(name).name], contents[Path(name).name] = result.files[name], (day, rows)
    paths = [place for place in places if isinstance(place, Path) and place.name in stamps]
    whole = intact({path: stamps[path.name] for path in paths})
    return {path: _PreparedFile(path, *contents[path.name]) for path in whole}


def _decoded(
    session: Session, model: Model, fit: Description, files: _Files, scratch: Path
) -> dict[Day, list[DecodedPart]] | None:
    """Returns None if the files have lost something that the model's Transform needs."""
    every_file = [file for some in files.values() for file in some]
    days = list({file.counted.name: file.counted for file in every_file}.values())
    if any(len(session.workspace.intact(day.files)) < len(day.files) for day in days):
        return None
    session.runtime.capacity(max(file.rows for file in every_file))
    site = Worksite(digest(fit.fingerprint, [day.key for day in days]), Layout(scratch), None)
    decoding = Decoding(session, site, fit, days)
    if not decoding.suits(model.fit, model.folder / TRANSFORM):
        return None
    return {
        day: [DecodedPart(day.name, f.rows, f.path, fit.columns, decoding.decoders) for f in some]
        for day, some in files.items()
    }


def _raw_days(session: Session, files: _Files) -> dict[Day, Source] | None:
    """Returns None unless each day's files have exactly the rows of a raw day that is there."""
    sources = raw_sources(session, [some[0].counted for some in files.values()])
    for some in files.values():
        counted = some[0].counted
        is_whole = [file.counted for file in some] == [counted] * sum(map(len, counted.parts))
        if not is_whole or counted.rejected or counted.name not in sources:
            return None
    return {day: sources[some[0].counted.name] for day, some in files.items()}
