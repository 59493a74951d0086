"""The CPU's side of the steps in backends/steps.py that are not in a file of their own."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.arrays import Block, Codes, SeenCounts
from clickmill.backends import text
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.cross_products import pair_sums
from clickmill.backends.cpu.counting.hash_table import code_column
from clickmill.backends.cpu.text.parser import HostLineParser
from clickmill.backends.steps import CodedColumn, CountedPart, Position, RefusedLine
from clickmill.schema import LineRules, Schema


def working() -> nullcontext[None]:
    return nullcontext()


def end_job() -> list[str]:
    return []


def read_text(
    stream: Any,
    schema: Schema,
    rules: LineRules,
    part_rows: int,
    position: Position,
    is_cut_short: Callable[[bytes], bool],
) -> Generator[Block | RefusedLine, None, None]:
    parser = HostLineParser(schema, rules, part_rows)
    return text.read_text(stream, parser, part_rows, position, is_cut_short)


def from_host(block: Block) -> Block:
    return block


def count(rows: Block, schema: Schema, *, first_rows: bool) -> CountedPart:
    clicks = int(np.count_nonzero(rows.labels))
    return CountedPart(clicks, *pair_sums(rows, schema), _coded_columns(rows, first_rows))


def _coded_columns(block: Block, first_rows: bool) -> Iterator[CodedColumn]:
    for keys, missing in zip(block.keys, block.missing, strict=True):
        (counts, codes), first_null = code_column(keys, missing, block.labels), len(block)
        if first_rows:
            firsts = bit_packing.first_rows(codes, len(counts) + 1)
            counts, first_null = SeenCounts(**vars(counts), firsts=firsts[:-1]), int(firsts[-1])
        yield CodedColumn(counts, codes, first_null)
    if block.labelled:
        keys, missing = block.labels.astype(np.uint32), np.zeros(len(block), np.bool_)
        yield CodedColumn(*code_column(keys, missing, block.labels), len(block))


def hold_codes(name: Path, codes: Sequence[Codes]) -> bool:
    """The CPU has no memory to spare for this. Its page cache serves the same purpose."""
    return False


def held_names() -> list[Path]:
    return []


def take_codes(name: Path) -> None:
    return None


def codes_to_host(codes: Codes) -> Codes:
    return codes
