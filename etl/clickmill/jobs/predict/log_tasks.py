"""Scores the raw rows of a user's own log, and carries their ids through to the scores."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.log_schema import ID, LogSchema
from clickmill.models.scoring import SCORE, Scorer
from clickmill.runtime.tasks import report_progress
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.formats.base import RawBatch
from clickmill.sources.logs.rows import FEATURE_ROLES, SideTables, convert_rows, side_tables_in
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.sources.readers.logs import read_batches, reject_bad_rows
from clickmill.storage.arrow import numbers_to_arrow


def log_scores(
    scorer: Scorer, split: InputSplit, state: ReadState
) -> Generator[pa.Table, None, None]:
    """Yields the ids and the score of every row, including those that the schema's filter drops.

    A bad row that is skipped has a null score. Labels and weights are not read.
    """
    log: LogSchema = split.info.details.schema_for_file(split.schema.log)
    model = scorer.model
    side_tables = side_tables_in(model.side_tables)
    row_count = 0
    with closing(read_batches(split, state, [*log.feature_inputs, *log.inputs_of(ID)])) as batches:
        for batch in batches:
            ids = _ids(batch, log, side_tables)
            rows, kept = convert_rows(
                batch.table, log, side_tables, batch.bad_rows, roles=FEATURE_ROLES, use_filter=False
            )
            reject_bad_rows(batch, state)
            scores = scorer.score_columns(model.encoder.encode_log_rows(rows), len(rows))
            yield pa.table(ids | {SCORE: _in_place(numbers_to_arrow(scores), kept, batch)})
            row_count += len(batch.bad_rows.is_bad)
            report_progress(row_count, min(1, row_count / split.expected_rows))


def _ids(batch: RawBatch, log: LogSchema, side_tables: SideTables) -> dict[str, pa.Array]:
    """Returns the id columns that the batch has. A row whose features are bad keeps its ids."""
    if not log.with_role(ID):
        return {}
    bad_rows = BadRows(len(batch.bad_rows.is_bad))
    names = [name for name in log.inputs_of(ID) if name in batch.table.column_names]
    rows, kept = convert_rows(
        batch.table.select(names), log, side_tables, bad_rows, roles=[ID], use_filter=False
    )
    batch.bad_rows.absorb(bad_rows, np.arange(len(bad_rows.is_bad)))
    return {name: _in_place(column, kept, batch) for name, column in rows.carried.items()}


def _in_place(values: pa.Array, rows: Array, batch: RawBatch) -> pa.Array:
    """Returns a column with these values in these rows of the batch, and nulls in the others."""
    positions = np.full(len(batch.bad_rows.is_bad), -1)
    if len(rows) == len(positions):
        return values
    positions[rows] = np.arange(len(rows))
    return values.take(pa.array(positions, mask=positions < 0))
