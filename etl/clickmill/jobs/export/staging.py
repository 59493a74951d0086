"""Writes all files of an export to a staging folder, from which the job then commits them.

A later run resumes from the staged files and the scratch files, so their names must not change.
"""

import shutil
from pathlib import Path

from clickmill.jobs.export.files import DataFileWriter, StagedFiles
from clickmill.jobs.export.formats import ExportFiles
from clickmill.jobs.export.placement import (
    SHUFFLE_TASK_ROWS,
    Shuffle,
    assign_positions,
    shuffle_bytes,
)
from clickmill.jobs.export.row_export import JOB_NAME, TRANSFORM_FOLDER, RowExport
from clickmill.jobs.export.tasks import RowSource
from clickmill.jobs.holdout.overlap import refuse_overlap
from clickmill.jobs.requirements import bytes_in, check_disks
from clickmill.jobs.session import Session
from clickmill.prepared.table import PreparedRows
from clickmill.storage.documents import digest
from clickmill.storage.files import copy_file, write_file
from clickmill.workspace.work_directory import WorkDirectory


def stage_export(
    session: Session, work_dir: WorkDirectory, export: RowExport, key: str
) -> StagedFiles:
    """Writes the export with this cache key, and returns its staged files."""
    staging_dir = export.destination.staging_folder(key)
    scratch = _scratch_folder(work_dir, key)
    _check_resources(session, export, staging_dir, scratch)
    session.runtime.shared_folders.append(staging_dir)

    holdout = export.split.holdout
    refuse_overlap(
        session, export.workspace_rows, export.day_counts, holdout.train_days, holdout.held_out_days
    )
    fitted = export.refit.provide_rows(JOB_NAME)
    prepared = fitted.prepared
    if export.refit.is_needed:
        # A refit that reads the raw files may cut other parts than an earlier run did. Work that
        # was staged for those parts must not be reused.
        subfolder = digest([file.rows for file in prepared.table.files], prepared.fit.fingerprint)
        staging_dir /= subfolder
        scratch /= subfolder
        staging_dir.mkdir(exist_ok=True)

    files = export.files(prepared)
    sources = _order_rows(session, work_dir, export, prepared, scratch)
    staged = DataFileWriter(session, files.data_files, sources, staging_dir).run()
    staged |= _stage_metadata_files(files, staging_dir)
    staged |= _stage_aliases(files, staged, staging_dir)
    staged |= _stage_transform(
        export.transform_files(prepared.fit), fitted.transform_folder, staging_dir
    )
    return staged


def _scratch_folder(work_dir: WorkDirectory, key: str) -> Path:
    """Returns the scratch folder for this cache key, and deletes those for other keys."""
    scratch = work_dir.scratch / key
    for other in set(work_dir.scratch.glob("*")) - {scratch}:
        shutil.rmtree(other, ignore_errors=True)
    return scratch


def _check_resources(session: Session, export: RowExport, staging_dir: Path, scratch: Path) -> None:
    """Raises an error unless the files fit on their disks and the largest task fits in memory."""
    table = export.table
    columns = export.prepared.columns
    scratch_bytes = 0
    task_rows = max(file.rows for file in table.files)
    if export.settings.shuffle:
        scratch_bytes = shuffle_bytes(table, columns, export.split.row_split)
        task_rows = max(task_rows, min(table.rows, SHUFFLE_TASK_ROWS))

    output_bytes = table.rows * export.format.estimate_row_bytes(columns)
    demands = {
        staging_dir: output_bytes - bytes_in(staging_dir),
        scratch: scratch_bytes - bytes_in(scratch),
    }
    check_disks(JOB_NAME, demands, "Make room, or name another disk with --out or --scratch-dir.")
    session.runtime.capacity(task_rows)


def _order_rows(
    session: Session,
    work_dir: WorkDirectory,
    export: RowExport,
    prepared: PreparedRows,
    scratch: Path,
) -> list[RowSource]:
    """Gives each row its output position, and shuffles the training rows if that was asked for."""
    sources = assign_positions(session, prepared.table, prepared.columns, export.split.row_split)
    if not export.settings.shuffle:
        return list(sources)
    shuffle = Shuffle(sources, export.settings.seed, scratch)
    shuffle.run(session, work_dir)
    return shuffle.sources


def _stage_metadata_files(files: ExportFiles, staging_dir: Path) -> StagedFiles:
    staged = {}
    for index, (name, content) in enumerate(files.metadata_files.items()):
        path = staging_dir / f"{index}.small"
        staged[name] = path, write_file(path, [content])
    return staged


def _stage_aliases(files: ExportFiles, originals: StagedFiles, staging_dir: Path) -> StagedFiles:
    """Stages each alias as a hard link, or as a copy on a filesystem that has no hard links."""
    staged = {}
    for index, (alias, name) in enumerate(files.aliases.items()):
        original, fingerprint = originals[name]
        path = staging_dir / f"{index}.alias"
        path.unlink(missing_ok=True)
        try:
            path.hardlink_to(original)
        except OSError:
            copy_file(original, path)
        staged[alias] = path, fingerprint
    return staged


def _stage_transform(names: list[str], folder: Path, staging_dir: Path) -> StagedFiles:
    staged = {}
    for name in names:
        path = staging_dir / TRANSFORM_FOLDER / name
        staged[f"{TRANSFORM_FOLDER}/{name}"] = path, copy_file(folder / name, path)
    return staged
