"""The GPU backend as `Backend` describes it."""

from collections.abc import Callable, Iterator
from typing import Any

from clickmill.backends import cpu
from clickmill.backends.cpu import release_scratch
from clickmill.backends.gpu.counting import code_columns, load_look_up, look_up, merge_counts
from clickmill.backends.gpu.device import working
from clickmill.backends.gpu.kmeans import assign, hold, nearest
from clickmill.backends.gpu.pairs import pair_sums
from clickmill.backends.gpu.probe import libraries
from clickmill.backends.gpu.text import load_text, parse_lines, scratch_block, text_buffers

read_groups = cpu.read_groups
encode_parquet: Callable[..., Iterator[Any]] = cpu.encode_parquet
if "cuDF" in libraries():
    from clickmill.backends.gpu import cudf_parquet

    read_groups, encode_parquet = cudf_parquet.read_groups, cudf_parquet.encode_parquet

__all__ = [
    "assign",
    "code_columns",
    "encode_parquet",
    "hold",
    "load_look_up",
    "load_text",
    "look_up",
    "merge_counts",
    "nearest",
    "pair_sums",
    "parse_lines",
    "read_groups",
    "release_scratch",
    "scratch_block",
    "text_buffers",
    "working",
]
