"""This module defines embeddings.parquet, which holds each node's name and learned vector."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.errors import DataError, WorkspaceError
from clickmill.models.stored import SplitDay
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage import documents

FORMAT = 1
VECTORS_FILE = "embeddings.parquet"
METRICS_FILE = "metrics.json"
ORIGIN_KEY = b"clickmill.graph"
"""The key under which the file's metadata holds its `Origin`."""
BATCH_ROWS = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What the vectors were learned from. The field names are a stored format."""

    format: int = FORMAT
    graph: str
    """The key of the graph."""
    columns: list[str]
    """The two columns whose values are the nodes, or none if the nodes are of one kind."""
    shares_values: bool
    """Whether the two columns have one vocabulary. All nodes then count as the first column's."""
    days: list[SplitDay]
    """The days whose clicks made the edges. It is empty for a graph from files."""


class VectorsFile:
    """A file of vectors that `graph train` wrote."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise WorkspaceError(f"There is no {path}.\nRun `clickmill graph train` first.")
        self.path = path
        with open_parquet(path) as file:
            schema = file.schema_arrow
        remedy = "Use a file that `clickmill graph train` wrote, as it is."
        origin = (schema.metadata or {}).get(ORIGIN_KEY)
        if not origin or not {"node", "column", "embedding"} <= set(schema.names):
            raise DataError(f"{path} does not say what its vectors were learned from.\n{remedy}")
        self.origin = documents.decode(origin, Origin, newest=FORMAT, path=path, remedy=remedy)

    def batches(self, *columns: str) -> Iterator[pa.RecordBatch]:
        """Yields all rows, with these columns."""
        with open_parquet(self.path, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, columns=list(columns))


def vectors_of(batch: pa.RecordBatch) -> Array:
    """Returns the vectors of a batch that is not empty, as a matrix."""
    return np.asarray(batch["embedding"].flatten()).reshape(len(batch), -1)
