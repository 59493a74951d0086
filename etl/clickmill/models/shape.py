"""This module describes a model's input columns and the layout of its embedding matrix."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from clickmill.arrays import Array, ArrowArray
from clickmill.errors import DataError
from clickmill.models.settings import ModelSettings
from clickmill.schema import Column, Schema
from clickmill.storage.arrow import arrow_values
from clickmill.transform.metadata import TransformMetadata

PADDING = -1
"""This id fills the slots of a list that is shorter than its column's `max_items`."""
CONSTANT_COLUMN = Column("", "int32", ids=1)
"""Every network needs a sparse column. Without categories, it gets this one, which is always 0."""


@dataclass(frozen=True)
class ModelInputs:
    """The prepared columns that a model reads: `dense` ones hold numbers, and `sparse` ones ids.

    The matrix of ids has one *slot* for a scalar column, and `max_items` slots for a list. The
    network gets the mean of a list's embeddings.
    """

    dense: list[Column]
    sparse: list[Column]
    schema: Schema
    """The schema of the raw rows that these columns are prepared from."""
    weight_scale: float = 1
    """The loader multiplies each row's weight by this, so that training sees a mean of 1."""

    @classmethod
    def from_transform(
        cls, transform: TransformMetadata, excluded: Collection[str] = ()
    ) -> "ModelInputs":
        """Returns a transform's output columns, or raises if they can hold nulls or raw hashes."""
        columns = [column for column in transform.columns if column.name not in excluded]
        if any(column.is_optional or column.dtype == "uint32" for column in columns):
            raise DataError(
                "A model needs ids and no nulls, but the rows were prepared with the recipe "
                f"{transform.recipe}.\nRun `clickmill prepare --recipe default` first."
            )
        return cls(
            dense=[column for column in columns if not column.ids],
            sparse=[column for column in columns if column.ids] or [CONSTANT_COLUMN],
            schema=transform.schema,
        )

    @property
    def is_integer_column(self) -> list[bool]:
        """Returns whether each dense column holds integers or counts.

        Those can be huge, so the network takes their logarithms first, as DLRM does.
        """
        return [column.dtype == "int32" or column.is_count for column in self.dense]

    @cached_property
    def id_counts(self) -> Array:
        """Returns the number of ids in each sparse column. Ids start at 0."""
        return np.array([column.ids for column in self.sparse], np.uint32)

    @cached_property
    def slot_counts(self) -> list[int]:
        """Returns the number of slots of each sparse column."""
        return [column.max_items or 1 for column in self.sparse]

    @cached_property
    def slot_columns(self) -> Array:
        """Returns, for each slot, the index of its sparse column."""
        return np.repeat(np.arange(len(self.sparse)), self.slot_counts)

    @cached_property
    def has_lists(self) -> bool:
        """Returns whether any sparse column holds lists."""
        return any(column.max_items for column in self.sparse)

    @property
    def stored_columns(self) -> list[Column]:
        """Returns the input columns that prepared files hold."""
        return [column for column in (*self.dense, *self.sparse) if column != CONSTANT_COLUMN]

    def matrices(self, columns: Mapping[str, Any], row_count: int) -> tuple[Array, Array]:
        """Returns the dense values as a float32 matrix, and the ids as an int32 one.

        The columns are NumPy or Arrow arrays without nulls.
        """
        dense = np.empty((len(self.dense), row_count), np.float32)
        sparse = np.empty((len(self.slot_columns), row_count), np.int32)
        self.fill(columns, dense, sparse)
        return dense.T, sparse.T

    def fill(self, columns: Mapping[str, Any], dense: Array, sparse: Array) -> None:
        """Writes the columns to matrices that have a row for each dense column and each slot."""
        for column, target in zip(self.dense, dense, strict=True):
            target[:] = _values(columns[column.name], column.dtype)
        slot = 0
        for column, slot_count in zip(self.sparse, self.slot_counts, strict=True):
            if column.max_items:
                _pad_lists(columns[column.name], sparse[slot : slot + slot_count])
            else:
                sparse[slot] = _values(columns[column.name], "int32") if column.name else 0
            slot += slot_count

    def find_invalid_id(self, sparse: Array) -> tuple[int, str] | None:
        """Returns the first row with an id out of range and a message about it, or None."""
        # As unsigned, a negative id is huge.
        is_invalid = sparse.view(np.uint32) >= self._slot_id_counts
        if self.has_lists:
            is_list = np.array([column.max_items > 0 for column in self.sparse])[self.slot_columns]
            is_invalid &= (sparse != PADDING) | ~is_list
        if not np.count_nonzero(is_invalid):
            return None
        row, slot = np.argwhere(is_invalid)[0].tolist()
        name = self.sparse[self.slot_columns[slot]].name
        max_id = self._slot_id_counts[slot] - 1
        return row, f"column {name}: the id {sparse[row, slot]} is not from 0 to {max_id}"

    def pool(self, embedded: Array, sparse: Array) -> Array:
        """Returns one embedding for each column, given one for each slot. No item gives zeros."""
        if not self.has_lists:
            return embedded
        is_item = (sparse != PADDING).astype(np.float32)
        starts = np.cumsum([0, *self.slot_counts[:-1]])
        sums = np.add.reduceat(embedded * is_item[:, :, None], starts, axis=1)
        means = sums / np.add.reduceat(is_item, starts, axis=1).clip(1)[:, :, None]
        return np.ascontiguousarray(means)

    @cached_property
    def _slot_id_counts(self) -> Array:
        return np.asarray(self.id_counts[self.slot_columns])


def _values(column: Any, dtype: str) -> Array:
    return column if isinstance(column, np.ndarray) else arrow_values(column, dtype)


def _pad_lists(lists: ArrowArray, slots: Array) -> None:
    """Writes each list's last items to its column of `slots`, and PADDING after them."""
    offsets = arrow_values(lists.offsets, np.int32)
    items = np.append(arrow_values(lists.flatten(), np.int32), np.int32(PADDING))
    offsets = offsets - offsets[0]
    starts = np.maximum(offsets[:-1], offsets[1:] - len(slots))
    for slot, target in enumerate(slots):
        target[:] = items[np.where(starts + slot < offsets[1:], starts + slot, -1)]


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

    def max_distinct_rows(self, batch_rows: int) -> int:
        """Returns the most embedding rows that one batch can use."""
        ids_by_table = np.array(self.inputs.slot_counts) * batch_rows
        return int(np.minimum(ids_by_table, self.table_rows).sum())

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

    @cached_property
    def slot_table_rows(self) -> Array:
        """Returns, for each slot, the number of rows in its table."""
        return np.asarray(self.table_rows[self.inputs.slot_columns])

    @cached_property
    def slot_offsets(self) -> Array:
        """Returns, for each slot, the matrix row at which its table starts."""
        return np.asarray(self.offsets[self.inputs.slot_columns])

    def rows_in_tables(self, sparse: Array) -> Array:
        """Returns each id's row within its own table. Ids wrap around at `max_table_rows`."""
        if self.inputs.has_lists:
            sparse = np.maximum(sparse, 0)  # Padding looks up row 0, and pooling then ignores it.
        return sparse % self.slot_table_rows if self.settings.max_table_rows else sparse

    def rows_in_matrix(self, sparse: Array) -> Array:
        """Returns each id's row in the embedding matrix."""
        return np.asarray(self.rows_in_tables(sparse) + self.slot_offsets)
