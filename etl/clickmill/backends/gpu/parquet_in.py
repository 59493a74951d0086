"""This module validates the columns that cuDF decodes, since cuDF ignores most bad values."""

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
"""cuDF decodes whole row groups, and a task has room for this many parts' worth of rows."""


@dataclass(frozen=True)
class DecodedColumn:
    """A column as cuDF decoded it. The values at the positions of nulls are arbitrary."""

    words: DeviceArray
    """These are the integers, or the values of the hex strings, as uint32."""
    nulls: DeviceArray
    lengths: DeviceArray = None
    """In a column of strings, this has each string's length in bytes."""
    is_hex: DeviceArray = None
    """In a column of strings, this says whether each string consists of hex digits."""


Decoder = Callable[[Device, Path, range, Sequence[str]], Sequence[DecodedColumn]]
"""A decoder reads the named columns of some row groups, or raises UnsupportedEncodingError."""


def decode_rows(
    device: Device, decode: Decoder, row_groups: RowGroups, schema: Schema, part_rows: int
) -> DeviceRows:
    """Decodes row groups to rows on the device.

    It raises an UnsupportedEncodingError if any cell is bad or is not plainly written, so that
    pyarrow reads the rows instead.
    """
    row_count = row_groups.rows
    roles = list(row_groups.names)
    rows = DeviceRows.empty(device, schema, row_count, labelled=LABEL_ROLE in roles)
    needs_slow_path = device.xp.zeros(row_count, np.bool_)
    # Decoded strings are large, so the more rows there are, the fewer columns are read at once.
    batch_count = -(-row_count // part_rows)
    for batch in range(min(batch_count, len(roles))):
        batch_roles = roles[batch::batch_count]
        names = [row_groups.names[role] for role in batch_roles]
        columns = decode(device, row_groups.path, row_groups.groups, names)
        for role, column in zip(batch_roles, columns, strict=True):
            if len(column.words) != row_count:
                raise UnsupportedEncodingError
            _store_column(column, role, schema, rows, needs_slow_path)
        device.wait()  # cuDF's memory may be freed only once the copies from it are done.
        del columns, column
    if len(device.xp.flatnonzero(needs_slow_path)):
        raise UnsupportedEncodingError
    return rows


def _store_column(
    column: DecodedColumn, role: int, schema: Schema, rows: DeviceRows, needs_slow_path: DeviceArray
) -> None:
    """Copies a column into `rows`, and flags the rows that need the slow path."""
    missing = column.nulls
    if role == LABEL_ROLE:
        rows.labels[:] = column.words.astype(np.uint8)
        needs_slow_path |= missing | (column.words > 1)
        return
    if column.lengths is not None:
        missing = missing | (column.lengths == 0)
        needs_slow_path |= ~(missing | (column.is_hex & (column.lengths == HASH_DIGITS)))
    zero_key = np.uint32(DENSE_ZERO_KEY if role < len(schema.dense) else 0)
    rows.keys[role] = column.words ^ zero_key  # The zero key is 0 or 2^31, so XOR adds it.
    rows.missing[role] = missing
