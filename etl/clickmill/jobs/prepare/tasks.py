"""The tasks that workers run to fit the Transform and write the Parquet files."""

from dataclasses import asdict
from pathlib import Path

from clickmill.backends import BackendSettings, backend
from clickmill.counts.parts import read_part, with_codes
from clickmill.jobs.scan.staging import ParquetTarget
from clickmill.jobs.tasks import shared_encoder
from clickmill.storage.files import fingerprint_file
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.steps import Learned
from clickmill.transform.vocabulary import Vocabulary
from clickmill.workspace.journal import TaskResult


def held_parts(settings: BackendSettings) -> list[Path]:
    return settings.load().held_names()


def fit_column(fit: ColumnFit) -> TaskResult:
    return fit_result(fit, *fit.run())


def fit_result(fit: ColumnFit, learned: Learned, vocabulary: Vocabulary | None) -> TaskResult:
    files = {path: fingerprint_file(path) for path in fit.paths if vocabulary}
    return TaskResult(files, {"learned": learned, "vocabulary": vocabulary and asdict(vocabulary)})


def write_part(target: ParquetTarget, staged: Path, path: Path) -> TaskResult:
    file_fingerprint = shared_encoder(target.run, target.description, target.transform).write_part(
        backend(), read_part(staged, target.description.schema), path, target.metadata
    )
    return TaskResult({path: file_fingerprint})


def write_held_part(target: ParquetTarget, counts: Path, path: Path) -> TaskResult:
    """The receipt is empty if this worker does not hold the rows, as after a restart."""
    if not (codes := backend().take_codes(counts)):
        return TaskResult()
    schema = target.description.schema
    part = with_codes(read_part(counts, schema), codes, schema)
    return TaskResult(
        {
            path: shared_encoder(target.run, target.description, target.transform).write_part(
                backend(), part, path, target.metadata
            )
        }
    )
