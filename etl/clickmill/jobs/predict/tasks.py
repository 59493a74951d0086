"""Holds the tasks of `predict`. Each scores some rows on a worker, and writes one Parquet chunk."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array, Block
from clickmill.errors import DataError, WorkspaceError
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.models.scoring import MATRIX_ROWS, SCORE, Scorer
from clickmill.models.stored import Model
from clickmill.runtime.tasks import report_progress
from clickmill.sources.parquet.files import open_parquet
from clickmill.sources.parquet.slow_path import BATCH_ROWS
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.storage.files import FileFingerprint, atomic_write_path, fingerprint_file
from clickmill.storage.remote.urls import Location
from clickmill.transform.encoder import ID_LIST
from clickmill.workspace.details import Details
from clickmill.workspace.journal import TaskResult

SCORE_SCHEMA = pa.schema([pa.field(SCORE, pa.float32())])
"""The Arrow schema of the scores. Any ids come before them."""
SMALL_ID_LIMIT = 1000
"""Prepared rows have an id below this in every column, since frequent values get small ids."""
LARGE_HASH_MIN = 1 << 31
"""Half of all hashes are at least this large, and no id is."""
MIN_TEXT_ROWS_FOR_ID_CHECK = 100
"""A block of text with fewer rows is never taken for prepared rows."""


class ChunkDetails(Details, frozen=True, kw_only=True):
    """What a task records in the task journal. The field names are a stored format."""

    rows: int
    """The number of rows that have a score."""
    rejected: int
    """The number of bad rows, whose score is null."""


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


def score_raw(
    model: VerifiedModel, split: InputSplit, read_settings: ReadSettings, chunk_path: Path
) -> TaskResult:
    """Scores an input split of raw rows. Each bad row that the reader skips gets a null score."""
    reader = SplitReader(split, read_settings)

    def compute_scores(scorer: Scorer) -> Iterator[pa.Table]:
        if not split.schema.log:
            return map(_with_ids, _raw_scores(split, reader, scorer))
        from clickmill.jobs.predict.log_tasks import log_scores

        return reader.read_with(partial(log_scores, scorer))

    row_count = _write_chunk(chunk_path, model, compute_scores)
    rejected = reader.position.rejected
    return _task_result(chunk_path, ChunkDetails(rows=row_count - rejected, rejected=rejected))


def score_prepared(model: VerifiedModel, path: Location, chunk_path: Path) -> TaskResult:
    """Scores a Parquet file that the model's own transform has prepared."""
    row_count = _write_chunk(chunk_path, model, partial(_prepared_scores, path))
    report_progress(row_count, 1)
    return _task_result(chunk_path, ChunkDetails(rows=row_count, rejected=0))


def score_decoded(model: VerifiedModel, part: DecodedPart, chunk_path: Path) -> TaskResult:
    """Scores a file that another transform has prepared, by decoding it to raw values first."""
    row_count = _write_chunk(chunk_path, model, partial(_decoded_scores, part))
    report_progress(row_count, 1)
    return _task_result(chunk_path, ChunkDetails(rows=row_count, rejected=0))


def _raw_scores(split: InputSplit, reader: SplitReader, scorer: Scorer) -> Iterator[pa.Array]:
    scored_count = 0
    rejected_count = 0
    # The reader yields a bad row before the block that it belongs in. This list holds, for each
    # such row, the number of that block's rows that come before it.
    null_positions: list[int] = []
    with closing(reader.read()) as items:
        for item in items:
            if isinstance(item, Rejection):
                if split.text:  # Here a line number also counts the header and blank lines.
                    good_rows_before = reader.position.parsed
                else:
                    good_rows_before = item.line - 1 - rejected_count
                assert good_rows_before >= scored_count, "A reader yielded a bad row too late."
                null_positions.append(good_rows_before - scored_count)
                rejected_count += 1
                continue
            assert isinstance(item, Block)
            if _looks_prepared(item, split):
                raise DataError(
                    f"{split.file} seems to be prepared already: its categories are small "
                    "numbers, not hashes.\nGive the raw logs, or files as `prepare` wrote them."
                )
            yield _insert_nulls(_score_block(scorer, item), null_positions)
            scored_count += len(item)
            null_positions = []
            report_progress(reader.position.lines, reader.fraction_done)
    if null_positions:
        yield _insert_nulls(np.empty(0, np.float32), null_positions)


