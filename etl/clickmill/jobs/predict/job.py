"""`predict`: scores files with a model. The workspace is only read, and remembers none of them."""

import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as pq

from clickmill.errors import DataError, UsageError, WorkspaceError, require_extra
from clickmill.jobs.command import Invocation
from clickmill.jobs.destination import check_outside_results
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.predict import tasks
from clickmill.jobs.predict.options import PredictOptions
from clickmill.jobs.predict.origins import find_origins
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.predict.tasks import SCORES, CheckedModel
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.stored import Model
from clickmill.models.versions import find_model
from clickmill.runtime.tasks import Task
from clickmill.sources import file_format
from clickmill.sources.discovery.finder import Day, DayFinder, check_decompressed_copies
from clickmill.sources.input_splits import cut_day
from clickmill.sources.readers.parquet import open_parquet
from clickmill.sources.reading import ReadSettings
from clickmill.storage.documents import digest
from clickmill.storage.files import atomic_write_path, flush_to_disk, stat_times
from clickmill.storage.remote.urls import Location
from clickmill.units import format_count
from clickmill.workspace.journal import Journal
from clickmill.workspace.layout import MODELS, OUTPUTS

PART_ROWS = 200_000
MARK = b"clickmill.model"
PIECE_FORMAT = 2
"""Pieces of format 1 have no null in the place of a bad row."""


def execute(invocation: Invocation[PredictOptions]) -> PredictResult:
    """Scores the rows of the inputs, and writes the scores to one Parquet file."""
    with open_session(invocation) as session:
        return run_predict(session, invocation.inputs)


def run_predict(session: Session[PredictOptions], inputs: Sequence[str]) -> PredictResult:
    if not find_spec("onnxruntime") or not find_spec("onnx"):
        require_extra("train", "torch")
    began, options, root = time.monotonic(), session.options, session.layout.root
    model, out = find_model(root / MODELS, options.model).check(), Path(options.out)
    days = _days(session, inputs, model)
    folder = out.with_name(f".{out.name}.pieces")
    _refuse_to_replace_inputs(days, model, out, folder)
    _check_out(session, out)
    # Leaving a row out would move every later score, so `skip` also writes a null in its place.
    bad_rows = "skip" if options.bad_rows == "null" else options.bad_rows
    reading = ReadSettings(bad_rows or ReadSettings.bad_rows, bool(options.pad_short_rows))
    replace_hard_links(root / MODELS, session.progress.warn)
    folder.mkdir(parents=True, exist_ok=True)
    session.runtime.shared_folders = [folder, model.folder]
    try:
        steps = list(_steps(session, model, days, reading, folder))
        session.runtime.capacity(PART_ROWS)
        task_results = session.perform(
            Journal(folder / "ledger.jsonl", session.layout), "predict", steps
        )
    except DataError:
        if not any(folder.glob("*.parquet")):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    _join([path for task_result in task_results for path in task_result.files], out, model)
    shutil.rmtree(folder, ignore_errors=True)
    rows, rejected = (
        sum(each.details[name] for each in task_results) for name in ("rows", "rejected")
    )
    if rejected:
        session.progress.warn(f"{out} has a null score for {format_count(rejected, 'bad row')}.")
    return PredictResult(
        rows=rows,
        days=tuple(day.name for day in days),
        rejected_rows=rejected,
        model=model.folder,
        path=out,
        synthetic_model=model.metadata.synthetic,
        reused=False,
        seconds=time.monotonic() - began,
    )


def _days(session: Session, inputs: Sequence[str], model: Model) -> list[Day]:
    """In the order of the inputs, and in natural order within each."""
    if not inputs:
        raise UsageError("There is nothing to score. Name click logs as INPUT.")
    finder = DayFinder(
        model.transform_metadata.schema, [session.layout.root / name for name in OUTPUTS]
    )
    return finder.find_in_order(inputs)


