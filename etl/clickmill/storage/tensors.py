"""Reads and writes float32 tensors in the safetensors format.

A file holds the length of its header, the header as JSON, and then the values. The safetensors
library is not used, because it can neither memory-map a file as one array nor let several
processes write their own ranges of it.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.errors import WorkspaceError
from clickmill.storage.files import FileFingerprint, write_file

LENGTH_BYTES = 8
ALIGNMENT = 64
"""The header is padded so that the values start at a multiple of this many bytes."""
FLOAT32_BYTES = 4
MAX_PRELOADED_BYTES = 1 << 29
"""A smaller file that is opened for random access is read into the page cache in advance."""


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]
    """The tensor's start and end in bytes, counted from the end of the header."""


def encode_header(shapes: Mapping[str, Sequence[int]]) -> bytes:
    """Returns all the bytes that come before the values, for tensors of these names and shapes."""
    entries = {}
    start = 0
    for name, shape in shapes.items():
        end = start + FLOAT32_BYTES * math.prod(shape)
        entries[name] = _HeaderEntry("F32", list(shape), (start, end))
        start = end
    text = msgspec.json.encode(entries)
    padding = -(LENGTH_BYTES + len(text)) % ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> FileFingerprint:
    """Writes the tensors as float32, atomically and durably, and returns the file's fingerprint."""
    values = (np.asarray(tensor, "<f4").tobytes() for tensor in tensors.values())
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return write_file(path, [encode_header(shapes), *values], durable=True)


def map_tensors(path: Path, *, random_access: bool = False) -> dict[str, Array]:
    """Memory-maps the file, and returns its tensors as read-only arrays by name.

    Set `random_access` if single rows will be read from all over the file.
    """
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if random_access:
        # In a file too large for memory, read-ahead would evict the rows that are in use.
        is_small = len(mapped) < MAX_PRELOADED_BYTES
        mapped.madvise(mmap.MADV_WILLNEED if is_small else mmap.MADV_RANDOM)
    data = np.frombuffer(mapped, np.uint8)
    header_end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES].tobytes(), "little")
    header_json = data[LENGTH_BYTES:header_end].data
    values = data[header_end:]
    try:
        entries = msgspec.json.decode(header_json, type=dict[str, _HeaderEntry])
        return {
            name: values[slice(*entry.data_offsets)].view("<f4").reshape(entry.shape)
            for name, entry in entries.items()
        }
    except ValueError as error:
        raise WorkspaceError(f"{path} is damaged ({error}).\nCopy it again.") from None
