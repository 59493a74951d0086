"""The tasks that workers run to fit the transform and write the Parquet files."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from clickmill.backends import BackendSettings, backend
from clickmill.counts.parts import read_part, with_codes
from clickmill.jobs.scan.staging import ParquetTarget
from clickmill.jobs.tasks import shared_encoder
from clickmill.storage.files import fingerprint_file
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.growing import ColumnGrowth
from clickmill.transform.steps import Learned
from clickmill.transform.vocabulary import Vocabulary
from clickmill.workspace.journal import TaskResult


@dataclass(frozen=True)
class FittedColumn:
    """The outcome of fitting one column. The task journal stores it under these field names."""

    learned: Learned
    """What the column's dense steps learned, such as a mean and a standard deviation."""
    vocabulary: Vocabulary | None

    @classmethod
    def from_json(cls, details: Any) -> "FittedColumn":
        """Returns the outcome that `to_json` put into a task result."""
        return msgspec.convert(details, cls)

    def to_json(self) -> dict[str, Any]:
        """Returns the outcome as the details of a task result."""
        return asdict(self)


def fit_column(fit: ColumnFit) -> TaskResult:
    """Fits one column to its counts, and writes its vocabulary if it has one."""
    learned, vocabulary = fit.run()
    return column_task_result(fit, FittedColumn(learned, vocabulary))


def grow_column(growth: ColumnGrowth) -> TaskResult:
    """Adds new values to one vocabulary. The result's details are their number."""
    added = growth.run()
    paths = growth.fit.paths if added else ()
    return TaskResult({path: fingerprint_file(path) for path in paths}, added)


def column_task_result(fit: ColumnFit, fitted: FittedColumn) -> TaskResult:
    """Returns the task result for a column that has just been fitted."""
    files = {}
    if fitted.vocabulary:
        files = {path: fingerprint_file(path) for path in fit.paths}
    return TaskResult(files, fitted.to_json())


def write_staged_part(
    target: ParquetTarget, staged_path: Path, output_path: Path, fold_start: int | None
) -> TaskResult:
    """Applies the transform to a part that is staged in a file, and writes it as Parquet."""
    encoder = shared_encoder(target.run_id, target.transform, target.transform_folder)
    part = read_part(staged_path, target.transform.schema)
    return TaskResult(target.write(backend(), encoder, part, output_path, fold_start))


def list_parts_on_gpu(settings: BackendSettings) -> list[Path]:
    """Returns the counts file of each part whose codes are in this worker's GPU memory."""
    return settings.load().cached_parts()


def write_part_on_gpu(
    target: ParquetTarget, counts_path: Path, output_path: Path, fold_start: int | None
) -> TaskResult:
    """Applies the transform to a part whose codes are in GPU memory, and writes it as Parquet.

    The result has no file if this worker does not have the codes, as after a restart.
    """
    codes = backend().take_codes(counts_path)
    if not codes:
        return TaskResult()
    schema = target.transform.schema
    part = with_codes(read_part(counts_path, schema), codes, schema)
    encoder = shared_encoder(target.run_id, target.transform, target.transform_folder)
    return TaskResult(target.write(backend(), encoder, part, output_path, fold_start))
