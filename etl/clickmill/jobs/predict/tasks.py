"""Holds the tasks of `predict`. Each scores some rows on a worker, and writes one Parquet chunk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import pyarrow as pa

from clickmill.arrays import Array, Block, LogRows
from clickmill.errors import DataError, WorkspaceError
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.row_output.chunks import chunk_result, write_chunk
from clickmill.jobs.row_output.raw_rows import raw_column, raw_results
from clickmill.models.scoring import MATRIX_ROWS, SCORE, Scorer
from clickmill.models.shape import ModelInputs
from clickmill.models.stored import Model
from clickmill.runtime.tasks import report_progress
from clickmill.sources.parquet.files import open_parquet
from clickmill.sources.parquet.slow_path import BATCH_ROWS
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.storage.files import FileFingerprint
from clickmill.storage.remote.urls import Location
from clickmill.transform.encoder import ID_LIST
from clickmill.workspace.journal import TaskResult

SCORE_FIELD = pa.field(SCORE, pa.float32())


@dataclass(frozen=True)
class VerifiedModel:
    """A reference to a model version whose checksums the client has verified.

    It lets a worker open the version, and notice any change, without verifying the files again.
    """

    folder: Path
    identity: str
    files: tuple[tuple[str, FileFingerprint], ...]
    """The name and fingerprint of each verified file. Unlike a dict, this can be a cache key."""

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Returns the reference to a model on which `check` has been called."""
        return cls(model.folder, model.identity, tuple(model.checked.items()))

    def open(self) -> Model:
        """Opens the version, or raises if its folder now holds another."""
        model = Model(self.folder)
        if model.identity != self.identity:
            raise WorkspaceError(
                f"{self.folder} was replaced while the model was in use.\nRun the command again."
            )
        model.checked = dict(self.files)
        return model


@dataclass(frozen=True)
class _ScoreFunction:
    """The `RowFunction` of a model, which prepares raw rows with the model's own transform."""

    scorer: Scorer
    column = SCORE
    dtype = "float32"

    @property
    def side_tables(self) -> Path:
        return self.scorer.model.side_tables

    def of_block(self, block: Block) -> Array:
        return self.scorer.score_columns(self.scorer.model.encoder.encode(block), len(block))

    def of_log_rows(self, rows: LogRows) -> Array:
        return self.scorer.score_columns(self.scorer.model.encoder.encode_log_rows(rows), len(rows))


def score_raw(
    model: VerifiedModel,
    read_settings: ReadSettings,
    keep: Sequence[str],
    split: InputSplit,
    chunk_path: Path,
) -> TaskResult:
    """Scores an input split of raw rows. Each bad row that the reader skips gets a null score."""
    reader = SplitReader(split, read_settings)
    row_count = _write_chunk(
        chunk_path, model, lambda scorer: raw_results(split, reader, _ScoreFunction(scorer), keep)
    )
    return chunk_result(chunk_path, row_count, reader.position.rejected)


def score_prepared(
    model: VerifiedModel, path: Location, keep: Sequence[str], chunk_path: Path
) -> TaskResult:
    """Scores a Parquet file that the model's own transform has prepared."""
    row_count = _write_chunk(chunk_path, model, partial(_prepared_scores, path, keep))
    report_progress(row_count, 1)
    return chunk_result(chunk_path, row_count)


def score_decoded(
    model: VerifiedModel, part: DecodedPart, keep: Sequence[str], chunk_path: Path
) -> TaskResult:
    """Scores a file that another transform has prepared, by decoding it to raw values first."""
    row_count = _write_chunk(chunk_path, model, partial(_decoded_scores, part, keep))
    report_progress(row_count, 1)
    return chunk_result(chunk_path, row_count)


def _with_ids(scores: pa.Array, ids: Mapping[str, pa.Array] | None = None) -> pa.Table:
    columns = {**(ids or {}), SCORE: scores}
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _prepared_scores(path: Location, keep: Sequence[str], scorer: Scorer) -> Iterator[pa.Table]:
    inputs = scorer.model.shape.inputs
    for batch, matrices in read_prepared(path, inputs):
        names = [name for name in (*inputs.schema.ids, *keep) if name in batch.schema.names]
        ids = {name: batch[name] for name in names}
        yield _with_ids(numbers_to_arrow(scorer(*matrices)), ids)


def read_prepared(
    path: Location, inputs: ModelInputs
) -> Iterator[tuple[pa.RecordBatch, tuple[Array, Array]]]:
    """Yields a prepared file's batches with their input matrices, after checking their values."""
    columns = inputs.stored_columns
    with open_parquet(path) as file:
        arrow_types = {field.name: field.type for field in file.schema_arrow}
        for column in columns:
            expected = ID_LIST if column.max_items else pa.from_numpy_dtype(column.dtype)
            if arrow_types.get(column.name) != expected:
                raise DataError(
                    f"{path}, column {column.name}: it is not as `prepare` wrote it.\n"
                    "Give the raw logs."
                )
        for batch in file.iter_batches(MATRIX_ROWS, use_threads=False):
            values = {}
            for column in columns:
                array = batch[column.name]
                if array.null_count:
                    raise DataError(
                        f"{path}, column {column.name}: it has nulls, which `prepare` did not "
                        "write.\nGive the raw logs."
                    )
                values[column.name] = array
            dense, sparse = inputs.matrices(values, len(batch))
            if invalid_id := inputs.find_invalid_id(sparse):
                _, problem = invalid_id
                raise DataError(f"{path}, {problem}.\nGive the raw logs.")
            yield batch, (dense, sparse)


def _decoded_scores(part: DecodedPart, keep: Sequence[str], scorer: Scorer) -> Iterator[pa.Table]:
    block = part.decode()
    for start in range(0, len(block), BATCH_ROWS):
        rows = block[start : start + BATCH_ROWS]
        kept = {name: raw_column(rows, part.schema, name) for name in keep}
        yield _with_ids(numbers_to_arrow(_ScoreFunction(scorer).of_block(rows)), kept)


def _write_chunk(
    path: Path, verified: VerifiedModel, compute_scores: Callable[[Scorer], Iterable[pa.Table]]
) -> int:
    """Writes the scores that `compute_scores` yields to a Parquet file, and returns their number.

    This fails if the model's files change meanwhile, so such scores never count as finished.
    """
    model = _open_model(verified)
    model.check_unchanged()
    try:
        return write_chunk(path, compute_scores(_load_scorer(model)))
    finally:  # After an error too, since a change of the model would be that error's cause.
        model.check_unchanged()


@lru_cache(maxsize=1)
def _open_model(verified: VerifiedModel) -> Model:
    """Opens the version once in each worker."""
    return verified.open()


@lru_cache(maxsize=1)
def _load_scorer(model: Model) -> Scorer:
    """Loads the model's weights once in each worker."""
    return Scorer(model)
