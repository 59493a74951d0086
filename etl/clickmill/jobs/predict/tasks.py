"""What the workers of `predict` run."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array, Block
from clickmill.errors import DataError, WorkspaceError
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.models.scoring import Scorer
from clickmill.models.stored import Model
from clickmill.runtime.tasks import report_progress
from clickmill.sources.input_splits import InputSplit
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.parquet import BATCH_ROWS, open_parquet
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage.arrow import arrow_values, numbers_to_arrow
from clickmill.storage.files import FileFingerprint, atomic_write_path, fingerprint_file
from clickmill.storage.remote.urls import Location
from clickmill.workspace.journal import TaskResult

MIN_JUDGED_ROWS, LOW_IDS = 100, 1000
SCORES = pa.schema([pa.field("score", pa.float32())])


@dataclass(frozen=True)
class CheckedModel:
    """A version as the client found it when it compared the checksums."""

    folder: Path
    identity: str
    files: tuple[tuple[str, FileFingerprint], ...]

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.folder, model.identity, tuple(model.checked.items()))


def score_raw(
    checked: CheckedModel, split: InputSplit, reading: ReadSettings, piece: Path
) -> TaskResult:
    reader = SplitReader(split, reading)

    def scores(scorer: Scorer) -> Iterator[pa.Array]:
        model, scored, rejected = scorer.model, 0, 0
        gaps: list[int] = []  # For each bad row, how many rows of the next block come before it.
        with closing(reader.read()) as items:
            for item in items:
                if isinstance(item, Rejection):
                    # The lines of a text also count its header and blank lines, which are no rows.
                    good = reader.position.parsed if split.text else item.line - 1 - rejected
                    gaps.append(good - scored)
                    rejected += 1
                    continue
                assert isinstance(item, Block)
                if _holds_ids(item, split):
                    raise DataError(
                        f"{split.file} seems to be prepared already: its categories are small "
                        "numbers, not hashes.\nGive the raw logs, or files as `prepare` wrote them."
                    )
                found = scorer(*model.shape.inputs.matrices(model.encoder.encode(item)))
                yield _with_nulls(found, gaps)
                scored, gaps = scored + len(item), []
                report_progress(reader.position.lines, reader.done)
        if gaps:
            yield _with_nulls(np.empty(0, np.float32), gaps)

    with _scoring(checked) as scorer:
        rows = _write(piece, scores(scorer))
    rejected = reader.position.rejected
    return TaskResult(
        {piece: fingerprint_file(piece)}, {"rows": rows - rejected, "rejected": rejected}
    )


def _with_nulls(scores: Array, gaps: list[int]) -> pa.Array:
    if not gaps:
        return numbers_to_arrow(scores)
    is_null = np.insert(np.zeros(len(scores), np.bool_), gaps, True)
    return numbers_to_arrow(np.insert(scores, gaps, 0), is_null)


def score_prepared(checked: CheckedModel, path: Location, piece: Path) -> TaskResult:
    def scores(scorer: Scorer) -> Iterator[pa.Array]:
        inputs = scorer.model.shape.inputs
        columns = [*inputs.dense, *inputs.sparse]
        with open_parquet(path) as file:
            types = {field.name: field.type for field in file.schema_arrow}
            if wrong := [
                c.name for c in columns if types.get(c.name) != pa.from_numpy_dtype(c.dtype)
            ]:
                raise DataError(
                    f"{path}, column {wrong[0]}: it is not as `prepare` wrote it.\n"
                    "Give the raw logs."
                )
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                if wrong := [c.name for c in columns if batch[c.name].null_count]:
                    raise DataError(
                        f"{path}, column {wrong[0]}: it has nulls, which `prepare` did not write.\n"
                        "Give the raw logs."
                    )
                dense, sparse = inputs.matrices(
                    {c.name: arrow_values(batch[c.name], c.dtype) for c in columns}
                )
                if problem := inputs.find_invalid_id(sparse):
                    raise DataError(f"{path}, {problem[1]}.\nGive the raw logs.")
                yield numbers_to_arrow(scorer(dense, sparse))

    with _scoring(checked) as scorer:
        rows = _write(piece, scores(scorer))
    report_progress(rows, 1)
    return TaskResult({piece: fingerprint_file(piece)}, {"rows": rows, "rejected": 0})


def score_decoded(checked: CheckedModel, part: DecodedPart, piece: Path) -> TaskResult:
    def scores(scorer: Scorer) -> Iterator[pa.Array]:
        model, block = scorer.model, part.decode()
        for first in range(0, len(block), BATCH_ROWS):
            columns = model.encoder.encode(block[first : first + BATCH_ROWS])
            yield numbers_to_arrow(scorer(*model.shape.inputs.matrices(columns)))

    with _scoring(checked) as scorer:
        rows = _write(piece, scores(scorer))
    report_progress(rows, 1)
    return TaskResult({piece: fingerprint_file(piece)}, {"rows": rows, "rejected": 0})


def _holds_ids(block: Block, split: InputSplit) -> bool:
    """Tools that copy Parquet drop the metadata that would tell.

    Half of all hashes are above 2**31, and hardly any is small, so hashes do not pass for ids.
    """
    categories = block.keys[len(split.schema.dense) :]
    is_judged = not split.text or len(block) >= MIN_JUDGED_ROWS
    is_complete = is_judged and not block.missing.any()
    return bool(
        is_complete and (categories.min(axis=1) < LOW_IDS).all() and categories.max() < 1 << 31
    )


@contextmanager
def _scoring(checked: CheckedModel) -> Iterator[Scorer]:
    """Fails if the version is written over, so that its scores never count as a finished piece."""
    model = _opened(checked)
    model.check_unchanged()
    try:
        yield _scorer(model)
    finally:  # The change is also the cause of whatever else went wrong.
        model.check_unchanged()


@lru_cache(maxsize=1)
def _opened(checked: CheckedModel) -> Model:
    """A worker may outlive a version, and see another take its place."""
    model = Model(checked.folder)
    if model.identity != checked.identity:
        raise WorkspaceError(
            f"{checked.folder} was replaced while the model was in use.\nRun the command again."
        )
    model.checked = dict(checked.files)
    return model


@lru_cache(maxsize=1)
def _scorer(model: Model) -> Scorer:
    return Scorer(model)


def _write(path: Path, scores: Iterable[pa.Array]) -> int:
    rows = 0
    with (
        atomic_write_path(path) as draft,
        pq.ParquetWriter(draft, SCORES, use_dictionary=False) as writer,
    ):
        for some in scores:
            writer.write_table(pa.Table.from_arrays([some], schema=SCORES))
            rows += len(some)
    return rows
