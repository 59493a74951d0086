"""Finds the columns that --group-by and --slice name, and reads their raw values as text."""

import enum
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array, Block, DistinctColumn, LogRows
from clickmill.errors import UsageError
from clickmill.jobs.holdout.segments import open_segments
from clickmill.jobs.row_output.raw_rows import raw_column
from clickmill.jobs.saved_clusterings import open_clustering
from clickmill.schema import Schema
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.transform.segments.model import Labeller
from clickmill.transform.segments.stored import SavedClustering
from clickmill.workspace.layout import CLUSTERS

SEGMENT_WORDS = "segment", "segments", "cluster", "clusters"
"""These stand for the workspace's default clustering, unless a column has that name."""


class Kind(enum.Enum):
    """The place that a column's values come from."""

    CARRIED = enum.auto()
    """The prepared rows hold the values as they are, as for an id or a label."""
    FEATURE = enum.auto()
    """The values are those of a feature before the transform, so no rare ones are merged."""
    RAW = enum.auto()
    """The values are the cells of a column of the raw files."""
    SEGMENT = enum.auto()


@dataclass(frozen=True)
class RowColumn:
    """A column by which rows are grouped or sliced."""

    name: str
    kind: Kind
    clustering: SavedClustering | None = None


def find_column(root: Path, schema: Schema, name: str, flag: str) -> RowColumn:
    """Returns the schema's column of this name, or else a clustering, or else a raw column."""
    by_lower_case = {each.lower(): each for each in schema.output_order}
    known = name if name in schema.output_order else by_lower_case.get(name.lower())
    if known in schema.lists:
        raise UsageError(f"{known} holds lists, and {flag} needs one value in each row.")
    if known in schema.features:
        return RowColumn(known, Kind.FEATURE)
    if known:
        return RowColumn(known, Kind.CARRIED)
    if (root / CLUSTERS / f"{name}.json").is_file() or name.lower().endswith(".json"):
        return RowColumn(name, Kind.SEGMENT, open_segments(root, name, schema))
    if name.lower() in SEGMENT_WORDS and any((root / CLUSTERS).glob("*.json")):
        return RowColumn(name, Kind.SEGMENT, open_segments(root, _default_clustering(root), schema))
    if schema.log:
        return RowColumn(name, Kind.RAW)
    raise UsageError(
        f"{flag} names {name}, which is neither a column nor a clustering in {root / CLUSTERS}.\n"
        f"The columns are {schema.describe_features()}."
    )


class ColumnReader:
    """A reader of one column's values, as strings in which a missing cell is a null."""

    def __init__(self, column: RowColumn, schema: Schema) -> None:
        self.column = column
        self._schema = schema
        self._labeller: Labeller | None = None
        if column.clustering:
            self._labeller = column.clustering.labeller()

    def of_block(self, block: Block) -> pa.Array:
        """Returns the values in rows of integers and hashes."""
        if self._labeller:
            return as_text(numbers_to_arrow(self._labeller.label_block(block, self._schema)))
        return as_text(raw_column(block, self._schema, self.column.name))

    def of_log_rows(self, rows: LogRows) -> pa.Array:
        """Returns the values in rows of a user's log. The column must not be `Kind.RAW`."""
        name = self.column.name
        if self._labeller:
            return as_text(numbers_to_arrow(self._labeller.label_log_rows(rows)))
        if name == self._schema.label:
            return as_text(numbers_to_arrow(rows.labels))
        if self.column.kind is Kind.CARRIED:
            return as_text(rows.carried.get(name, pa.nulls(len(rows))))
        return _feature_texts(rows.features[name])


def as_text(values: pa.Array) -> pa.Array:
    """Returns values as strings, or raises a UsageError if they have no such form."""
    try:
        return values.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise UsageError(
            f"--group-by and --slice need one number or text in each row, not {values.type}."
        ) from None


def hash_texts(texts: pa.Array) -> pa.Array:
    """Returns a 64-bit hash of each text, and a null for a null."""
    encoded = texts.cast(pa.binary()).dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in distinct)
    return numbers_to_arrow(np.frombuffer(digests, np.uint64)).take(encoded.indices)


def _feature_texts(feature: DistinctColumn) -> pa.Array:
    texts = feature.texts
    if texts is None:
        texts = numbers_to_arrow(feature.keys)
    indices: Array = feature.indices.astype(np.int64) - 1
    return pc.take(as_text(texts), numbers_to_arrow(indices, indices < 0))


def _default_clustering(root: Path) -> str:
    return open_clustering(root, None).path.stem
