"""Makes sure that the order of the input cannot spoil training.

The loader shuffles only within windows of rows. That is enough while all stretches of the input are
about alike. If their click rates differ, as in a sorted file, a model follows each window in turn
and ends up calibrated to the last one. Such rows are first shuffled as a whole, on disk.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.jobs.export.encodings import Parquet
from clickmill.jobs.export.placement import SHUFFLE_ROWS, Shuffle, placed_rows, shuffle_bytes
from clickmill.jobs.export.tasks import ShuffledRows
from clickmill.jobs.requirements import PARQUET_BYTES_PER_CELL, bytes_in, check_disks
from clickmill.jobs.session import Session, Step
from clickmill.prepared.row_matrix import read_rows, take_rows
from clickmill.prepared.splits import RandomSplit, RangeSplit
from clickmill.prepared.table import Table
from clickmill.runtime.tasks import Task
from clickmill.schema import Column
from clickmill.sources.readers.parquet import open_parquet
from clickmill.storage.arrow import arrow_values
from clickmill.training import loader
from clickmill.training.loader import Rows, Span, identity_of
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

MAX_CLICK_RATE_SPREAD = 0.15
"""How far the click rates of stretches may spread beyond chance, relative to the overall rate."""
_METADATA = {"clickmill.format": str(PARQUET_FORMAT)}


@dataclass(frozen=True)
class ClickCounts:
    """The rows and the clicks of each stretch of the training rows. None crosses a file's end."""

    rows: Array
    clicks: Array

    @property
    def needs_shuffling(self) -> bool:
        total, rate = self.rows.sum(), self.clicks.sum() / self.rows.sum()
        if total <= loader.WINDOW_ROWS and len(self.rows) <= loader.MAX_OPEN_FILES:
            return False  # The loader takes them all as one window.
        variance = (self.rows * (self.clicks / self.rows - rate) ** 2).sum() / total
        by_chance = rate * (1 - rate) * (len(self.rows) - 1) / total
        return bool(variance - by_chance > (MAX_CLICK_RATE_SPREAD * min(rate, 1 - rate)) ** 2)


def count_clicks(session: Session, table: Table, draw: RandomSplit | None) -> ClickCounts:
    """Reads the labels of the rows that the draw gives to training, or of all rows."""
    tasks = [
        Task(
            partial(_count_clicks, file.path, table.schema.label, file.first_row, draw),
            file.rows,
            file.rows,
        )
        for file in table.files
    ]
    by_file = dict(session.runtime.run("check the order", tasks))
    rows, clicks = np.array([each for at in sorted(by_file) for each in by_file[at]]).T
    return ClickCounts(rows, clicks)


def shuffled_copy(
    session: Session,
    work_dir: WorkDirectory,
    key: str,
    table: Table,
    columns: Sequence[Column],
    draw: RandomSplit | None,
    seed: int,
) -> Rows:
    """Writes the training rows in a random order, as drafts of `site` in a folder named `key`."""
    session.progress.info("The click rate changes along the input, so the rows are shuffled first.")
    drafts, scratch = work_dir.staging_dir / key, work_dir.scratch / key
    for other in {*work_dir.staging_dir.glob("*/"), *work_dir.scratch.glob("*/")} - {
        drafts,
        scratch,
    }:
        shutil.rmtree(other, ignore_errors=True)
    split = draw or RangeSplit(((0, 0, table.rows),))
    session.runtime.capacity(max(min(table.rows, SHUFFLE_ROWS), *(f.rows for f in table.files)))
    shuffle = Shuffle(placed_rows(session, table, columns, split), seed, scratch)
    origins = [origin for origin in shuffle.origins if isinstance(origin, ShuffledRows)]
    spans = {drafts / f"{n}.parquet": each.spans[0] for n, each in enumerate(origins)}
    steps = [
        Step(f"{key} {path.name}", Task(partial(_write, origin, columns, path), at.rows, at.rows))
        for origin, (path, at) in zip(origins, spans.items(), strict=True)
    ]
    if len(work_dir.journal.finished_results(step.key for step in steps)) < len(steps):
        demands = {
            drafts: split.sizes[0] * table.schema.row_bytes(PARQUET_BYTES_PER_CELL),
            scratch: shuffle_bytes(table, columns, split),
        }
        demands = {folder: size - bytes_in(folder) for folder, size in demands.items()}
        check_disks("The shuffle", demands, "Make room, or prepare rows that are not sorted.")
        shuffle.carry_out(session, work_dir)
        session.perform(work_dir.journal, "write", steps)
    shutil.rmtree(scratch, ignore_errors=True)
    return Rows([Span(str(p), at.start, 0, at.rows, identity_of(p)) for p, at in spans.items()])


def gathered_copy(session: Session, rows: Rows, columns: Sequence[Column], path: Path) -> Rows:
    """Writes a sample's rows to one file, so that no rank has to read all files for them."""
    tasks = [
        Task(partial(_gather, span, rows, columns), span.rows, span.rows) for span in rows.spans
    ]
    by_span = dict(session.runtime.run("sample", tasks))
    words = np.concatenate([by_span[index] for index in sorted(by_span)])
    Parquet(columns, columns, _METADATA).write(path, words)
    return Rows([Span(str(path), 0, 0, rows.total)])


def _count_clicks(
    path: Path, label: str, first_row: int, draw: RandomSplit | None
) -> list[tuple[int, int]]:
    with open_parquet(path) as file:
        chunks = file.read([label], use_threads=False)[0].chunks
        labels = np.concatenate([arrow_values(chunk, np.int32) for chunk in chunks])
    if draw:
        labels = labels[draw.assign(first_row, len(labels)) == 0]
    spans = np.array_split(labels, max(1, -(-len(labels) // loader.CHUNK_ROWS)))
    return [(len(each), int(each.sum())) for each in spans if len(each)]


def _write(origin: ShuffledRows, columns: Sequence[Column], path: Path) -> TaskResult:
    rows = origin.load()(origin.spans[0])
    return TaskResult({path: Parquet(columns, columns, _METADATA).write(path, rows)})


def _gather(span: Span, rows: Rows, columns: Sequence[Column]) -> Array:
    words = read_rows(Path(span.path), columns)
    positions = np.arange(len(words))
    if rows.draw:
        positions = np.flatnonzero(rows.draw.assign(span.first_row, len(words)) == rows.split)
    if span.sample:
        positions = positions[span.sample.positions()]
    return take_rows(words, positions[span.skip : span.skip + span.rows])
