"""This module defines `clickmill.Clusters`, which labels raw rows without a workspace."""

import os
from pathlib import Path
from typing import Self

import pyarrow as pa

from clickmill.arrays import Array
from clickmill.errors import UsageError
from clickmill.schema import Schema
from clickmill.transform.fitted import parse_table
from clickmill.transform.segments.model import Labeller
from clickmill.transform.segments.stored import SavedClustering, read_clustering

_SOURCE = "The table"


class Clusters:
    """A clustering that `cluster` has saved, which gives any raw rows their clusters.

    It carries its own normalization, so it needs no workspace, and a new fit of the workspace does
    not affect it. Open one with `Clusters.load`, since the class cannot be called directly.

    Attributes:
        columns: The names of the columns that the rows were clustered by.
        names: The names that you gave to clusters with `--rename`, by id.

    Example:
        >>> import clickmill
        >>> import pyarrow.parquet as pq
        >>> clusters = clickmill.Clusters.load("work/clusters/kmeans.json")
        >>> labels = clusters.assign(pq.read_table("new_rows.parquet"))
    """

    columns: tuple[str, ...]
    names: dict[int, str]
    _saved: SavedClustering
    _labeller: Labeller

    def __init__(self) -> None:
        raise UsageError("Clusters come from `cluster`. Open them with Clusters.load(path).")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Opens a saved clustering.

        Args:
            path: A file clusters/NAME.json, or a copy of it. If there is a folder NAME-model beside
                it, as for DBSCAN or a schema with joins, copy that too.

        Raises:
            UsageError: `path` is not a path.
            WorkspaceError: The file is missing or damaged, or it cannot label raw rows.

        Example:
            >>> clusters = clickmill.Clusters.load("work/clusters/kmeans.json")
        """
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"load takes the path of a file clusters/NAME.json, not {path!r}.")
        saved = read_clustering(Path(path).expanduser().absolute())
        saved.check_takes_raw_rows()
        saved.check_files()
        clusters = cls.__new__(cls)
        clusters.columns = tuple(saved.model.space.columns)
        clusters.names = dict(saved.names)
        clusters._saved = saved
        clusters._labeller = saved.labeller()
        return clusters

    def assign(self, table: pa.Table) -> Array:
        """Returns the cluster of each raw row.

        Args:
            table: The raw rows, as for `Transform.apply`. They need only the columns that the
                clustered ones come from, and no label. The schema's `where` drops no row.

        Returns:
            A NumPy array of int32 ids in the order of the rows. DBSCAN's noise is -1.

        Raises:
            UsageError: `table` is not a `pyarrow.Table`.
            DataError: A column is absent or has the wrong type, or a cell is invalid.

        Example:
            >>> row = {f"I{n}": [5] for n in range(1, 14)}
            >>> clusters.assign(pyarrow.table(row)).shape
            (1,)
        """
        if not isinstance(table, pa.Table):
            raise UsageError(f"assign takes a pyarrow.Table, not {type(table).__name__}.")
        schema = self._saved.schema
        if schema.log:
            from clickmill.transform.log_table import parse_log_features

            rows = parse_log_features(table, schema.log, self._saved.folder, _SOURCE)
            return self._labeller.label_log_rows(rows)
        table = _with_all_features(table, schema, self.columns)
        return self._labeller.label_block(parse_table(table, schema, _SOURCE), schema)


def _with_all_features(table: pa.Table, schema: Schema, needed: tuple[str, ...]) -> pa.Table:
    """Adds a column of nulls for each feature that the table lacks and the model does not need."""
    present = {name.strip().lower() for name in table.column_names}
    if not present.issuperset(name.lower() for name in needed):
        return table
    for name in schema.features:
        if name.lower() not in present:
            table = table.append_column(name, pa.nulls(table.num_rows))
    return table
