"""Has cuDF decode row groups, and checks its columns, since cuDF passes over most faults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.backends.cpu.text.cells import HASH_DIGITS
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.rows import DeviceRows
from clickmill.backends.steps import RowGroups, UnsupportedEncodingError
from clickmill.schema import LABEL_ROLE, Schema

MAX_PARTS = 2
"""cuDF decodes whole row groups, and a task has room for those of this many parts."""


@dataclass(frozen=True)
class Decoded:
    """A column as cuDF decoded it. What stands in the place of a null means nothing."""

    words: DeviceArray
    nulls: DeviceArray
    lengths: DeviceArray = None
    """For a column of strings, each one's size in bytes."""
    is_hex: DeviceArray = None
    """For a column of strings, whether each one is made of hex digits."""


Decoder = Callable[[Device, Path, range, Sequence[str]], Sequence[Decoded]]
"""Decodes the named columns of some row groups. It may raise an UnusualChunkError."""


def decode_rows(
    device: Device, decode: Decoder, stored: RowGroups, schema: Schema, part_rows: int
) -> DeviceRows:
    """Raises an UnusualChunkError for any cell that is not plainly written, or is faulty."""
    size, roles = stored.rows, list(stored.names)
    rows = DeviceRows.empty(device, schema, size, labelled=LABEL_ROLE in roles)
    doubts = device.xp.zeros(size, np.bool_)
    # Decoded strings are large, so the more rows there are, the fewer columns are read at once.
    turns = -(-size // part_rows)
    for some in filter(None, (roles[turn::turns] for turn in range(turns))):
        columns = decode(device, stored.path, stored.groups, [stored.names[role] for role in some])
        for role, column in zip(some, columns, strict=True):
            if len(column.words) != size:
                raise UnsupportedEncodingError
            _store(column, role, schema, rows, doubts)
        device.wait()  # cuDF's memory may be freed only once the copies from it are done.
        del columns, column
    if len(device.xp.flatnonzero(doubts)):
        raise UnsupportedEncodingError
    return rows


def _store(
    column: Decoded, role: int, schema: Schema, rows: DeviceRows, doubts: DeviceArray
) -> None:
    missing = column.nulls
    if role == LABEL_ROLE:
        rows.labels[:] = column.words.astype(np.uint8)
        doubts |= missing | (column.words > 1)
        return
    if column.lengths is not None:
        missing = missing | (column.lengths == 0)
        doubts |= ~(missing | (column.is_hex & (column.lengths == HASH_DIGITS)))
    zero_key = np.uint32(DENSE_ZERO_KEY if role < len(schema.dense) else 0)
    rows.keys[role], rows.missing[role] = column.words ^ zero_key, missing
