"""The model's own Transform, for small batches, where each call to NumPy counts."""

import numpy as np

from clickmill.models.stored import Model
from clickmill.schema import CRITEO, Array, Block, dense_keys
from clickmill.serving.inputs import Prepared
from clickmill.transform.description import FLAG_SUFFIX

LEAST_VALUE, TABLE_CELLS = -16, 1 << 16
_DENSE = len(CRITEO.dense)


class LineEncoder:
    """What the Transform makes of each small integer is noted once, and then looked up."""

    def __init__(self, model: Model) -> None:
        inputs, self._columns = model.shape.inputs, list(model.encoder.columns.values())
        keys = dense_keys(np.arange(LEAST_VALUE, LEAST_VALUE + TABLE_CELLS, dtype=np.int32))
        self._least_key = keys[0]
        self._table = np.concatenate([each(keys).view(np.int32) for each in self._columns[:_DENSE]])
        self._starts = np.arange(_DENSE, dtype=np.uint32)[:, None] * np.uint32(TABLE_CELLS)
        fillings = [each.missing for each in self._columns if each.missing is not None]
        self._fillings = np.array([each.view(np.int32) for each in fillings])
        places = [
            CRITEO.features.index(each.name.removesuffix(FLAG_SUFFIX)) for each in inputs.dense
        ]
        flags = sum(each.name.endswith(FLAG_SUFFIX) for each in inputs.dense)
        self._numbers, self._flags = np.split(np.array(places, np.intp), [len(places) - flags])
        self._counts = np.flatnonzero(inputs.are_counts)
        self._ids = np.array([CRITEO.features.index(each.name) for each in inputs.sparse])

    def __call__(self, block: Block) -> Prepared:
        words = self._words(block)
        dense = words[self._numbers].view(np.float32)
        if len(self._counts):
            dense[self._counts] = dense.view(np.int32)[self._counts]
        if len(self._flags):
            dense = np.concatenate([dense, block.missing[self._flags]])
        return Prepared(dense.T, words[self._ids].T)

    def _words(self, block: Block) -> Array:
        words, keys, missing = np.empty(block.keys.shape, np.int32), block.keys, block.missing
        cells = keys[:_DENSE] - self._least_key
        self._table.take(cells + self._starts, out=words[:_DENSE], mode="clip")
        is_beyond = (cells >= TABLE_CELLS) & ~missing[:_DENSE]
        for at in np.flatnonzero(is_beyond.any(axis=1)).tolist():
            rows = np.flatnonzero(is_beyond[at])
            words[at, rows] = self._columns[at](keys[at, rows]).view(np.int32)
        for at in range(_DENSE, len(keys)):
            words[at] = self._columns[at](keys[at])
        # Arithmetic in place of a branch: which cells are missing cannot be predicted.
        words ^= (words ^ self._fillings) * missing
        return words
