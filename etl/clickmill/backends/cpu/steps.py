"""This module has the CPU's versions of those `Backend` methods that need no file of their own."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.arrays import Block, Codes, SeenCounts
from clickmill.backends import text
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.cross_products import sum_cross_products
from clickmill.backends.cpu.counting.hash_table import count_column
from clickmill.backends.cpu.text.parser import HostLineParser
from clickmill.backends.steps import CodedColumn, CountedPart, Position, RejectedLine
from clickmill.schema import LineRules, Schema


def task_context() -> nullcontext[None]:
    """Returns a context that does nothing, since a CPU task needs no setup."""
    return nullcontext()


def end_job() -> list[str]:
    """Returns no fallback messages. The CPU keeps nothing for a job, and never falls back."""
    return []


def read_text(
    stream: Any,
    schema: Schema,
    rules: LineRules,
    part_rows: int,
    position: Position,
    is_cut_short: Callable[[bytes], bool],
) -> Generator[Block | RejectedLine, None, None]:
    """Parses a stream of text, and yields its blocks and its bad lines."""
    parser = HostLineParser(schema, rules, part_rows)
    return text.read_text(stream, parser, part_rows, position, is_cut_short)


def from_host(block: Block) -> Block:
    """Returns the block unchanged, since it is already in host memory."""
    return block


def count(rows: Block, schema: Schema, *, first_rows: bool) -> CountedPart:
    """Counts a block. Each column is counted only when the caller iterates to it."""
    clicks = int(np.count_nonzero(rows.labels))
    return CountedPart(clicks, *sum_cross_products(rows, schema), _coded_columns(rows, first_rows))


def _coded_columns(block: Block, with_first_rows: bool) -> Iterator[CodedColumn]:
    """Yields the counts and codes of each feature, and then of the label if there is one."""
    for keys, missing in zip(block.keys, block.missing, strict=True):
        counts, codes = count_column(keys, missing, block.labels)
        first_null = len(block)
        if with_first_rows:
            # The extra code at the end stands for missing cells.
            first_indices = bit_packing.first_rows(codes, len(counts) + 1)
            counts = SeenCounts(**vars(counts), first_rows=first_indices[:-1])
            first_null = int(first_indices[-1])
        yield CodedColumn(counts, codes, first_null)
    if block.labelled:
        label_keys = block.labels.astype(np.uint32)
        none_missing = np.zeros(len(block), np.bool_)
        counts, codes = count_column(label_keys, none_missing, block.labels)
        yield CodedColumn(counts, codes, len(block))


def cache_codes(name: Path, codes: Sequence[Codes]) -> bool:
    """Declines to keep the codes in memory, so the caller writes them to a scratch file.

    The host has no memory to spare for them, and its page cache serves the same purpose.
    """
    return False


def cached_parts() -> list[Path]:
    """Returns no names, since the CPU keeps no parts in memory."""
    return []


def take_codes(name: Path) -> None:
    """Returns None, since the CPU keeps no parts in memory."""


def codes_to_host(codes: Codes) -> Codes:
    """Returns the codes unchanged, since they are already in host memory."""
    return codes
