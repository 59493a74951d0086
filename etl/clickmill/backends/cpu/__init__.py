"""The CPU backend: Numba kernels, NumPy sorting and pyarrow's codecs."""

from contextlib import nullcontext

from clickmill.backends.cpu.bits import first_rows, unpack_codes
from clickmill.backends.cpu.bounds import reassign
from clickmill.backends.cpu.counting import code_columns, load_look_up, look_up, merge_counts
from clickmill.backends.cpu.embeddings import take_rows, update_rows
from clickmill.backends.cpu.encoding import block_look_up
from clickmill.backends.cpu.formatting import format_hashes, format_lines
from clickmill.backends.cpu.framing import join_lines
from clickmill.backends.cpu.kmeans import assign, hold, nearest, profile
from clickmill.backends.cpu.neighbours import are_crowded, connect, kth_distances, nearest_within
from clickmill.backends.cpu.pages import decode_chunk, read_groups
from clickmill.backends.cpu.pairs import pair_sums
from clickmill.backends.cpu.parquet import encode_column, encode_parquet, parquet_footer
from clickmill.backends.cpu.scratch import release_scratch, scratch_block
from clickmill.backends.cpu.text import load_text, parse_hashes, parse_lines, text_buffers
from clickmill.backends.cpu.tiling import tile


def working() -> nullcontext[None]:
    return nullcontext()


__all__ = [
    "are_crowded",
    "assign",
    "block_look_up",
    "code_columns",
    "connect",
    "decode_chunk",
    "encode_column",
    "encode_parquet",
    "first_rows",
    "format_hashes",
    "format_lines",
    "hold",
    "join_lines",
    "kth_distances",
    "load_look_up",
    "load_text",
    "look_up",
    "merge_counts",
    "nearest",
    "nearest_within",
    "pair_sums",
    "parquet_footer",
    "parse_hashes",
    "parse_lines",
    "profile",
    "read_groups",
    "reassign",
    "release_scratch",
    "scratch_block",
    "take_rows",
    "text_buffers",
    "tile",
    "unpack_codes",
    "update_rows",
    "working",
]
