"""This module describes a model's input columns and the layout of its embedding matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import DataError
from clickmill.models.settings import ModelSettings
from clickmill.schema import Column, Schema
from clickmill.transform.metadata import TransformMetadata


@dataclass(frozen=True)
class ModelInputs:
    """The prepared columns that a model reads: `dense` ones hold numbers, and `sparse` ones ids."""

    dense: list[Column]
    sparse: list[Column]
    schema: Schema
    """The schema of the raw rows that these columns are prepared from."""

    @classmethod
    def from_transform(cls, transform: TransformMetadata) -> "ModelInputs":
        """Returns a transform's output columns, or raises if they can hold nulls or raw hashes."""
        columns = transform.columns
        if any(column.is_optional or column.dtype == "uint32" for column in columns):
            raise DataError(
                "A model needs ids and no nulls, but the rows were prepared with the recipe "
                f"{transform.recipe}.\nRun `clickmill prepare --recipe default` first."
            )
        return cls(
            dense=[column for column in columns if not column.ids],
            sparse=[column for column in columns if column.ids],
            schema=transform.schema,
        )

    @property
    def is_integer_column(self) -> list[bool]:
        """Returns whether each dense column holds integers.

        Those can be huge, so the network takes their logarithms first, as DLRM does.
        """
        return [column.dtype == "int32" for column in self.dense]

    @cached_property
    def id_counts(self) -> Array:
        """Returns the number of ids in each sparse column. Ids start at 0."""
        return np.array([column.ids for column in self.sparse], np.uint32)

    def matrices(self, columns: Mapping[str, Array]) -> tuple[Array, Array]:
        """Returns the dense columns as a float32 matrix, and the sparse ones as an int32 matrix."""
        row_count = len(columns[self.sparse[0].name])
        dense = np.array([columns[column.name] for column in self.dense], np.float32)
        sparse = np.array([columns[column.name] for column in self.sparse], np.int32)
        # The reshape gives a model without dense columns a matrix of the right height.
        return dense.reshape(len(self.dense), row_count).T, sparse.T

    def find_invalid_id(self, sparse: Array) -> tuple[int, str] | None:
        """Returns the first row with an id out of range and a message about it, or None."""
        is_invalid = sparse.view(np.uint32) >= self.id_counts  # As unsigned, a negative id is huge.
        if not np.count_nonzero(is_invalid):
            return None
        row, column = np.argwhere(is_invalid)[0].tolist()
        name = self.sparse[column].name
        max_id = self.id_counts[column] - 1
        return row, f"column {name}: the id {sparse[row, column]} is not from 0 to {max_id}"


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a model, which follow from its inputs and settings.

    Each sparse column has an embedding table, and the tables are stacked in one matrix. A row of it
    holds an id's embedding vector, followed by its linear weight if the architecture has those.
    """

    inputs: ModelInputs
    settings: ModelSettings

    @property
    def dim(self) -> int:
        """Returns the length of an embedding vector. Logistic regression has none."""
        return 0 if self.settings.model == "lr" else self.settings.embedding_dim

    @property
    def has_linear_weights(self) -> bool:
        """Returns whether the architecture has a linear term, with one weight for each id."""
        return self.settings.model in ("lr", "fm", "wdl", "deepfm")

    @property
    def shallow_scale(self) -> float:
        """Returns a factor that slows the learning of the ids' linear weights and the FM term.

        At full speed, those terms absorb the effect of each single id. The embeddings that the MLP
        sees then stay noise, and it needs five times as many rows to find an interaction.
        """
        return 0.1 if self.settings.model in ("wdl", "deepfm") else 1.0

    @property
    def width(self) -> int:
        """Returns the number of columns in the embedding matrix."""
        return self.dim + 1 if self.has_linear_weights else self.dim

    @cached_property
    def table_rows(self) -> Array:
        """Returns the number of rows in each table."""
        id_counts = self.inputs.id_counts.astype(np.int64)
        if self.settings.max_table_rows:
            return np.minimum(id_counts, self.settings.max_table_rows)
        return id_counts

    @cached_property
    def offsets(self) -> Array:
        """Returns the matrix row at which each table starts."""
        return np.asarray(np.cumsum(self.table_rows) - self.table_rows)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Returns the numbers of rows and columns in the embedding matrix."""
        return int(self.table_rows.sum()), self.width

    def table_slice(self, index: int) -> slice:
        """Returns the matrix rows that belong to one table."""
        start = int(self.offsets[index])
        return slice(start, start + int(self.table_rows[index]))

    def table_ranks(self, rank_count: int) -> list[int]:
        """Returns the rank that holds each table in distributed training.

        Tables are assigned from largest to smallest. A large one goes to the rank with the fewest
        rows, to balance memory. A small one goes to the rank with the fewest tables, to balance
        look-ups.
        """
        table_count = len(self.table_rows)
        max_small_rows = self.matrix_shape[0] / (rank_count * table_count)
        rows_per_rank = [0] * rank_count
        tables_per_rank = [0] * rank_count
        ranks = [0] * table_count
        for table in np.argsort(-self.table_rows, kind="stable").tolist():
            row_count = int(self.table_rows[table])
            loads = rows_per_rank if row_count > max_small_rows else tables_per_rank
            rank = loads.index(min(loads))
            ranks[table] = rank
            rows_per_rank[rank] += row_count
            tables_per_rank[rank] += 1
        return ranks

    def rows_in_tables(self, sparse: Array) -> Array:
        """Returns each id's row within its own table. Ids wrap around at `max_table_rows`."""
        return sparse % self.table_rows if self.settings.max_table_rows else sparse

    def rows_in_matrix(self, sparse: Array) -> Array:
        """Returns each id's row in the embedding matrix."""
        return np.asarray(self.rows_in_tables(sparse) + self.offsets)
