"""The passes of KMeans over float32 tiles, which are held on the device or streamed to it."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from clickmill.backends.gpu import kernels
from clickmill.backends.gpu.device import launch, own_gpu, to_device, to_host, wait, xp
from clickmill.schema import Array, Assignment, Tiles

HELD_SHARE = 0.45
"""Of the device's memory. The rest is for streamed rows, or for cuML's copy and its work."""
SUM_CELLS, MOST_COPIES = 1 << 16, 256

_held: weakref.WeakKeyDictionary["_Held", int] = weakref.WeakKeyDictionary()
_holding = threading.Lock()


class _Held(Tiles):
    __eq__, __hash__ = object.__eq__, object.__hash__


def hold(tiles: Tiles) -> Tiles:
    """First come, first held: every pass visits every row, so evicting one would gain nothing."""
    with _holding:
        if sum(_held.values()) + tiles.values.nbytes > HELD_SHARE * own_gpu().memory_bytes:
            return tiles
        try:
            held = _Held(to_device(tiles.values), tiles.rows)
        except MemoryError:  # Another program has part of the GPU.
            return tiles
        _held[held] = tiles.values.nbytes
    wait()  # Other threads will read it, on their own streams.
    return held


def assign(tiles: Tiles, centres: Array, state: Assignment, grid: Array) -> None:
    copies = max(1, min(MOST_COPIES, SUM_CELLS // state.sums.size))
    sums = xp.zeros((*state.sums.shape, copies), np.int64)
    tables = to_device(tiles.values), to_device(centres.astype(np.float32))
    launch(kernels.assign_and_sum, tiles.rows, *tables, tiles.rows, to_device(grid), sums)
    state.sums[:] = to_host(sums.sum(axis=2))


def nearest(tiles: Tiles, centres: Array) -> tuple[Array, Array]:
    labels, distances = xp.empty(tiles.rows, np.int32), xp.empty(tiles.rows, np.float32)
    tables = to_device(tiles.values), to_device(centres.astype(np.float32))
    launch(kernels.nearest, tiles.rows, *tables, labels, distances)
    return to_host(labels), to_host(distances)


def as_table(pieces: Sequence[Tiles]) -> Any:
    """One C-ordered device array of all the rows, as cuML takes them."""
    columns, row = pieces[0].values.shape[1], 0
    table = xp.empty((sum(tiles.rows for tiles in pieces), columns), np.float32)
    for tiles in pieces:
        rows = to_device(tiles.values).transpose(0, 2, 1).reshape(-1, columns)
        table[row : row + tiles.rows] = rows[: tiles.rows]
        row += tiles.rows
    return table
