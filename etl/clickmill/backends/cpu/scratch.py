"""This module keeps each thread's working arrays between calls.

A newly allocated array costs a page fault for every page that is touched, and a reused one does
not.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array, Block
from clickmill.schema import Schema

_SPARE_BYTES = "spare bytes"
_thread_arrays = threading.local()


def scratch(name: str, size: int, dtype: DTypeLike) -> Array:
    """Returns an uninitialized array that is valid until this thread next asks for `name`.

    Every call with the same name must give the same dtype.
    """
    array: Array | None = vars(_thread_arrays).get(name)
    if array is None or len(array) < size:
        # Parts differ a little in size, so leave room to spare. Untouched pages cost nothing.
        array = vars(_thread_arrays)[name] = np.empty(size + size // 4, dtype)
    return array[:size]


@contextmanager
def borrowed_bytes(size: int) -> Iterator[Array]:
    """Lends out an uninitialized buffer. Unlike with `scratch`, several can be in use at once."""
    scratch(_SPARE_BYTES, size, np.uint8)
    buffer = vars(_thread_arrays).pop(_SPARE_BYTES)
    yield buffer[:size]
    vars(_thread_arrays)[_SPARE_BYTES] = buffer


def scratch_block(schema: Schema, rows: int, *, labelled: bool) -> Block:
    """Returns an unfilled block that is valid until this thread asks for another."""
    column_count = len(schema.features)
    return Block(
        np.zeros(rows, np.uint8),
        scratch("block keys", column_count * rows, np.uint32).reshape(column_count, rows),
        scratch("block missing", column_count * rows, np.bool_).reshape(column_count, rows),
        labelled,
    )


def release_scratch() -> None:
    """Frees all of this thread's working arrays."""
    vars(_thread_arrays).clear()
