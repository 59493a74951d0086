"""`synth`: seeded, Terabyte-shaped days in crit_orig/."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.scan.inputs import finder
from clickmill.jobs.session import Session, Step
from clickmill.jobs.synth import tasks
from clickmill.jobs.synth.files import files_of_day
from clickmill.jobs.synth.options import SynthOptions
from clickmill.jobs.synth.result import SynthResult
from clickmill.runtime.tasks import Task
from clickmill.sources.discovery.finder import Day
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


def execute(invocation: Invocation[SynthOptions]) -> SynthResult:
    """Writes the synthetic days that crit_orig/ does not hold yet."""
    with open_session(invocation) as session:
        return run_synth(session)


def run_synth(session: Session[SynthOptions]) -> SynthResult:
    options = session.options
    rows, form, seed = options.rows, options.format, options.seed
    numbers, folder = day_numbers(options.days), session.layout.root / RAW
    present = finder(session).days_in(folder)
    markers = _markers(session, present)
    keys = {f"day_{n}": documents.digest(FORMAT, n, rows, form, seed) for n in numbers}
    for name in keys.keys() & present.keys():
        _refuse_if_edited(present[name], markers[name])
    due = {
        name: files_of_day(number, rows, form, seed)
        for number, name in zip(numbers, keys, strict=True)
        if name not in markers or not _is_complete(present[name], markers[name], keys[name])
    }
    # Beside the days, because crit_orig/ may be a link to another filesystem.
    drafts = folder / ".clickmill-drafts"
    with session.job("synth") as work_dir:
        steps = [
            Step(
                documents.digest(keys[name], file.name),
                Task(
                    partial(tasks.synthesize, file, drafts / keys[name] / file.name),
                    file.stop - file.start,
                ),
            )
            for name, files in due.items()
            for file in files
        ]
        task_results = iter(session.perform(work_dir.journal, "synth", steps))
        for name, files in due.items():
            file_fingerprints = dict(
                item for _ in files for item in next(task_results).files.items()
            )
            if name in present:
                _remove(present[name])
            _place(name, keys[name], file_fingerprints, drafts / keys[name], folder)
        shutil.rmtree(drafts, ignore_errors=True)
    return SynthResult(
        rows=rows * len(numbers),
        days=tuple(keys),
        folder=folder,
        format=form,
        seed=seed,
        synthetic=True,
        reused=not due,
        seconds=session.seconds["synth"],
    )


def _markers(session: Session, present: Mapping[str, Day]) -> dict[str, SyntheticMarker]:
    found = {name: read_marker(day) for name, day in present.items()}
    real = [name for name, marker in found.items() if marker is None]
    real += [day.name for day in session.workspace.manifest.counted if not day.synthetic]
    if real:
        raise WorkspaceError(
            f"{session.layout.root} has the real day {real[0]}, and synthetic days are never mixed "
            "with real ones.\nUse another --base-dir."
        )
    return {name: marker for name, marker in found.items() if marker}


def _refuse_if_edited(day: Day, marker: SyntheticMarker) -> None:
    file_fingerprints = {
        path: marker.files.get(path.name, FileFingerprint(-1, 0)) for path in day.files
    }
    for path in sorted(
        file_fingerprints.keys() - find_intact_files(file_fingerprints).keys(), key=str
    ):
        raise WorkspaceError(
            f"{path} is not as `clickmill synth` wrote it, so it is left alone.\n"
            "Delete it to have it made again."
        )


def _is_complete(day: Day, marker: SyntheticMarker, key: str) -> bool:
    return marker.key == key and len(day.files) == len(marker.files)


def _remove(day: Day) -> None:
    for path in day.files:
        os.unlink(str(path))
    if day.whole_folder:
        with contextlib.suppress(OSError):  # The user keeps something else in it.
            os.rmdir(str(day.location))


def _place(
    name: str,
    key: str,
    file_fingerprints: Mapping[Path, FileFingerprint],
    drafts: Path,
    folder: Path,
) -> None:
    """The marker comes first, so that a synthetic day is never found without one."""
    [draft] = {drafts / path.relative_to(drafts).parts[0] for path in file_fingerprints}
    files = {path.name: file_fingerprint for path, file_fingerprint in file_fingerprints.items()}
    marker = SyntheticMarker(FORMAT, key, files, list(map(head_checksum, file_fingerprints)))
    write_file(marker_path(folder / draft.name, name), [documents.encode(marker)], durable=True)
    for path in file_fingerprints:
        flush_to_disk(path)
    draft.rename(folder / draft.name)