def _refuse_to_replace_inputs(days: Sequence[Day], model: Model, out: Path, pieces: Path) -> None:
    """`out` will be replaced, and the folder `pieces` deleted."""
    files = [path for day in days for path in (*day.files, *day.compressed_copies)]
    replaced, deleted = out.resolve(), pieces.resolve()
    for path in model.folder, *files:
        if isinstance(path, Path) and (
            (real := path.resolve()) == replaced or real.is_relative_to(deleted)
        ):
            raise WorkspaceError(
                f"Will not write {out}: that would replace the input {path}.\n"
                "Name another file with --out."
            )


def _check_out(session: Session, out: Path) -> None:
    check_outside_results(session.workspace, out)
    if out.exists() and not _holds_only_scores(out):
        raise WorkspaceError(
            f"{out} is there already, and holds no scores of clickmill's, or more than those.\n"
            "Name another file with --out."
        )


def _holds_only_scores(path: Path) -> bool:
    """pyarrow keeps a file's metadata when a user adds columns to it."""
    if not path.is_file() or MARK not in _metadata(path):
        return False
    with open_parquet(path) as file:
        return bool(file.schema_arrow.names == SCORES.names)


def _metadata(path: Location) -> dict[bytes, bytes]:
    if not file_format.is_parquet(file_format.RawFile(path)):
        return {}
    with open_parquet(path) as file:
        return dict(file.metadata.metadata or {})


def _steps(
    session: Session, model: Model, days: Sequence[Day], reading: ReadSettings, folder: Path
) -> Iterator[Step]:
    for fits, alike in itertools.groupby(days, _fits_of):
        if not fits:
            for day in alike:
                yield from _raw_steps(model, day, reading, folder)
            continue
        files = [file for day in alike for file in day.files]
        is_models = fits == {model.metadata.transform.encode()}
        for origin in files if is_models else find_origins(session, model, files, folder):
            if isinstance(origin, DayState):
                yield from _raw_steps(model, origin.day, origin.reading, folder)
            else:
                yield _prepared_step(model, origin, folder)


def _fits_of(day: Day) -> set[bytes | None]:
    """Returns the fingerprints of the Transforms that prepared the files. Raw logs have none."""
    fits = {_metadata(file).get(b"clickmill.transform") for file in day.files if not day.members}
    return fits if any(fits) else set()


def _raw_steps(model: Model, day: Day, reading: ReadSettings, folder: Path) -> Iterator[Step]:
    check_decompressed_copies(day)
    checked = CheckedModel.of(model)
    for split in cut_day(day, PART_ROWS, model.transform_metadata.schema):
        file = str(split.file), split.file_size, split.file_times
        key = digest(PIECE_FORMAT, model.identity, (*file, split.start, split.stop), reading)
        piece = folder / f"{key}.parquet"
        call = partial(tasks.score_raw, checked, split, reading, piece)
        yield Step(key, Task(call, split.expected_rows), split.file.reading_order)


def _prepared_step(model: Model, file: Location | DecodedPart, folder: Path) -> Step:
    checked, path = CheckedModel.of(model), file.path if isinstance(file, DecodedPart) else file
    status = path.stat()
    key = digest(PIECE_FORMAT, model.identity, str(path), status.st_size, stat_times(status))
    if isinstance(file, DecodedPart):
        call = partial(tasks.score_decoded, checked, file, folder / f"{key}.parquet")
    else:
        call = partial(tasks.score_prepared, checked, file, folder / f"{key}.parquet")
    return Step(key, Task(call, status.st_size))


def _join(pieces: Sequence[Path], out: Path, model: Model) -> None:
    about = {MARK: model.identity, "clickmill.format": "1"}
    with atomic_write_path(out) as draft:
        with pq.ParquetWriter(draft, SCORES.with_metadata(about), use_dictionary=False) as writer:
            for piece in pieces:
                with open_parquet(piece) as file:
                    for batch in file.iter_batches(1 << 20):
                        writer.write_batch(batch)
        flush_to_disk(draft)
