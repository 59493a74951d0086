"""Working arrays that a thread keeps between calls: fresh pages cost a fault each."""

import threading

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array, Block
from clickmill.schema import Schema

_arrays = threading.local()


def scratch(name: str, size: int, dtype: DTypeLike) -> Array:
    """An array of arbitrary content, valid until this thread next asks for `name`."""
    array: Array | None = vars(_arrays).get(name)
    if array is None or len(array) < size:
        # Parts differ a little in size, and pages that stay untouched cost nothing.
        array = vars(_arrays)[name] = np.empty(size + size // 4, dtype)
    return array[:size]


def scratch_block(schema: Schema, rows: int, *, labelled: bool) -> Block:
    columns = len(schema.features)
    return Block(
        np.zeros(rows, np.uint8),
        scratch("block keys", columns * rows, np.uint32).reshape(columns, rows),
        scratch("block missing", columns * rows, np.bool_).reshape(columns, rows),
        labelled,
    )


def release_scratch() -> None:
    vars(_arrays).clear()
