"""Defines the Parquet copies to which a graph's sources are reduced, whatever their form.

A *key* is whatever identifies a node in the source. `row` numbers the rows of all files in order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import DataError
from clickmill.storage.files import atomic_write_path, fingerprint_file
from clickmill.workspace.journal import TaskResult

FEATURES_SCHEMA = pa.schema({"row": pa.int64(), "field": pa.int32(), "word": pa.large_string()})


def edges_schema(key_type: pa.DataType) -> pa.Schema:
    """Returns the columns of a copy of edges. `clicks` counts the rows that one stands for."""
    numbers = {"weight": pa.float64(), "row": pa.int64(), "clicks": pa.int64()}
    return pa.schema({"source": key_type, "target": key_type, **numbers})


def nodes_schema(key_type: pa.DataType) -> pa.Schema:
    """Returns the columns of a copy of nodes."""
    texts = dict.fromkeys(["node", "column", "class"], pa.large_string())
    return pa.schema({"key": key_type, **texts, "row": pa.int64()})


@dataclass(frozen=True)
class Copies:
    """The copies of one graph."""

    edges: list[Path]
    nodes: list[Path]
    """If this is empty, the nodes are those that the edges name."""
    features: list[Path]
    skipped_rows: int
    keeps_unlinked_nodes: bool
    """Whether a node without any edge is part of the graph."""
    kinds: Sequence[str] = ()
    """If the edges alone name nodes of two kinds, their columns. A key then starts with 1 or 2."""


class Explainer(Protocol):
    """The source's account of faults that only the whole graph shows. None lets it go on."""

    def repeated_node(self, node: str, first_row: int, row: int) -> DataError | None:
        """Returns the error for a node that two rows have."""

    def unknown_node(self, node: str, row: int) -> DataError | None:
        """Returns the error for an edge to a node that is not among the nodes."""

    def feature_name(self, field: int) -> str:
        """Returns the file and the column of a feature's `field`, for a message."""


@contextmanager
def copy_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[Sequence[Any]], None]]:
    """Yields a function that appends rows to a new copy, given their columns."""
    with (
        atomic_write_path(path) as temporary,
        pq.ParquetWriter(temporary, schema, compression="zstd", use_dictionary=False) as writer,
    ):
        yield lambda columns: writer.write_table(pa.table(list(columns), schema=schema))


def task_result(paths: Sequence[Path], details: Any = None) -> TaskResult:
    """Returns the result of a task that has written these files."""
    return TaskResult({path: fingerprint_file(path) for path in paths}, details)
