"""`predict` scores files with a model. It only reads the workspace, which remembers no input."""

import shutil
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from clickmill.errors import DataError, UsageError, require_extra
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.predict.options import PredictOptions
from clickmill.jobs.predict.output import check_output, chunk_folder_for, join_chunks
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.predict.steps import plan_steps
from clickmill.jobs.predict.tasks import ChunkDetails
from clickmill.jobs.session import Session
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.stored import Model
from clickmill.models.versions import find_model
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.reading import ReadSettings
from clickmill.units import format_count
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import MODELS, OUTPUTS
from clickmill.workspace.work_directory import JOURNAL_FILE

PART_ROWS = 200_000
"""The number of raw rows that one task scores, where the input can be split."""


def execute(invocation: Invocation[PredictOptions]) -> PredictResult:
    """Scores the rows of the inputs, and writes the scores to one Parquet file."""
    with open_session(invocation) as session:
        _require_scoring_library()
        started_at = time.monotonic()
        models_folder = session.layout.root / MODELS
        output_path = Path(session.options.out)
        model = find_model(models_folder, session.options.model).check()
        days = _find_days(session, invocation.inputs, model)
        check_output(session.workspace, output_path, days, model)
        replace_hard_links(models_folder, session.progress.warn)

        chunk_folder = chunk_folder_for(output_path)
        task_results = _score_days(session, model, days, chunk_folder)
        join_chunks([path for result in task_results for path in result.files], output_path, model)
        shutil.rmtree(chunk_folder, ignore_errors=True)

        chunks = [ChunkDetails.from_result(result) for result in task_results]
        rejected_rows = sum(chunk.rejected for chunk in chunks)
        if rejected_rows:
            session.progress.warn(
                f"{output_path} has a null score for {format_count(rejected_rows, 'bad row')}."
            )
        return PredictResult(
            rows=sum(chunk.rows for chunk in chunks),
            days=tuple(day.name for day in days),
            rejected_rows=rejected_rows,
            model=model.folder,
            path=output_path,
            synthetic_model=model.metadata.synthetic,
            reused=False,
            seconds=time.monotonic() - started_at,
        )


def _require_scoring_library() -> None:
    """Raises unless ONNX Runtime or torch is installed. Either one can run a model."""
    if not (find_spec("onnxruntime") and find_spec("onnx")):
        require_extra("train", "torch")


def _find_days(session: Session, inputs: Sequence[str], model: Model) -> list[Day]:
    """Returns the days in the order of the inputs, and in natural order within each input."""
    if not inputs:
        raise UsageError("There is nothing to score. Name click logs as INPUT.")
    result_paths = [session.layout.root / name for name in OUTPUTS]
    return DayFinder(model.transform_metadata.schema, result_paths).find_in_order(inputs)


def _score_days(
    session: Session[PredictOptions], model: Model, days: Sequence[Day], chunk_folder: Path
) -> list[TaskResult]:
    """Writes the chunks of scores that are still missing, and returns all of them in row order."""
    chunk_folder.mkdir(parents=True, exist_ok=True)
    session.runtime.shared_folders = [chunk_folder, model.folder]
    read_settings = _read_settings(session.options)
    try:
        steps = plan_steps(session, model, days, read_settings, PART_ROWS, chunk_folder)
        session.runtime.capacity(PART_ROWS)
        journal = Journal(chunk_folder / JOURNAL_FILE, session.layout)
        return session.perform(journal, "predict", steps)
    except DataError:
        has_finished_chunks = any(chunk_folder.glob("*.parquet"))
        if not has_finished_chunks:
            shutil.rmtree(chunk_folder, ignore_errors=True)
        raise


def _read_settings(options: PredictOptions) -> ReadSettings:
    """Returns how to parse raw rows.

    For `--bad-rows`, `null` and `skip` mean the same. The reader skips the row and the task writes
    a null score for it, because leaving it out would shift every later score.
    """
    bad_rows = options.bad_rows or ReadSettings.bad_rows
    if bad_rows == "null":
        bad_rows = "skip"
    return ReadSettings(bad_rows, bool(options.pad_short_rows))
