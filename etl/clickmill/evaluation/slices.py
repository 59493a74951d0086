"""This module computes the metrics for each value of the column of slices."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.evaluation.row_metrics import RowMetrics, metrics_by_slice
from clickmill.evaluation.scored_rows import SLICE, ScoredRows
from clickmill.storage.arrow import arrow_values

MAX_SLICES = 1000
"""The most frequent values, up to this many, get a slice each. All others share one."""
COUNTING_MEMORY = "400MB"
"""Counting the values spills to disk beyond this much memory."""


@dataclass(frozen=True)
class Slice:
    """The metrics of the rows that have one value."""

    value: str | None
    """The value, or None for the missing cells and for the rest."""
    is_rest: bool
    """Whether these are the rows of all values beyond `MAX_SLICES`."""
    metrics: RowMetrics


def slice_metrics(rows: ScoredRows) -> list[Slice]:
    """Returns the slices, from the most rows to the fewest, and any rest last."""
    values = _most_frequent(rows)

    def slice_numbers(texts: pa.Array) -> Array:
        indices = pc.index_in(texts, value_set=values).fill_null(len(values))
        return arrow_values(indices, np.int32).astype(np.uint16)

    *by_value, rest = metrics_by_slice(rows, slice_numbers, len(values) + 1)
    slices = [
        Slice(value, False, metrics)
        for value, metrics in zip(values.to_pylist(), by_value, strict=True)
    ]
    return [*slices, Slice(None, True, rest)] if rest.rows else slices


def _most_frequent(rows: ScoredRows) -> pa.Array:
    """Returns the most frequent values, with ties in ascending order."""
    import duckdb

    schema = pa.schema([(SLICE, pa.string())])
    config = {
        "memory_limit": COUNTING_MEMORY,
        "threads": 1,
        "temp_directory": str(rows.folder / "spill"),
        "autoinstall_known_extensions": False,
    }
    with duckdb.connect(config=config) as database:  # type: ignore[arg-type]
        database.execute("SET enable_progress_bar = false")
        database.register("rows", pa.RecordBatchReader.from_batches(schema, rows.batches(SLICE)))
        query = f"SELECT {SLICE} FROM rows GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {MAX_SLICES}"
        return pa.array([value for (value,) in database.execute(query).fetchall()], pa.string())
