"""One file that holds many arrays, to be mapped into memory.

The arrays come first, each at a multiple of 8 bytes. Then come a JSON index and its length.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file

FORMAT = 1
ALIGNMENT = 8
LENGTH_BYTES = 8


@dataclass
class _Index:
    format: int
    groups: dict[str, list[list[tuple[str, int, int]]]] = field(default_factory=dict)
    """For each name, groups of arrays, each array as its dtype, byte offset and length."""


def write_arrays(path: Path, groups: Iterable[tuple[str, Iterable[Array]]]) -> FileFingerprint:
    """Write named groups of one-dimensional arrays. A name may come more than once."""

    def buffers() -> Iterator[Any]:
        index, offset = _Index(FORMAT), 0
        for name, arrays in groups:
            places = []
            for array in arrays:
                places.append((array.dtype.str, offset, len(array)))
                padding = -array.nbytes % ALIGNMENT
                yield from (array.data, bytes(padding))
                offset += array.nbytes + padding
            index.groups.setdefault(name, []).append(places)
        encoded = documents.encode(index)
        yield encoded + len(encoded).to_bytes(LENGTH_BYTES, "little")

    return write_file(path, buffers())


def map_arrays(path: Path, names: Iterable[str]) -> dict[str, list[list[Array]]]:
    """The groups of arrays under each of the names."""
    data = map_bytes(path)
    length = int.from_bytes(data[-LENGTH_BYTES:].tobytes(), "little")
    index = documents.decode(
        data[-LENGTH_BYTES - length : -LENGTH_BYTES].tobytes(),
        _Index,
        newest=FORMAT,
        path=path,
        remedy="Run the command again to rebuild it.",
    )
    return {
        name: [
            [np.frombuffer(data, dtype, size, offset) for dtype, offset, size in group]
            for group in index.groups.get(name, [])
        ]
        for name in names
    }


def map_bytes(path: Path) -> Array:
    # Unlike the mmap module, this keeps no descriptor open: a merge maps thousands of files.
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def create_mapped(path: Path, size: int, dtype: DTypeLike) -> Array:
    """A new, writable .npy file, which lives in the page cache rather than in this process."""
    array = np.lib.format.open_memmap(path, "w+", dtype, (size,))
    # Claimed now, a full disk is an error. Claimed by a later store, it would be a SIGBUS.
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return np.asarray(array)
