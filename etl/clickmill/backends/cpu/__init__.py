"""This package is the CPU backend, built on Numba kernels, NumPy's sort and pyarrow's codecs.

The module itself implements the protocols in backends/steps.py and backends/host_kernels.py,
through the functions that it exports. Each is imported when it is first used, so that KMeans, for
example, does not wait for pyarrow.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING

EXPORTS = {
    "clustering.equal_rows": ("index_rows", "match_rows"),
    "clustering.kmeans": ("nearest",),
    "clustering.matrices": ("cache_matrix", "lloyd_pass", "load_matrix", "matrix"),
    "clustering.mixed_kernels": ("level_products",),
    "clustering.neighbours": ("find_neighbors", "nearest_rows"),
    "clustering.splits": ("sort_nodes",),
    "clustering.tiling": ("tile",),
    "counting.bit_packing": ("unpack_codes",),
    "counting.cross_products": ("sum_pairs",),
    "counting.histograms": ("count_bins", "look_up_rows", "override_codes", "scratch_codes"),
    "counting.lists": ("index_items", "keep_last_items"),
    "counting.look_up": ("look_up",),
    "counting.merging": ("merge_counts",),
    "counting.parts": ("count", "count_distinct"),
    "counting.small_batches": ("block_look_up",),
    "counting.text_index": ("index_texts",),
    "counting.texts": (
        "find_texts",
        "hash_texts",
        "leading_words",
        "sort_texts",
        "sum_by_rank",
        "take_indices",
        "take_texts",
    ),
    "embeddings": (
        "add_to_rows",
        "apply_gradient_sums",
        "distinct_rows",
        "read_copies",
        "spread_bags",
        "take_rows",
        "update_distinct_rows",
        "update_rows",
    ),
    "graphs": ("has_edges", "number_nodes", "sample_entries"),
    "jit": ("load_kernels",),
    "parquet.cells": ("take_cells",),
    "parquet.codes": ("read_codes",),
    "parquet.lists": ("list_file",),
    "parquet.prefixes": ("longest_prefix",),
    "parquet.row_groups": ("read_parquet", "starts_with_dictionary_of_hashes"),
    "parquet.rows": ("read_rows",),
    "parquet.splicing": ("join_columns", "join_footers", "split_file"),
    "parquet.strings": ("string_file",),
    "parquet.writer": ("encode_column", "parquet_footer", "write_parquet"),
    "scratch": ("borrowed_bytes", "release_scratch", "scratch_block"),
    "steps": (
        "cache_codes",
        "cached_parts",
        "codes_to_host",
        "end_job",
        "from_host",
        "read_text",
        "take_codes",
        "task_context",
    ),
    "text.formatting": ("format_hashes", "format_lines"),
    "text.framing": ("join_lines",),
    "text.parser": ("parse_hashes", "parse_lines"),
    "text.records": ("find_records", "move_quotes"),
}
"""The names that each module exports. The type checker reads the same list below."""

if TYPE_CHECKING:
    from clickmill.backends.cpu.clustering.equal_rows import index_rows, match_rows
    from clickmill.backends.cpu.clustering.kmeans import nearest
    from clickmill.backends.cpu.clustering.matrices import (
        cache_matrix,
        lloyd_pass,
        load_matrix,
        matrix,
    )
    from clickmill.backends.cpu.clustering.mixed_kernels import level_products
    from clickmill.backends.cpu.clustering.neighbours import find_neighbors, nearest_rows
    from clickmill.backends.cpu.clustering.splits import sort_nodes
    from clickmill.backends.cpu.clustering.tiling import tile
    from clickmill.backends.cpu.counting.bit_packing import unpack_codes
    from clickmill.backends.cpu.counting.cross_products import sum_pairs
    from clickmill.backends.cpu.counting.histograms import (
        count_bins,
        look_up_rows,
        override_codes,
        scratch_codes,
    )
    from clickmill.backends.cpu.counting.lists import index_items, keep_last_items
    from clickmill.backends.cpu.counting.look_up import look_up
    from clickmill.backends.cpu.counting.merging import merge_counts
    from clickmill.backends.cpu.counting.parts import count, count_distinct
    from clickmill.backends.cpu.counting.small_batches import block_look_up
    from clickmill.backends.cpu.counting.text_index import index_texts
    from clickmill.backends.cpu.counting.texts import (
        find_texts,
        hash_texts,
        leading_words,
        sort_texts,
        sum_by_rank,
        take_indices,
        take_texts,
    )
    from clickmill.backends.cpu.embeddings import (
        add_to_rows,
        apply_gradient_sums,
        distinct_rows,
        read_copies,
        spread_bags,
        take_rows,
        update_distinct_rows,
        update_rows,
    )
    from clickmill.backends.cpu.graphs import has_edges, number_nodes, sample_entries
    from clickmill.backends.cpu.jit import load_kernels
    from clickmill.backends.cpu.parquet.cells import take_cells
    from clickmill.backends.cpu.parquet.codes import read_codes
    from clickmill.backends.cpu.parquet.lists import list_file
    from clickmill.backends.cpu.parquet.prefixes import longest_prefix
    from clickmill.backends.cpu.parquet.row_groups import (
        read_parquet,
        starts_with_dictionary_of_hashes,
    )
    from clickmill.backends.cpu.parquet.rows import read_rows
    from clickmill.backends.cpu.parquet.splicing import join_columns, join_footers, split_file
    from clickmill.backends.cpu.parquet.strings import string_file
    from clickmill.backends.cpu.parquet.writer import encode_column, parquet_footer, write_parquet
    from clickmill.backends.cpu.scratch import borrowed_bytes, release_scratch, scratch_block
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
    from clickmill.backends.cpu.text.records import find_records, move_quotes
else:

    def __getattr__(name: str) -> object:
        for module, names in EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
