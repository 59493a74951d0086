"""This module defines a saved clustering, and labels raw rows with it."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array, Block, LogRows
from clickmill.backends import host
from clickmill.counts.parts import StagedPart
from clickmill.schema import Schema
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint
from clickmill.transform.segments.space import ClusterSpace, RawColumn

NOISE = -1
"""DBSCAN gives this label to a row that belongs to no cluster."""
MAX_COORDINATE = 1e15
"""Squares of larger values could overflow float32."""
CORES_FILE = "cores.arrays"
"""This file holds DBSCAN's core points and their clusters."""
_CORES_GROUP = "core points"


class SegmentModel(msgspec.Struct, frozen=True, kw_only=True):
    """What it takes to give a row its cluster. The field names are a stored format."""

    space: ClusterSpace
    cluster_count: int
    centers: list[list[float]] | None = None
    """The centers of KMeans, or None for DBSCAN."""
    eps: float | None = None
    """The radius of DBSCAN, whose core points are in CORES_FILE, or None for KMeans."""

    @property
    def id_count(self) -> int:
        """Returns the number of ids of the segment as a feature. Noise takes the last one."""
        return self.cluster_count + (self.centers is None)

    def fits(self, schema: Schema) -> bool:
        """Returns whether the schema has its columns, and it has a radius or fitting centers."""
        numbers = {axis.name for axis in self.space.numbers}
        categories = {axis.name for axis in self.space.categories}
        if not numbers <= set(schema.dense) or not categories <= set(schema.scalar_categorical):
            return False
        if not self.space.is_valid(has_texts=bool(schema.log)):
            return False
        if self.centers is None:
            return self.eps is not None and not self.space.categories
        widths = [len(center) for center in self.centers]
        if not widths or widths != [self.space.center_width] * self.cluster_count:
            return False
        return bool(np.abs(self.centers).max() <= MAX_COORDINATE)


class Labeller:
    """A function from rows to their clusters. `folder` holds the model's files, if it has any."""

    def __init__(self, model: SegmentModel, folder: Path) -> None:
        self._model = model
        self._layout = model.space.layout
        self._centers = None if model.centers is None else np.array(model.centers, np.float32)
        self._cores = _CorePoints(folder / CORES_FILE, model) if model.centers is None else None

    def label(self, rows: Array) -> Array:
        """Returns the cluster of each row of the model's space, as int32."""
        if not len(rows):
            return np.empty(0, np.int32)
        if self._cores:
            return self._cores.label(rows)
        assert self._centers is not None
        return host().matrix(rows, self._layout).nearest(self._centers).labels()

    def label_block(self, block: Block, schema: Schema) -> Array:
        """Returns the clusters of rows of hashes and integers."""
        columns = {}
        for name in self._model.space.columns:
            index = schema.features.index(name)
            codes = np.where(block.missing[index], -1, np.arange(len(block)))
            columns[name] = RawColumn(block.keys[index], None, codes)
        return self._label_columns(columns, len(block))

    def label_log_rows(self, rows: LogRows) -> Array:
        """Returns the clusters of rows of a user's log."""
        columns = {}
        for name in self._model.space.columns:
            column = rows.features[name]
            columns[name] = RawColumn(column.keys, column.texts, column.indices.astype(np.intp) - 1)
        return self._label_columns(columns, len(rows))

    def label_part(self, part: StagedPart) -> Array:
        """Returns the clusters of a staged part, whose codes must be in host memory."""
        columns = {
            name: RawColumn(part[name].keys, part[name].texts, part[name].unpacked_codes())
            for name in self._model.space.columns
        }
        return self._label_columns(columns, len(next(iter(columns.values())).codes))

    def _label_columns(self, columns: Mapping[str, RawColumn], row_count: int) -> Array:
        return self.label(self._model.space.rows(columns, row_count))


def write_cores(path: Path, rows: Array, clusters: Array) -> FileFingerprint:
    """Writes DBSCAN's distinct core points with their clusters."""
    return write_arrays(path, [(_CORES_GROUP, [rows.reshape(-1), clusters.astype(np.int32)])])


class _CorePoints:
    """DBSCAN's core points, in a k-d tree that is built when they are loaded."""

    def __init__(self, path: Path, model: SegmentModel) -> None:
        from clickmill.clustering.trees import build_tree, group_nodes
        from clickmill.runtime.executors.threads import ThreadPool

        assert model.eps is not None
        self._eps = model.eps
        [[cells, clusters]] = map_arrays(path, [_CORES_GROUP])[_CORES_GROUP]
        self._tree = None
        if len(clusters):
            rows = cells.reshape(len(clusters), -1)
            with closing(ThreadPool(1)) as pool:
                self._tree, order = build_tree(rows, np.arange(len(rows)), pool)
            self._groups = group_nodes(clusters[order])

    def label(self, rows: Array) -> Array:
        from clickmill.clustering.searches import nearest_groups
        from clickmill.runtime.executors.threads import ThreadPool

        if self._tree is None:
            return np.full(len(rows), NOISE, np.int32)
        with closing(ThreadPool(1)) as pool:
            points = np.arange(len(rows))
            labels = nearest_groups(self._tree, self._groups, rows, points, self._eps, pool)
        return labels.astype(np.int32, copy=False)
