"""float32 tensors in the safetensors format: a length, a JSON header, then the values.

The library can neither map a file as one array nor let several processes write parts of it.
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

LENGTH_BYTES, ALIGNMENT, CELL_BYTES = 8, 64, 4
PRELOADED_BYTES = 1 << 29


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def header(shapes: Mapping[str, Sequence[int]]) -> bytes:
    entries, offset = {}, 0
    for name, shape in shapes.items():
        end = offset + CELL_BYTES * math.prod(shape)
        entries[name], offset = _Entry("F32", list(shape), (offset, end)), end
    text = msgspec.json.encode(entries)
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> FileFingerprint:
    values = (np.asarray(each, "<f4").tobytes() for each in tensors.values())
    shapes = {name: each.shape for name, each in tensors.items()}
    return write_file(path, [header(shapes), *values], durable=True)


def map_tensors(path: Path, *, is_scattered: bool = False) -> dict[str, Array]:
    """`is_scattered` says that single rows will be read, from anywhere."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if is_scattered:  # Reading ahead in a file that memory cannot hold pushes out the rows in use.
        mapped.madvise(mmap.MADV_WILLNEED if len(mapped) < PRELOADED_BYTES else mmap.MADV_RANDOM)
    data = np.frombuffer(mapped, np.uint8)
    start = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES].tobytes(), "little")
    try:
        entries = msgspec.json.decode(data[LENGTH_BYTES:start].data, type=dict[str, _Entry])
        return {
            name: data[start:][slice(*entry.data_offsets)].view("<f4").reshape(entry.shape)
            for name, entry in entries.items()
        }
    except ValueError as error:
        raise WorkspaceError(f"{path} is damaged ({error}).\nCopy it again.") from None
