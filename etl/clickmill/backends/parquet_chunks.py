"""The parts of a Parquet file that both backends read and write."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class ColumnChunk:
    """One column of a Parquet row group, as it is stored."""

    data: bytes
    codec: str
    rows: int
    is_text: bool
    """Hex strings, or else 32-bit integers."""
    is_optional: bool
    zero_key: int
    """The key of the integer 0."""


PARQUET_MAGIC = b"PAR1"


class ChunkFacts(NamedTuple):
    """What a Parquet footer tells of a column chunk that was encoded."""

    rows: int
    nulls: int
    size: int
    plain_size: int
    dictionary_size: int
    least: bytes
    most: bytes
