"""The CPU backend: Numba kernels, NumPy sorting and pyarrow's codecs."""

from clickmill.backends.cpu.bounds import reassign
from clickmill.backends.cpu.counting import code_column, look_up, merge_counts
from clickmill.backends.cpu.formatting import format_hashes, format_lines
from clickmill.backends.cpu.kmeans import assign, nearest, profile
from clickmill.backends.cpu.pages import decode_chunk
from clickmill.backends.cpu.parquet import encode_parquet
from clickmill.backends.cpu.scratch import release_scratch, scratch_block
from clickmill.backends.cpu.text import parse_hashes, parse_lines
from clickmill.backends.cpu.tiling import tile

__all__ = [
    "assign",
    "code_column",
    "decode_chunk",
    "encode_parquet",
    "format_hashes",
    "format_lines",
    "look_up",
    "merge_counts",
    "nearest",
    "parse_hashes",
    "parse_lines",
    "profile",
    "reassign",
    "release_scratch",
    "scratch_block",
    "tile",
]
