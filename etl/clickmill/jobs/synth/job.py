"""Runs `synth`: writes the synthetic days that are missing, and moves them into crit_orig/."""

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.destination import STAGING_FOLDER
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.scan.inputs import make_day_finder
from clickmill.jobs.session import Session, Step
from clickmill.jobs.synth import tasks
from clickmill.jobs.synth.files import SyntheticFile, files_of_day
from clickmill.jobs.synth.options import SynthOptions
from clickmill.jobs.synth.result import SynthResult
from clickmill.runtime.tasks import Task
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import day_numbers
from clickmill.sources.synthetic_marker import (
    FORMAT,
    SyntheticMarker,
    head_checksum,
    marker_path,
    read_marker,
)
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files, flush_to_disk, write_file
from clickmill.workspace.layout import RAW
from clickmill.workspace.work_directory import WorkDirectory

JOB_NAME = "synth"


@dataclass(frozen=True)
class _RequestedDay:
    """A day that the options ask for."""

    name: str
    key: str
    """A digest of the settings that generate the day."""
    files: list[SyntheticFile]
    staging_dir: Path


def execute(invocation: Invocation[SynthOptions]) -> SynthResult:
    """Writes the synthetic days that crit_orig/ does not hold yet."""
    options = invocation.options
    with open_session(invocation) as session:
        folder = session.layout.root / RAW
        existing_days = make_day_finder(session).days_in(folder)
        markers = _read_markers(session, existing_days)
        requested_days = _requested_days(options, folder)
        days_to_write = _days_to_write(requested_days, existing_days, markers)

        with session.job(JOB_NAME) as work_dir:
            fingerprints = _stage_days(session, work_dir, days_to_write)
            for day in days_to_write:
                if day.name in existing_days:
                    _delete_day(existing_days[day.name])
                _commit_day(day, fingerprints, folder)
            shutil.rmtree(folder / STAGING_FOLDER, ignore_errors=True)

        return SynthResult(
            rows=options.rows * len(requested_days),
            days=tuple(day.name for day in requested_days),
            folder=folder,
            format=options.format,
            seed=options.seed,
            synthetic=True,
            reused=not days_to_write,
            seconds=session.seconds[JOB_NAME],
        )


def _read_markers(session: Session, existing_days: Mapping[str, Day]) -> dict[str, SyntheticMarker]:
    """Returns the marker of each existing day. It raises an error if any known day is real."""
    markers = {}
    real_days = []
    for name, day in existing_days.items():
        if marker := read_marker(day):
            markers[name] = marker
        else:
            real_days.append(name)
    real_days += [day.name for day in session.workspace.manifest.counted if not day.synthetic]
    if real_days:
        raise WorkspaceError(
            f"{session.layout.root} has the real day {real_days[0]}, and synthetic days are never "
            "mixed with real ones.\nUse another --base-dir."
        )
    return markers


def _requested_days(options: SynthOptions, folder: Path) -> list[_RequestedDay]:
    days = []
    for number in day_numbers(options.days):
        key = documents.digest(FORMAT, number, options.rows, options.format, options.seed)
        files = files_of_day(number, options.rows, options.format, options.seed)
        # Days are staged inside crit_orig/, because that may be a link to another filesystem.
        days.append(_RequestedDay(f"day_{number}", key, files, folder / STAGING_FOLDER / key))
    return days


def _days_to_write(
    requested_days: Sequence[_RequestedDay],
    existing_days: Mapping[str, Day],
    markers: Mapping[str, SyntheticMarker],
) -> list[_RequestedDay]:
    """Returns the days that are absent, are incomplete, or were written with other settings."""
    days = []
    for day in requested_days:
        if day.name in existing_days:
            existing = existing_days[day.name]
            marker = markers[day.name]
            _refuse_if_edited(existing, marker)
            if marker.key == day.key and len(existing.files) == len(marker.files):
                continue
        days.append(day)
    return days


def _refuse_if_edited(day: Day, marker: SyntheticMarker) -> None:
    """Raises an error if the day has a file that its marker does not list, or that has changed."""
    expected = {path: marker.files[path.name] for path in day.files if path.name in marker.files}
    if edited := set(day.files) - find_intact_files(expected).keys():
        raise WorkspaceError(
            f"Will not overwrite {min(edited, key=str)}: `clickmill synth` did not write it, or "
            "it has changed since.\nDelete it, and run the command again."
        )


def _stage_days(
    session: Session, work_dir: WorkDirectory, days: Sequence[_RequestedDay]
) -> dict[Path, FileFingerprint]:
    """Writes each file in its day's staging folder, and returns the fingerprints of all."""
    steps = []
    for day in days:
        for file in day.files:
            task = Task(partial(tasks.synthesize, file, day.staging_dir / file.name), file.rows)
            steps.append(Step(documents.digest(day.key, file.name), task))
    fingerprints: dict[Path, FileFingerprint] = {}
    for task_result in session.perform(work_dir.journal, JOB_NAME, steps):
        fingerprints.update(task_result.files)
    return fingerprints


def _delete_day(day: Day) -> None:
    for path in day.files:
        os.unlink(str(path))
    if day.whole_folder:
        with contextlib.suppress(OSError):  # The user keeps something else in it.
            os.rmdir(str(day.location))


def _commit_day(
    day: _RequestedDay, fingerprints: Mapping[Path, FileFingerprint], folder: Path
) -> None:
    """Moves a staged day into `folder`.

    The marker is written first, so that a synthetic day is never found without one.
    """
    paths = [day.staging_dir / file.name for file in day.files]
    # A day is a single file, or else a single folder of Parquet files.
    [entry_name] = {Path(file.name).parts[0] for file in day.files}
    marker = SyntheticMarker(
        FORMAT,
        day.key,
        {path.name: fingerprints[path] for path in paths},
        [head_checksum(path) for path in paths],
    )
    write_file(marker_path(folder / entry_name, day.name), [documents.encode(marker)], durable=True)
    for path in paths:
        flush_to_disk(path)
    (day.staging_dir / entry_name).rename(folder / entry_name)
