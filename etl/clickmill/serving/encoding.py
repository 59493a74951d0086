"""The model's own Transform, for small batches, where each call to NumPy counts."""

import numpy as np

from clickmill.arrays import Array, Block, dense_keys
from clickmill.backends import host
from clickmill.models.stored import Model
from clickmill.schema import FLAG_SUFFIX
from clickmill.serving.inputs import Prepared
from clickmill.transform.encoder import Ids

MIN_VALUE, TABLE_CELLS = -16, 1 << 16
_NO_TABLE = np.empty(0, np.uint32), np.empty(0, np.int32), np.zeros(2, np.uint32), 0


class LineEncoder:
    """What the Transform makes of each small integer is noted once, and then looked up."""

    def __init__(self, model: Model) -> None:
        inputs, self._columns = model.shape.inputs, list(model.encoder.columns.values())
        schema = inputs.schema
        dense_count = len(schema.dense)
        keys = dense_keys(np.arange(MIN_VALUE, MIN_VALUE + TABLE_CELLS, dtype=np.int32))
        near = np.array([each(keys).view(np.int32) for each in self._columns[:dense_count]])
        self._least_key = keys[0]
        tables = [
            each.table if isinstance(each, Ids) else None for each in self._columns[dense_count:]
        ]
        self._others = [at for at, table in enumerate(tables, dense_count) if not table]
        fillings = [each.missing for each in self._columns if each.missing is not None]
        self._look_up = host().block_look_up(
            near,
            int(self._least_key),
            [table or _NO_TABLE for table in tables],
            np.concatenate([each.view(np.int32) for each in fillings]),
        )
        places = [
            schema.features.index(each.name.removesuffix(FLAG_SUFFIX)) for each in inputs.dense
        ]
        flags = sum(each.name.endswith(FLAG_SUFFIX) for each in inputs.dense)
        self._numbers, self._flags = np.split(np.array(places, np.intp), [len(places) - flags])
        self._counts = np.flatnonzero(inputs.is_integer_column)
        self._ids = np.array([schema.features.index(each.name) for each in inputs.sparse])

    def __call__(self, block: Block) -> Prepared:
        words = self._words(block)
        dense = words[self._numbers].view(np.float32)
        if len(self._counts):
            dense[self._counts] = dense.view(np.int32)[self._counts]
        if len(self._flags):
            dense = np.concatenate([dense, block.missing[self._flags]])
        return Prepared(dense.T, words[self._ids].T)

    def _words(self, block: Block) -> Array:
        words, unfinished = self._look_up(block)
        left = [(at, ~block.missing[at]) for at in self._others]
        for at in unfinished:
            is_beyond = block.keys[at] - self._least_key >= TABLE_CELLS
            left.append((at, is_beyond & ~block.missing[at]))
        for at, rows in left:
            words[at, rows] = self._columns[at](block.keys[at, rows]).view(np.int32)
        return words
