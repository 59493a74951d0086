"""Stores many named arrays in one file that can be memory-mapped.

The arrays come first, each aligned to 8 bytes. A JSON index follows them, and the file ends with
the length of that index as an 8-byte little-endian integer.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file

FORMAT = 1
ALIGNMENT = 8
LENGTH_BYTES = 8
MAX_UNMAPPED_BYTES = 1 << 21
"""A temporary array of up to this size stays in memory, where it costs less than a file."""
MIN_CACHED_INDEX_BYTES = 1 << 15
"""A larger index stays decoded, since each column of a wide log opens the same file again."""
CACHED_INDICES = 16


_Groups = list[list[tuple[str, int, int]]]
"""The groups of arrays under one name. An array is its (dtype, byte offset, length)."""


@dataclass
class _Index:
    format: int
    groups: dict[str, msgspec.Raw]
    """Maps each name to its `_Groups`. There may be thousands, so only those in use are decoded."""


def write_arrays(path: Path, groups: Iterable[tuple[str, Iterable[Array]]]) -> FileFingerprint:
    """Writes named groups of one-dimensional arrays. Several groups may have the same name."""

    def buffers() -> Iterator[Any]:
        index: dict[str, _Groups] = {}
        offset = 0
        for name, arrays in groups:
            entries = []
            for array in arrays:
                entries.append((array.dtype.str, offset, len(array)))
                padding = -array.nbytes % ALIGNMENT
                if array.nbytes:
                    yield array.data
                if padding:
                    yield bytes(padding)
                offset += array.nbytes + padding
            index.setdefault(name, []).append(entries)
        encoded_index = documents.encode({"format": FORMAT, "groups": index})
        yield encoded_index + len(encoded_index).to_bytes(LENGTH_BYTES, "little")

    return write_file(path, buffers())


def map_arrays(path: Path, names: Iterable[str]) -> dict[str, list[list[Array]]]:
    """Memory-maps the file, and returns the groups of arrays under each of the names.

    The groups are in the order in which they were written. An unknown name has no groups.
    """
    data = map_bytes(path)
    index_length = int.from_bytes(data[-LENGTH_BYTES:].tobytes(), "little")
    decode = _decode_large_index if index_length > MIN_CACHED_INDEX_BYTES else _decode_index
    index = decode(data[-LENGTH_BYTES - index_length : -LENGTH_BYTES].tobytes(), path)
    return {
        name: [
            [np.frombuffer(data, dtype, length, offset) for dtype, offset, length in group]
            for group in msgspec.json.decode(index.groups.get(name, b"[]"), type=_Groups)
        ]
        for name in names
    }


def _decode_index(encoded: bytes, path: Path) -> _Index:
    remedy = "Run the command again to rebuild it."
    return documents.decode(encoded, _Index, newest=FORMAT, path=path, remedy=remedy)


_decode_large_index = lru_cache(maxsize=CACHED_INDICES)(_decode_index)


def map_bytes(path: Path) -> Array:
    """Memory-maps a whole file as a read-only array of bytes."""
    import pyarrow as pa

    # Unlike the mmap module, pyarrow keeps no file descriptor open. A merge maps thousands of
    # files, and would run out of them.
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def create_mapped(path: Path, size: int, dtype: DTypeLike) -> Array:
    """Creates a .npy file of `size` elements, and returns it as a writable memory-mapped array.

    The data lives in the page cache, and not in this process's own memory.
    """
    array = np.lib.format.open_memmap(path, "w+", dtype, (size,))
    # Allocating the blocks now makes a full disk an OSError. During a later write to the array,
    # it would be a SIGBUS.
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return np.asarray(array)


def temporary_array(path: Path, size: int, dtype: DTypeLike) -> Array:
    """Returns `size` zeros. Many are mapped from `path`, which the caller must delete."""
    if size * np.dtype(dtype).itemsize <= MAX_UNMAPPED_BYTES:
        return np.zeros(size, dtype)
    return create_mapped(path, size, dtype)