def _with_ids(scores: pa.Array, ids: Mapping[str, pa.Array] | None = None) -> pa.Table:
    columns = {**(ids or {}), SCORE: scores}
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _prepared_scores(path: Location, scorer: Scorer) -> Iterator[pa.Table]:
    inputs = scorer.model.shape.inputs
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
            ids = {name: batch[name] for name in inputs.schema.ids if name in arrow_types}
            yield _with_ids(numbers_to_arrow(scorer(dense, sparse)), ids)


def _decoded_scores(part: DecodedPart, scorer: Scorer) -> Iterator[pa.Table]:
    block = part.decode()
    for start in range(0, len(block), BATCH_ROWS):
        yield _with_ids(numbers_to_arrow(_score_block(scorer, block[start : start + BATCH_ROWS])))


def _score_block(scorer: Scorer, block: Block) -> Array:
    """Prepares raw rows with the model's transform, and returns their scores."""
    return scorer.score_columns(scorer.model.encoder.encode(block), len(block))


def _insert_nulls(scores: Array, positions: list[int]) -> pa.Array:
    """Returns the scores as an Arrow array, with a null inserted before each of these indices."""
    if not positions:
        return numbers_to_arrow(scores)
    is_null = np.insert(np.zeros(len(scores), np.bool_), positions, True)
    return numbers_to_arrow(np.insert(scores, positions, 0), is_null)


def _looks_prepared(block: Block, split: InputSplit) -> bool:
    """Returns whether rows that were read as raw seem to hold ids, and not hashes.

    A tool that copies prepared rows drops the metadata that marks them. The Parquet reader catches
    ids in numeric columns, with `sources.parquet.prepared_ids`. This check runs on parsed keys, so
    it also catches ids that were written as text. Their decimal digits are then read as hex, which
    can take them beyond that module's bounds. It relies instead on prepared rows having no missing
    cell, a small id in every column, and no value in the upper half of the hashes' range.
    """
    if split.text and len(block) < MIN_TEXT_ROWS_FOR_ID_CHECK:
        return False
    if block.missing.any():
        return False
    categories = block.keys[len(split.schema.dense) :]
    has_small_id_in_every_column = (categories.min(axis=1) < SMALL_ID_LIMIT).all()
    return bool(has_small_id_in_every_column and categories.max() < LARGE_HASH_MIN)


def _write_chunk(
    path: Path, verified: VerifiedModel, compute_scores: Callable[[Scorer], Iterable[pa.Table]]
) -> int:
    """Writes the scores that `compute_scores` yields to a Parquet file, and returns their number.

    This fails if the model's files change meanwhile, so such scores never count as finished.
    """
    model = _open_model(verified)
    model.check_unchanged()
    row_count = 0
    try:
        scorer = _load_scorer(model)
        tables = iter(compute_scores(scorer))
        first = next(tables, pa.Table.from_batches([], SCORE_SCHEMA))
        with (
            atomic_write_path(path) as temporary_path,
            pq.ParquetWriter(temporary_path, first.schema, use_dictionary=False) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                row_count += len(table)
    finally:  # After an error too, since a change of the model would be that error's cause.
        model.check_unchanged()
    return row_count


def _task_result(chunk_path: Path, details: ChunkDetails) -> TaskResult:
    return TaskResult({chunk_path: fingerprint_file(chunk_path)}, details.to_dict())


@lru_cache(maxsize=1)
def _open_model(verified: VerifiedModel) -> Model:
    """Opens the version once in each worker. Raises if its folder now holds another version."""
    model = Model(verified.folder)
    if model.identity != verified.identity:
        raise WorkspaceError(
            f"{verified.folder} was replaced while the model was in use.\nRun the command again."
        )
    model.checked = dict(verified.files)
    return model


@lru_cache(maxsize=1)
def _load_scorer(model: Model) -> Scorer:
    """Loads the model's weights once in each worker."""
    return Scorer(model)
