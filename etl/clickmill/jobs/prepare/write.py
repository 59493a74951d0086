"""Writes the missing Parquet files of the days, and returns them as staged outputs."""

from collections.abc import Mapping

from clickmill.jobs.prepare import cache_keys
from clickmill.jobs.prepare.engines.base import Engine, PendingFile
from clickmill.jobs.prepare.outputs import DayFiles, ParquetOutputs
from clickmill.jobs.prepare.provider import ReadyTransform
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.staging import STAGED_PARQUET_SUFFIX, ParquetTarget
from clickmill.prepared.days import DAY_RESULT, residuals_name
from clickmill.storage.documents import digest
from clickmill.transform import residuals
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.details import DayDetails
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import PARQUET
from clickmill.workspace.store import StagedOutput


def write_days(
    engine: Engine, outputs: ParquetOutputs, transform: ReadyTransform
) -> dict[str, StagedOutput]:
    """Writes the missing files. Returns a staged output for each changed day, by result name."""
    changed_days = []
    files = {}
    for state in outputs.states:
        fingerprint = _fingerprint_for(state, outputs, transform)
        day = outputs.files_of(state, fingerprint)
        if not day.missing:
            continue
        target = _parquet_target(engine, transform, fingerprint, state, day.folder)
        changed_days.append((day, target.transform))
        for name, part in day.missing.items():
            key = cache_keys.file_key(day.key, name)
            staged_path = target.staging_dir / f"{key}{STAGED_PARQUET_SUFFIX}"
            files[key] = PendingFile(part, target, staged_path)
    task_results = _write_unless_finished(engine, files)
    return {
        DAY_RESULT + day.state.counted.name: _staged_output(day, metadata, task_results)
        for day, metadata in changed_days
    }


def count_and_write_days(
    engine: Engine, outputs: ParquetOutputs, transform: ReadyTransform
) -> None:
    """Counts the days that need it, and has the same tasks write their rows as Parquet.

    `write_days` later finds those files in the task journal.
    """

    def target_unless_written(state: DayState) -> ParquetTarget | None:
        fingerprint = _fingerprint_for(state, outputs, transform)
        if state.stored_counts and not outputs.files_of(state, fingerprint).missing:
            return None
        return _parquet_target(engine, transform, fingerprint, state, outputs.folder_of(state))

    engine.stager.count(outputs.states, target_unless_written)


def _fingerprint_for(state: DayState, outputs: ParquetOutputs, transform: ReadyTransform) -> str:
    """Returns the generation that writes a day. A lost file gets that of the day's other files."""
    return outputs.generation_of(state, transform.generations) or transform.metadata.fingerprint


def _write_unless_finished(
    engine: Engine, files: Mapping[str, PendingFile]
) -> dict[str, TaskResult]:
    """Has the engine write the files that no earlier run left. Returns a result for every file."""
    finished = engine.work_dir.journal.finished_results(files)
    if finished:
        engine.session.progress.info(
            f"write: {len(finished):,} of {len(files):,} steps were done before"
        )
    pending = {key: file for key, file in files.items() if key not in finished}
    return finished | engine.write(pending)


def _parquet_target(
    engine: Engine, transform: ReadyTransform, fingerprint: str, state: DayState, folder: str
) -> ParquetTarget:
    file_metadata = {"clickmill.format": str(PARQUET_FORMAT)}
    if not transform.metadata.keeps_raw_values:  # Otherwise the files are still valid raw input.
        file_metadata["clickmill.transform"] = fingerprint
    file_metadata["clickmill.synthetic"] = str(state.synthetic).lower()
    work_dir = engine.work_dir
    return ParquetTarget(
        run_id=engine.stager.run_id,
        transform=transform.metadata.generation(fingerprint),
        transform_folder=transform.folder,
        file_metadata=file_metadata,
        staging_dir=work_dir.parquet_staging_dir if folder == PARQUET else work_dir.staging_dir,
        key=digest(fingerprint, file_metadata),
    )


def _staged_output(
    day: DayFiles, transform: TransformMetadata, task_results: Mapping[str, TaskResult]
) -> StagedOutput:
    counted = day.state.counted
    details = DayDetails(
        folder=day.folder,
        rows={name: part.rows for name, part in day.parts.items()},
        synthetic=counted.synthetic,
        scales=cache_keys.scales_key(transform),
        dense_rows=cache_keys.day_dense_rows_key(counted, transform),
        schema=counted.schema,
        transform=transform.fingerprint,
    )
    new_files = {}
    for name in day.missing:
        task_result = task_results[cache_keys.file_key(day.key, name)]
        for path, fingerprint in task_result.files.items():
            is_residuals = path.suffix == residuals.SUFFIX
            new_files[residuals_name(name) if is_residuals else name] = path, fingerprint
    return StagedOutput(day.key, details.to_dict(), day.intact, new_files)
