"""This module defines the Parquet column chunks that the kernels decode and encode."""

from dataclasses import dataclass
from typing import NamedTuple

PARQUET_MAGIC = b"PAR1"
"""A Parquet file starts and ends with these bytes."""


@dataclass(frozen=True)
class ColumnType:
    """The way in which a Parquet column stores its cells."""

    is_text: bool
    """Whether the cells are hex strings. Otherwise they are 32-bit integers."""
    is_optional: bool
    """Whether the column can hold nulls."""
    zero_key: int
    """The key that the integer 0 gets in this column."""


class ChunkMetadata(NamedTuple):
    """The metadata that a Parquet footer records about an encoded column chunk.

    Task journals hold it as a JSON array, so the order of the fields is a stored format.
    """

    rows: int
    nulls: int
    size: int
    """The bytes that the chunk takes in the file."""
    uncompressed_size: int
    """The bytes that the chunk would take without compression."""
    dictionary_size: int
    """The bytes that its dictionary page takes in the file."""
    min_value: bytes
    """The minimum in Parquet's plain encoding. It is empty if the chunk has no values."""
    max_value: bytes
    """The maximum, in the same form."""
