"""The tasks that give raw rows their clusters."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, Block, LogRows
from clickmill.jobs.row_output.chunks import chunk_result, write_chunk
from clickmill.jobs.row_output.raw_rows import raw_results
from clickmill.runtime.tasks import report_progress
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.transform.segments.model import NOISE
from clickmill.transform.segments.stored import SavedClustering
from clickmill.workspace.journal import TaskResult

CLUSTER_FIELD = pa.field("cluster", pa.int32())


class _ClusterFunction:
    """The `RowFunction` of a saved clustering."""

    column = CLUSTER_FIELD.name
    dtype = "int32"

    def __init__(self, clustering: SavedClustering) -> None:
        self.side_tables = clustering.folder
        self._schema = clustering.schema
        self._labeller = clustering.labeller()

    def of_block(self, block: Block) -> Array:
        return self._labeller.label_block(block, self._schema)

    def of_log_rows(self, rows: LogRows) -> Array:
        return self._labeller.label_log_rows(rows)


def assign_split(
    clustering: SavedClustering,
    settings: ReadSettings,
    keep: Sequence[str],
    split: InputSplit,
    chunk_path: Path,
) -> TaskResult:
    """Writes the clusters of an input split as a chunk of the output."""
    reader = SplitReader(split, settings)
    tables = raw_results(split, reader, _ClusterFunction(clustering), keep)
    row_count = write_chunk(chunk_path, tables)
    return chunk_result(chunk_path, row_count, reader.position.rejected)


def count_clusters(
    clusterings: Sequence[SavedClustering], settings: ReadSettings, split: InputSplit
) -> TaskResult:
    """Returns, as its details, each clustering's rows in each cluster and then in the noise.

    It takes the rows that `prepare` would, so it leaves out those that the schema's filter drops.
    """
    functions = [_ClusterFunction(clustering) for clustering in clusterings]
    sizes = [np.zeros(each.model.cluster_count + 1, np.int64) for each in clusterings]
    reader = SplitReader(split, settings)
    with closing(reader.read()) as items:
        for item in items:
            if isinstance(item, Block | LogRows):
                for function, totals in zip(functions, sizes, strict=True):
                    labels = (
                        function.of_block(item)
                        if isinstance(item, Block)
                        else function.of_log_rows(item)
                    )
                    totals += np.roll(np.bincount(labels - NOISE, minlength=len(totals)), NOISE)
                report_progress(reader.position.lines, reader.fraction_done)
    return TaskResult(details=[totals.tolist() for totals in sizes])
