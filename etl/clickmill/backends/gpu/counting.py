"""Counts, merges and looks keys up by sorting: array code that CuPy and NumPy both run."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clickmill.backends.gpu import kernels
from clickmill.backends.gpu.device import launch, to_device, to_host, wait, xp
from clickmill.schema import CODE_GROUP, KEY_SPACE, Array, CodedColumn, Codes, Counts

KEY_BITS = 33
"""The last makes "missing" a key of its own, and the greatest."""
SORT_CELLS = 1 << 23
"""Columns are sorted together, to save launches and waits. Each cell takes about 60 bytes."""


def code_columns(keys: Array, missing: Array, labels: Array) -> Iterator[CodedColumn]:
    step, clicks = max(1, SORT_CELLS // len(labels)), to_device(labels)
    for first in range(0, len(keys), step):
        some = slice(first, first + step)
        yield from _code_together(to_device(keys[some]), to_device(missing[some]), clicks)


def _code_together(keys: Any, missing: Any, labels: Any) -> list[CodedColumn]:
    """An entry is a column, a key and a row in 62 bits at most, so one radix sort does it all."""
    columns, rows = keys.shape
    row_bits = (rows - 1).bit_length()
    column_numbers = xp.arange(columns, dtype=np.int64)[:, None]
    entries = xp.where(missing, KEY_SPACE, keys.astype(np.int64)) | (column_numbers << KEY_BITS)
    entries = ((entries << row_bits) | xp.arange(rows, dtype=np.int64)).ravel()
    entries.sort()
    values, from_rows = entries >> row_bits, entries & ((1 << row_bits) - 1)
    is_first, edges = _runs_of(values)
    ranks = xp.cumsum(is_first, dtype=np.int64).reshape(columns, rows)
    ranks = (ranks - ranks[:, :1]).astype(np.uint32)
    places = xp.empty(columns * rows, np.uint32)
    places[(from_rows.reshape(columns, rows) + column_numbers * rows).ravel()] = ranks.ravel()

    sizes = to_host(ranks[:, -1]).astype(np.int64) + 1
    has_missing = to_host(missing.any(axis=1))
    figures = values[edges[:-1]], edges[1:] - edges[:-1], _run_sums(labels[from_rows], edges)
    counts = Counts(*(to_host(each.astype(np.uint32)) for each in figures))
    ends = np.cumsum(sizes)
    return [
        CodedColumn(counts[end - size : end - int(absent)], codes)
        for end, size, absent, codes in zip(
            ends, sizes, has_missing, _packed(places.reshape(columns, rows), sizes), strict=True
        )
    ]


def _packed(places: Any, table_sizes: Array) -> list[Codes]:
    columns, rows = places.shape
    widths = [Codes.width_for(size) for size in table_sizes.tolist()]
    offsets = np.cumsum([0, *(Codes.bytes_for(rows, width) for width in widths)])
    packed = xp.zeros(int(offsets[-1]), np.uint8)
    layout = to_device(np.array(widths, np.int64)), to_device(offsets)
    launch(kernels.pack, columns * -(-rows // CODE_GROUP), places, *layout, packed)
    by_column = np.split(to_host(packed), offsets[1:-1])
    return [Codes(each, width, rows) for each, width in zip(by_column, widths, strict=True)]


def _runs_of(rising: Any) -> tuple[Any, Any]:
    """Whether each value differs from the one before, and the edges of the runs of equal ones."""
    is_edge = xp.ones(len(rising) + 1, np.bool_)
    is_edge[1:-1] = rising[1:] != rising[:-1]
    return is_edge[:-1], xp.flatnonzero(is_edge)


def _run_sums(numbers: Any, edges: Any) -> Any:
    totals = xp.cumsum(numbers, dtype=np.int64)[edges[1:] - 1]
    return xp.concatenate([totals[:1], totals[1:] - totals[:-1]])


def merge_counts(runs: Sequence[Counts]) -> Counts:
    keys = to_device(np.concatenate([run.keys for run in runs]))
    rows = to_device(np.concatenate([run.rows for run in runs], dtype=np.int64))
    clicks = to_device(np.concatenate([run.clicks for run in runs], dtype=np.int64))
    order = xp.argsort(keys)
    keys = keys[order]
    _, edges = _runs_of(keys)
    merged = keys[edges[:-1]], _run_sums(rows[order], edges), _run_sums(clicks[order], edges)
    return Counts(*map(to_host, merged))


def load_look_up(known: Array, ids: Array, directory: Array) -> tuple[Any, Any] | None:
    """Thousands of searches at once hide their cache misses, so no directory is needed."""
    if not len(known):
        return None
    table = to_device(known), to_device(ids)
    wait()  # Other threads will read it, on their own streams.
    return table


def look_up(keys: Array, table: tuple[Any, Any] | None, default: int) -> Array:
    if table is None or not len(keys):
        return np.full(len(keys), default, np.int32)
    (known, ids), wanted = table, to_device(keys)
    places = xp.minimum(xp.searchsorted(known, wanted), len(known) - 1)
    return to_host(xp.where(known[places] == wanted, ids[places], default).astype(np.int32))
