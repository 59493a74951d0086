"""This module reads the Parquet files that hold the labels and each model's scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import arrow_values

LABEL = "label"
"""The column of labels, as uint8."""
GROUP = "group"
"""The optional column with a 64-bit hash of each row's group. It is null for a missing value."""
SLICE = "slice"
"""The optional column with the text of each row's slice."""
BATCH_CELLS = 1 << 20
"""About this many scores are read at a time."""


def score_column(model: int) -> str:
    """Returns the name of the float32 column with the scores of the model that has this index."""
    return f"score_{model}"


@dataclass(frozen=True)
class ScoredRows:
    """Labelled rows that several models have scored."""

    files: Sequence[Path]
    model_count: int
    folder: Path
    """The folder for temporary files."""

    def batches(self, *names: str, models: Sequence[int] = ()) -> Iterator[pa.RecordBatch]:
        """Yields the named columns and these models' scores, in batches that are not empty."""
        columns = [*names, *map(score_column, models)]
        batch_rows = BATCH_CELLS // max(1, len(models))
        for path in self.files:
            with open_parquet(path) as file:
                if file.metadata.num_rows:
                    yield from file.iter_batches(batch_rows, columns=columns, use_threads=False)


def clicks_of(batch: pa.RecordBatch) -> Array:
    """Returns whether each row of a batch is a click."""
    return np.asarray(arrow_values(batch[LABEL], np.uint8) != 0)


def scores_of(batch: pa.RecordBatch, model: int) -> Array:
    """Returns one model's scores of a batch."""
    return arrow_values(batch[score_column(model)], np.float32)
