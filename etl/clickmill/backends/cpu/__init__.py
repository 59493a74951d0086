"""This package is the CPU backend, built on Numba kernels, NumPy's sort and pyarrow's codecs.

The module itself implements the protocols in backends/steps.py and backends/host_kernels.py,
through the functions that it exports.
"""

from clickmill.backends.cpu.clustering.equal_rows import index_rows, match_rows
from clickmill.backends.cpu.clustering.kmeans import nearest
from clickmill.backends.cpu.clustering.matrices import cache_matrix, lloyd_pass, load_matrix, matrix
from clickmill.backends.cpu.clustering.neighbours import find_neighbors, nearest_rows
from clickmill.backends.cpu.clustering.splits import sort_nodes
from clickmill.backends.cpu.clustering.tiling import tile
from clickmill.backends.cpu.counting.bit_packing import unpack_codes
from clickmill.backends.cpu.counting.look_up import look_up
from clickmill.backends.cpu.counting.merging import merge_counts
from clickmill.backends.cpu.counting.parts import count
from clickmill.backends.cpu.counting.small_batches import block_look_up
from clickmill.backends.cpu.embeddings import take_rows, update_rows
from clickmill.backends.cpu.jit import load_kernels
from clickmill.backends.cpu.parquet.cells import take_cells
from clickmill.backends.cpu.parquet.prefixes import longest_prefix
from clickmill.backends.cpu.parquet.row_groups import (
    read_parquet,
    starts_with_dictionary_of_hashes,
)
from clickmill.backends.cpu.parquet.writer import encode_column, parquet_footer, write_parquet
from clickmill.backends.cpu.scratch import release_scratch, scratch_block
from clickmill.backends.cpu.steps import (
    cache_codes,
    cached_parts,
    codes_to_host,
    end_job,
    from_host,
    read_text,
    take_codes,
    task_context,
)
from clickmill.backends.cpu.text.formatting import format_hashes, format_lines
from clickmill.backends.cpu.text.framing import join_lines
from clickmill.backends.cpu.text.parser import parse_hashes, parse_lines

__all__ = [
    "block_look_up",
    "cache_codes",
    "cache_matrix",
    "cached_parts",
    "codes_to_host",
    "count",
    "encode_column",
    "end_job",
    "find_neighbors",
    "format_hashes",
    "format_lines",
    "from_host",
    "index_rows",
    "join_lines",
    "lloyd_pass",
    "load_kernels",
    "load_matrix",
    "longest_prefix",
    "look_up",
    "match_rows",
    "matrix",
    "merge_counts",
    "nearest",
    "nearest_rows",
    "parquet_footer",
    "parse_hashes",
    "parse_lines",
    "read_parquet",
    "read_text",
    "release_scratch",
    "scratch_block",
    "sort_nodes",
    "starts_with_dictionary_of_hashes",
    "take_cells",
    "take_codes",
    "take_rows",
    "task_context",
    "tile",
    "unpack_codes",
    "update_rows",
    "write_parquet",
]
