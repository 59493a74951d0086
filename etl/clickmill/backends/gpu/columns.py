"""Between blocks or codes and whole columns on the device, which is what cuDF takes and gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.backends import UnusualChunkError
from clickmill.backends.gpu import kernels
from clickmill.backends.gpu.device import launch, to_device, xp
from clickmill.backends.gpu.text import scratch_block
from clickmill.backends.spellings import HASH_DIGITS
from clickmill.schema import CRITEO, DENSE_ZERO_KEY, LABEL_ROLE, Array, Block, Codes


@dataclass(frozen=True)
class Decoded:
    """A column as cuDF decoded it. What stands in the place of a null means nothing."""

    words: Any
    nulls: Any
    lengths: Any = None
    """With `is_hex`, for a column of strings."""
    is_hex: Any = None


def checked_block(columns: dict[int, Decoded], rows: int) -> Block:
    """cuDF passes over what is not a hex digit, so anything but eight of them goes to pyarrow."""
    block = scratch_block(rows, labelled=LABEL_ROLE in columns)
    doubts = xp.zeros(rows, np.bool_)
    for role, column in columns.items():
        missing = column.nulls
        if role == LABEL_ROLE:
            block.labels[:] = column.words.astype(np.uint8)
            doubts |= missing | (column.words > 1)
            continue
        if column.lengths is not None:
            missing = missing | (column.lengths == 0)
            doubts |= ~(missing | (column.is_hex & (column.lengths == HASH_DIGITS)))
        zero_key = np.uint32(DENSE_ZERO_KEY if role < len(CRITEO.dense) else 0)
        block.keys[role], block.missing[role] = column.words ^ zero_key, missing
    if doubts.any():
        raise UnusualChunkError
    return block


def expanded(values: Array, codes: Codes) -> Any:
    """`values[codes]`, for 32-bit values."""
    words, table = xp.empty(codes.rows, np.uint32), to_device(values.view(np.uint32))
    launch(kernels.expand, codes.rows, to_device(codes.packed), codes.width, table, words)
    return words.view(values.dtype)
