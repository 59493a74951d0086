"""What a model takes in, and how its embeddings are laid out."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import DataError
from clickmill.models.settings import Settings
from clickmill.schema import Column, Schema
from clickmill.transform.metadata import TransformMetadata


@dataclass(frozen=True)
class Inputs:
    dense: list[Column]
    sparse: list[Column]
    schema: Schema
    """The schema of the raw rows that these columns are prepared from."""

    @classmethod
    def of(cls, fit: TransformMetadata) -> "Inputs":
        if any(column.is_optional or column.dtype == "uint32" for column in fit.columns):
            raise DataError(
                f"A model needs ids and no nulls, and the rows were prepared with {fit.recipe}.\n"
                "Run `clickmill prepare --recipe default` first."
            )
        dense = [column for column in fit.columns if not column.ids]
        sparse = [column for column in fit.columns if column.ids]
        return cls(dense, sparse, fit.schema)

    @property
    def are_counts(self) -> list[bool]:
        """Whole numbers may be huge, so a model takes their logarithms, as DLRM does."""
        return [column.dtype == "int32" for column in self.dense]

    @cached_property
    def limits(self) -> Array:
        return np.array([column.ids for column in self.sparse], np.uint32)

    def matrices(self, columns: Mapping[str, Array]) -> tuple[Array, Array]:
        rows = len(columns[self.sparse[0].name])
        dense = np.array([columns[each.name] for each in self.dense], np.float32)
        sparse = np.array([columns[each.name] for each in self.sparse], np.int32)
        return dense.reshape(len(self.dense), rows).T, sparse.T

    def id_problem(self, sparse: Array) -> tuple[int, str] | None:
        """The first row with an id that the Transform does not give, and what is wrong."""
        wrong = sparse.view(np.uint32) >= self.limits
        if not np.count_nonzero(wrong):
            return None
        row, at = np.argwhere(wrong)[0].tolist()
        name, greatest = self.sparse[at].name, self.limits[at] - 1
        return row, f"column {name}: the id {sparse[row, at]} is not from 0 to {greatest}"


@dataclass(frozen=True)
class Shape:
    """All tables lie one after the other in one matrix. A row is a vector, then any weight."""

    inputs: Inputs
    settings: Settings

    @property
    def dim(self) -> int:
        return 0 if self.settings.model == "lr" else self.settings.embedding_dim

    @property
    def has_weights(self) -> bool:
        return self.settings.model in ("lr", "fm", "wdl", "deepfm")

    @property
    def shallow_scale(self) -> float:
        """A factor on the ids' weights and the FM term, which makes them learn more slowly.

        At full speed they take up what each id does alone. The MLP's vectors then stay noise, and
        it needs five times the rows to find an interaction.
        """
        return 0.1 if self.settings.model in ("wdl", "deepfm") else 1.0

    @property
    def width(self) -> int:
        return self.dim + self.has_weights

    @cached_property
    def table_rows(self) -> Array:
        limits = self.inputs.limits.astype(np.int64)
        return np.minimum(limits, self.settings.max_table_rows or limits)

    @cached_property
    def offsets(self) -> Array:
        return np.asarray(np.cumsum(self.table_rows) - self.table_rows)

    @property
    def matrix(self) -> tuple[int, int]:
        return int(self.table_rows.sum()), self.width

    def table(self, index: int) -> slice:
        return slice(int(self.offsets[index]), int(self.offsets[index] + self.table_rows[index]))

    def owners(self, ranks: int) -> list[int]:
        """The rank that holds each table. Large ones even out memory, and the others look-ups."""
        rows, tables, found = [0] * ranks, [0] * ranks, {}
        small = self.matrix[0] / (ranks * len(self.table_rows))
        for index in np.argsort(-self.table_rows, kind="stable").tolist():
            loads = rows if self.table_rows[index] > small else tables
            found[index] = rank = loads.index(min(loads))
            rows[rank], tables[rank] = rows[rank] + int(self.table_rows[index]), tables[rank] + 1
        return [found[index] for index in range(len(found))]

    def folded(self, sparse: Array) -> Array:
        """Each id's row within its table."""
        return sparse % self.table_rows if self.settings.max_table_rows else sparse

    def rows_of(self, sparse: Array) -> Array:
        return np.asarray(self.folded(sparse) + self.offsets)
