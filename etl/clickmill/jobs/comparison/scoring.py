"""Runs the tasks that score the compared rows, in a folder that a stopped run resumes from."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.errors import ClickmillError, WorkspaceError
from clickmill.evaluation.scored_rows import ScoredRows
from clickmill.jobs.comparison import tasks
from clickmill.jobs.comparison.batches import RawSplit, Source
from clickmill.jobs.comparison.columns import RowColumn
from clickmill.jobs.comparison.copies import CopySearch
from clickmill.jobs.comparison.sources import DayPiece
from clickmill.jobs.comparison.tasks import RowChoice, ScoredDetails, ScoringTask
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.predict.tasks import VerifiedModel
from clickmill.jobs.requirements import bytes_in, check_disk
from clickmill.jobs.row_output.chunks import PART_ROWS, chunk_paths
from clickmill.jobs.session import Session, Step
from clickmill.models.scoring import require_scoring_library
from clickmill.models.stored import Model
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.storage.documents import digest
from clickmill.storage.files import stat_times
from clickmill.workspace.journal import Journal
from clickmill.workspace.lease import Lease
from clickmill.workspace.work_directory import JOURNAL_FILE

FORMAT = 1
FOLDER_NAME = "clickmill-evaluations"
BYTES_PER_SCORE = 12
"""Each score is on disk once as it is, and once in a sort key."""
BYTES_PER_COLUMN = 24
"""This is the disk space for each row's group or slice."""


@dataclass(frozen=True)
class ComparedDay:
    """A day's sources, and the choice of its rows."""

    name: str
    pieces: Sequence[DayPiece]
    choice: RowChoice
    copy_search: CopySearch | None = None


@dataclass(frozen=True)
class Scores:
    """The scores of all compared days."""

    rows: ScoredRows
    details_by_day: Sequence[Sequence[ScoredDetails]]

    @property
    def details(self) -> list[ScoredDetails]:
        """Returns what each task has recorded."""
        return [each for of_day in self.details_by_day for each in of_day]

    @property
    def row_count(self) -> int:
        """Returns the number of rows that were scored."""
        return sum(each.rows for each in self.details)


@contextmanager
def scratch_folder(session: Session, models: Sequence[Model]) -> Iterator[Path]:
    """Yields a folder for these models' scores. It stays after a stop, for the next run to use.

    A comparison does not hold the workspace's lease, so each folder has its own. One that nobody
    holds is deleted by the next comparison of other models.
    """
    scratch_dir = session.options.select(ScratchOptions).scratch_dir
    if scratch_dir or os.access(session.layout.state, os.W_OK):
        parent = Path(scratch_dir or session.layout.state, FOLDER_NAME)
    else:
        with tempfile.TemporaryDirectory(prefix="clickmill-") as private_folder:
            yield Path(private_folder)
        return
    folder = parent / digest([model.identity for model in models])
    try:
        lease = Lease(folder)
    except WorkspaceError:  # Another command compares the same models right now.
        folder = parent / uuid.uuid4().hex
        lease = Lease(folder)
    for other in set(parent.iterdir()) - {folder}:
        with suppress(ClickmillError, OSError):
            _delete_folder(other, Lease(other))
    try:
        yield folder
    except KeyboardInterrupt:
        lease.release()
        raise
    except BaseException:
        _delete_folder(folder, lease)
        raise
    _delete_folder(folder, lease)


def score_days(
    session: Session,
    folder: Path,
    models: Sequence[Model],
    schema: Schema,
    days: Sequence[ComparedDay],
    columns: Mapping[str, RowColumn],
) -> Scores:
    """Scores the chosen rows of each day with each of the models, which must have been checked."""
    require_scoring_library()
    verified = tuple(map(VerifiedModel.from_model, models))
    shared_key = digest(
        FORMAT,
        [model.identity for model in models],
        {
            role: (each.name, each.clustering.key if each.clustering else "")
            for role, each in columns.items()
        },
    )
    steps = []
    for day in days:
        first_row = 0
        for piece in day.pieces:
            task = ScoringTask(
                models=verified,
                schema=schema,
                source=piece.source,
                first_row=first_row,
                expected_rows=piece.rows,
                choice=day.choice,
                columns=columns,
                copy_search=day.copy_search,
            )
            steps.append(_step(task, digest(shared_key, schema, day.name), folder))
            first_row += piece.rows

    row_count = sum(_expected_rows(day) for day in days)
    needed = row_count * (BYTES_PER_SCORE * len(models) + BYTES_PER_COLUMN * len(columns))
    check_disk(
        "The evaluation", folder, needed - bytes_in(folder), "Make room, or use --scratch-dir."
    )
    session.runtime.shared_folders = [folder, *(model.folder for model in models)]
    session.runtime.capacity(PART_ROWS)
    try:
        results = session.perform(Journal(folder / JOURNAL_FILE, session.layout), "score", steps)
    finally:
        tasks.load_scorers.cache_clear()  # The tasks may have run in this process.
    details = map(ScoredDetails.from_result, results)
    by_day = [[next(details) for _ in day.pieces] for day in days]
    return Scores(ScoredRows(chunk_paths(results), len(models), folder), by_day)


def _expected_rows(day: ComparedDay) -> int:
    selected = day.choice.selected
    share = day.choice.share
    if selected.split:
        share *= selected.split.sizes[selected.part] / sum(selected.split.sizes)
    return round(share * sum(piece.rows for piece in day.pieces))


def _step(task: ScoringTask, shared_key: str, folder: Path) -> Step:
    search = task.copy_search
    search_key = (search.fit.fingerprint, search.stride) if search else None
    key = digest(shared_key, _identity(task.source), task.first_row, task.choice, search_key)
    call = partial(tasks.score_source, task, folder / f"{key}.parquet")
    order = task.source.split.file.reading_order if isinstance(task.source, RawSplit) else ("", 0)
    return Step(key, Task(call, weight=task.expected_rows), order)


def _identity(source: Source) -> tuple[object, ...]:
    """Returns values that change if a source's rows do."""
    if isinstance(source, RawSplit):
        split = source.split
        place = str(split.file), split.start, split.stop
        return *place, split.file_size, split.file_times, source.reading
    status = source.path.stat()
    return str(source.path), status.st_size, stat_times(status)


def _delete_folder(folder: Path, lease: Lease) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lease.release()
    with suppress(OSError):
        folder.parent.rmdir()
