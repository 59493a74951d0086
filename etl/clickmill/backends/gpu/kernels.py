"""The CUDA kernels. Each strides over its items, so any grid covers them all.

They use no warp shuffles or shared memory, and widen each value that they load: the simulator
has none of the first, and computes in the narrow types of NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import cuda, types
from numpy import float32, float64, inf

from clickmill.backends import spellings
from clickmill.backends.gpu.probe import is_simulated
from clickmill.backends.sharing import compiled
from clickmill.backends.spellings import MISSING
from clickmill.schema import (
    CODE_GROUP,
    CRITEO,
    IGNORED_ROLE,
    MAX_LINE_BYTES,
    TILE_ROWS,
    Array,
)

WHOLE, PADDED, BLANK, FAULTY = range(4)
"""What a line turned out to be."""
DENSE_COLUMNS = len(CRITEO.dense)

INT, FLAG = types.int64, types.boolean


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., None]
    signature: tuple[Any, ...]


def _kernel(*signature: Any) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, signature)


def _array(dtype: str, ndim: int = 1) -> Any:
    return types.Array(getattr(types, dtype), ndim, "C")


def _device_function(function: Any) -> Any:
    # The simulator calls plain functions just as well, and many times faster.
    return function if is_simulated() else cuda.jit(device=True)(function)


_rules = compiled(spellings, _device_function)
_cell_key, _store, _is_blank = _rules["cell_key"], _rules["store"], _rules["is_blank"]


@_kernel(_array("int64"))
def double(numbers: Array) -> None:
    for at in range(cuda.grid(1), len(numbers), cuda.gridsize(1)):
        numbers[at] *= 2


@_device_function
def _judge_line(text: Array, start: int, end: int, separator: int, fields: int, pad: bool) -> int:
    if end - start >= MAX_LINE_BYTES:
        return FAULTY
    cells, blank = 1, True
    for at in range(start, end):
        byte = int(text[at])
        if byte == separator:
            cells += 1
        elif blank and not _is_blank(byte):
            blank = False
    if cells == fields:
        return WHOLE
    if blank:
        return BLANK
    return PADDED if pad and 1 < cells < fields else FAULTY


_LINES = _array("uint8"), _array("int64"), INT
_RULES = _array("int64"), INT, FLAG, FLAG
_BLOCK = _array("uint8"), _array("uint32", 2), _array("boolean", 2), INT


@_kernel(*_LINES, *_RULES, *_BLOCK, _array("uint8"))
def parse_lines(
    text: Array,
    starts: Array,
    first_line: int,
    roles: Array,
    separator: int,
    short_hashes: bool,
    pad: bool,
    labels: Array,
    keys: Array,
    missing: Array,
    first_row: int,
    verdicts: Array,
) -> None:
    """A thread a line. Each line gets a row of the block, whatever its verdict."""
    for line in range(cuda.grid(1), len(verdicts), cuda.gridsize(1)):
        start, end = int(starts[first_line + line]), int(starts[first_line + line + 1]) - 1
        verdict = _judge_line(text, start, end, separator, len(roles), pad)
        for field in range(len(roles) if verdict <= PADDED else 0):
            stop, role = start, int(roles[field])
            while stop < end and text[stop] != separator:
                stop += 1
            if role != IGNORED_ROLE:
                key = MISSING
                if start < stop:
                    key = _cell_key(text, start, stop, role >= DENSE_COLUMNS, short_hashes)
                if not _store(key, role, first_row + line, labels, keys, missing):
                    verdict = FAULTY
            start = stop + 1
        verdicts[line] = verdict


@_kernel(_array("uint32", 2), _array("int64"), _array("int64"), _array("uint8"))
def pack(places: Array, widths: Array, offsets: Array, packed: Array) -> None:
    """A thread for each group of codes of each column, which fills whole bytes."""
    columns, rows = places.shape
    groups = (rows + CODE_GROUP - 1) // CODE_GROUP
    for item in range(cuda.grid(1), columns * groups, cuda.gridsize(1)):
        column, group = item // groups, item % groups
        width = int(widths[column])
        at, waiting, bits = int(offsets[column]) + group * width, 0, 0
        for row in range(group * CODE_GROUP, (group + 1) * CODE_GROUP):
            if row < rows:
                waiting |= int(places[column, row]) << bits
            bits += width
            while bits >= 8:
                packed[at] = waiting & 0xFF
                at, waiting, bits = at + 1, waiting >> 8, bits - 8


@_kernel(_array("uint8"), INT, _array("uint32"), _array("uint32"))
def expand(packed: Array, width: int, table: Array, words: Array) -> None:
    """`words = table[codes]`."""
    for row in range(cuda.grid(1), len(words), cuda.gridsize(1)):
        first, shift = row * width // 8, row * width % 8
        window = 0
        for step in range((shift + width + 7) // 8):
            window |= int(packed[first + step]) << (8 * step)
        words[row] = table[(window >> shift) & ((1 << width) - 1)]


@_device_function
def _nearest_centre(values: Array, tile: int, lane: int, centres: Array) -> tuple[int, Any]:
    """A tile has a lane for each thread of a warp, so each load is one transaction."""
    best, least = 0, float32(inf)
    for centre in range(centres.shape[0]):
        distance = float32(0)
        for column in range(centres.shape[1]):
            difference = values[tile, column, lane] - centres[centre, column]
            distance += difference * difference
        if distance < least:
            best, least = centre, distance
    return best, least


_TABLES = _array("float32", 3), _array("float32", 2)


@_kernel(*_TABLES, _array("int32"), _array("float32"))
def nearest(values: Array, centres: Array, labels: Array, distances: Array) -> None:
    for row in range(cuda.grid(1), len(labels), cuda.gridsize(1)):
        label, distance = _nearest_centre(values, row // TILE_ROWS, row % TILE_ROWS, centres)
        labels[row], distances[row] = label, distance


@_kernel(*_TABLES, INT, _array("float64", 2), _array("int64", 3))
def assign_and_sum(values: Array, centres: Array, rows: int, grid: Array, sums: Array) -> None:
    """`sums` is shaped (centres, columns + 1, copies): threads that share a copy must queue."""
    columns = centres.shape[1]
    for row in range(cuda.grid(1), rows, cuda.gridsize(1)):
        tile, lane, copy = row // TILE_ROWS, row % TILE_ROWS, row % sums.shape[2]
        label, _ = _nearest_centre(values, tile, lane, centres)
        for column in range(columns):
            steps = (float64(values[tile, column, lane]) - grid[0, column]) * grid[1, column]
            cuda.atomic.add(sums, (label, column, copy), round(steps))
        cuda.atomic.add(sums, (label, columns, copy), 1)
