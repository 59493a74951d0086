"""This module applies a model's transform to the small blocks of raw rows that a server gets.

It gives the same values as `Encoder.encode`. That makes several NumPy calls for each column, whose
overhead dominates when there are few rows. Here, one kernel looks up nearly all cells in tables.
"""

from collections.abc import Callable

import numpy as np

from clickmill.arrays import Array, Block, dense_keys
from clickmill.backends import host
from clickmill.models.stored import Model
from clickmill.schema import FLAG_SUFFIX
from clickmill.serving.inputs import InputMatrices
from clickmill.transform.encoder import IdEncoder

MIN_VALUE = -16
"""The smallest raw dense value whose output is precomputed."""
TABLE_CELLS = 1 << 16
"""The number of consecutive integers, from `MIN_VALUE` on, whose outputs are precomputed."""
_EMPTY_TABLE = np.empty(0, np.uint32), np.empty(0, np.int32), np.zeros(2, np.uint32), 0
"""The kernel gets this in place of the table of a column that needs more than a look-up."""


def block_encoder(model: Model) -> Callable[[Block], InputMatrices]:
    """Returns a function from a block of raw rows to the model's input matrices."""
    transform = model.transform_metadata
    has_all_columns = not model.metadata.excluded
    if has_all_columns and not transform.schema.log and not transform.has_added_columns:
        return LineEncoder(model)

    def encode(block: Block) -> InputMatrices:
        return InputMatrices(*model.shape.inputs.matrices(model.encoder.encode(block), len(block)))

    return encode


class LineEncoder:
    """A callable that turns a block of raw rows into a model's input matrices.

    Categories are looked up in their vocabularies, and small dense values in precomputed tables.
    The remaining cells go through the transform's own column encoders.
    """

    def __init__(self, model: Model) -> None:
        inputs = model.shape.inputs
        features = inputs.schema.features
        dense_count = len(inputs.schema.dense)
        self._encoders = list(model.encoder.columns.values())

        table_keys = dense_keys(np.arange(MIN_VALUE, MIN_VALUE + TABLE_CELLS, dtype=np.int32))
        self._min_table_key = table_keys[0]
        dense_tables = np.array(
            [encode(table_keys).view(np.int32) for encode in self._encoders[:dense_count]]
        )
        id_tables = []
        self._features_without_table: list[int] = []
        for feature, encoder in enumerate(self._encoders[dense_count:], start=dense_count):
            if isinstance(encoder, IdEncoder) and encoder.table:
                id_tables.append(encoder.table)
            else:
                id_tables.append(_EMPTY_TABLE)
                self._features_without_table.append(feature)
        fill_values = [
            encoder.missing.view(np.int32)
            for encoder in self._encoders
            if encoder.missing is not None
        ]
        self._look_up = host().block_look_up(
            dense_tables, int(self._min_table_key), id_tables, np.concatenate(fill_values)
        )

        # The model's dense inputs are the numeric values, followed by the flags for missing cells.
        value_features = []
        flag_features = []
        for column in inputs.dense:
            feature = features.index(column.name.removesuffix(FLAG_SUFFIX))
            if column.name.endswith(FLAG_SUFFIX):
                flag_features.append(feature)
            else:
                value_features.append(feature)
        self._value_features = np.array(value_features, np.intp)
        self._flag_features = np.array(flag_features, np.intp)
        self._id_features = np.array([features.index(column.name) for column in inputs.sparse])
        self._integer_inputs = np.flatnonzero(inputs.is_integer_column)

    def __call__(self, block: Block) -> InputMatrices:
        """Returns the model's dense and sparse inputs for the block's rows."""
        words = self._encode_features(block)
        dense = words[self._value_features].view(np.float32)
        if len(self._integer_inputs):  # These words hold int32 values, which this converts.
            dense[self._integer_inputs] = dense.view(np.int32)[self._integer_inputs]
        if len(self._flag_features):
            dense = np.concatenate([dense, block.missing[self._flag_features]])
        return InputMatrices(dense.T, words[self._id_features].T)

    def _encode_features(self, block: Block) -> Array:
        """Returns a (features, rows) matrix with the 32 bits of each cell's output, as int32."""
        words, features_beyond_table = self._look_up(block)
        remaining_cells = [
            (feature, ~block.missing[feature]) for feature in self._features_without_table
        ]
        for feature in features_beyond_table:
            # Keys are unsigned, so one below the table wraps around to a large difference.
            is_beyond_table = block.keys[feature] - self._min_table_key >= TABLE_CELLS
            remaining_cells.append((feature, is_beyond_table & ~block.missing[feature]))
        for feature, rows in remaining_cells:
            words[feature, rows] = self._encoders[feature](block.keys[feature, rows]).view(np.int32)
        return words
