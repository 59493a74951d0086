"""Encodes coded columns as Parquet.

A coded column is already what Parquet stores: a dictionary, and bit-packed places in it. pyarrow
takes numbers only row by row and hashes them all again, which alone costs more than the rest of
`prepare`. Row groups are encoded apart from the footer, so that many tasks can fill one file. Field
numbers and constants are those of parquet.thrift.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickmill.arrays import CODE_GROUP, Array, Codes
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.hash_table import distinct
from clickmill.backends.cpu.parquet import pages
from clickmill.backends.cpu.parquet.thrift import (
    FALSE,
    Value,
    binary,
    i8,
    i32,
    i64,
    list_of,
    struct,
    varint,
)
from clickmill.backends.parquet_chunks import PARQUET_MAGIC, ChunkFacts
from clickmill.backends.steps import OutputColumn
from clickmill.schema import Column, Schema

PAGE_ROWS = 1 << 17

_TYPES = {"int32": i32(1), "uint32": i32(1), "int64": i32(2), "float32": i32(4)}
_REQUIRED, _OPTIONAL, _ZSTD, _UINT_32 = i32(0), i32(1), i32(6), i32(13)
_UNSIGNED_32_BITS = struct({10: struct({1: i8(32), 2: FALSE})})
"""The logical type of uint32. Older readers know only its converted type, `_UINT_32`."""
_PLAIN, _RLE, _RLE_DICTIONARY = map(i32, (pages.PLAIN, pages.RLE, pages.RLE_DICTIONARY))
_DATA_PAGE, _DICTIONARY_PAGE = i32(pages.DATA_PAGE), i32(pages.DICTIONARY_PAGE)

Chunk = tuple[list[Any], ChunkFacts]


class Page(NamedTuple):
    header: bytes
    compressed: Any
    plain_size: int


def write_parquet(
    codes: Sequence[Codes],
    schema: Schema,
    outputs: Sequence[OutputColumn],
    metadata: Mapping[str, str],
) -> Iterator[Any]:
    def chunk(output: OutputColumn) -> Chunk:
        dictionary, table = dictionary_of(output.values)
        places = bit_packing.unpack_codes(output.codes_among(codes, schema))
        present = places < len(output.values) if output.is_optional else None
        return _chunk(dictionary, table, places if present is None else places[present], present)

    return parquet_file(outputs, map(chunk, outputs), metadata)


def dictionary_of(values: Array) -> tuple[Array, Array]:
    """Returns the distinct values, and the index of each of `values` among them.

    Rare categories share one id, so the dictionary shrinks and the codes narrow.
    """
    words, table = distinct(values.view(np.uint32))
    return words.view(values.dtype), table


def parquet_file(
    outputs: Sequence[OutputColumn], chunks: Iterable[Chunk], metadata: Mapping[str, str]
) -> Iterator[Any]:
    """Returns the buffers of a file with one row group."""
    yield PARQUET_MAGIC
    group = []
    for buffers, facts in chunks:
        yield from buffers
        group.append(facts)
    columns = [Column(o.name, o.values.dtype.name, is_optional=o.is_optional) for o in outputs]
    yield parquet_footer(columns, [group], metadata)


def encode_column(values: Array, present: Array | None, dtype: str) -> Chunk:
    words, places = distinct((values if present is None else values[present]).view(np.uint32))
    table = np.arange(len(words), dtype=np.uint32)
    return _chunk(words.view(values.dtype).astype(dtype), table, places, present)


def parquet_footer(
    columns: Sequence[Column], groups: Iterable[Sequence[ChunkFacts]], metadata: Mapping[str, str]
) -> bytes:
    offset, rows, row_groups = len(PARQUET_MAGIC), 0, []
    for group in groups:
        chunks = []
        for column, facts in zip(columns, group, strict=True):
            chunks.append(struct({2: i64(0), 3: _chunk_details(column, facts, offset)}))
            offset += facts.size
        plain_size, rows = sum(facts.plain_size for facts in group), rows + group[0].rows
        row_groups.append(struct({1: list_of(chunks), 2: i64(plain_size), 3: i64(group[0].rows)}))
    root = struct({4: binary("schema"), 5: i32(len(columns))})
    pairs = [struct({1: binary(key), 2: binary(value)}) for key, value in metadata.items()]
    natural_order = struct({1: struct({})})
    footer = {
        1: i32(1),  # The format asks every writer for version 1, whatever features it uses.
        2: list_of([root, *map(_schema_element, columns)]),
        3: i64(rows),
        4: list_of(row_groups),
        5: list_of(pairs),
        6: binary("clickmill version 1"),
        7: list_of([natural_order] * len(columns)),
    }
    encoded = struct(footer).encoded
    return encoded + len(encoded).to_bytes(4, "little") + PARQUET_MAGIC


def _chunk(dictionary: Array, table: Array, places: Array, present: Array | None) -> Chunk:
    """The rows that are present hold `dictionary[table[places]]`."""
    rows, done, data_pages = len(places if present is None else present), 0, []
    width = Codes.width_for(len(dictionary))
    for first in range(0, rows, PAGE_ROWS):
        page_rows = filled = min(PAGE_ROWS, rows - first)
        levels = None
        if present is not None:
            flags = present[first : first + PAGE_ROWS]
            levels, filled = np.packbits(flags, bitorder="little"), int(np.count_nonzero(flags))
        packed = bit_packing.pack(places[done : done + filled], table, width).packed
        done += filled
        body = page_prefix(levels, filled, width) + packed[: packed_size(filled, width)].data
        data_pages.append(data_page(page_rows, body))
    return column_chunk(dictionary, data_pages, rows, rows - len(places))


def page_prefix(levels: Array | None, codes: int, width: int) -> bytes:
    """Returns what comes before the packed codes in the body of a data page.

    In an optional column, `levels` has a bit for each row, which is set where the row has a value.
    """
    prefix = bytes([width]) + (_run_header(-(-codes // CODE_GROUP)) if codes else b"")
    if levels is None:
        return prefix
    run = _run_header(len(levels)) + levels.data
    return len(run).to_bytes(4, "little") + run + prefix


def packed_size(codes: int, width: int) -> int:
    """Returns the bytes that the codes take in a page. The last group is filled up with zeros."""
    return -(-codes // CODE_GROUP) * width


def data_page(rows: int, body: Any) -> Page:
    return _page(_DATA_PAGE, body, {5: _data_page_header(rows)})


def column_chunk(dictionary: Array, data_pages: Sequence[Page], rows: int, nulls: int) -> Chunk:
    about = {7: struct({1: i32(len(dictionary)), 2: _PLAIN})}
    parts = [_page(_DICTIONARY_PAGE, dictionary.tobytes(), about), *data_pages]
    sizes = [len(header) + len(body) for header, body, _ in parts]
    plain_size = sum(len(header) + size for header, _, size in parts)
    facts = ChunkFacts(rows, nulls, sum(sizes), plain_size, sizes[0], *_ends(dictionary))
    return [buffer for header, body, _ in parts for buffer in (header, body)], facts


def _run_header(groups: int) -> bytes:
    """A bit-packed run of the RLE hybrid starts with the number of its groups, then a 1 bit."""
    return varint(groups << 1 | 1)


@lru_cache(maxsize=64)
def _data_page_header(rows: int) -> Value:
    return struct({1: i32(rows), 2: _RLE_DICTIONARY, 3: _RLE, 4: _RLE})


def _page(kind: Value, body: Any, details: dict[int, Value]) -> Page:
    compressed = pa.Codec("zstd", 1).compress(body)
    header = struct({1: kind, 2: i32(len(body)), 3: i32(len(compressed)), **details})
    return Page(header.encoded, compressed, len(body))


def _ends(values: Array) -> tuple[bytes, bytes]:
    if not len(values):
        return b"", b""
    least, most = values.min(), values.max()
    # The format wants a float minimum of zero written as -0, and such a maximum as +0.
    if least == 0:
        least = -abs(least)
    if most == 0:
        most = abs(most)
    return least.tobytes(), most.tobytes()


def _chunk_details(column: Column, facts: ChunkFacts, offset: int) -> Value:
    ends = {5: binary(facts.most), 6: binary(facts.least)} if facts.least else {}
    # No step of a recipe gives NaN: a missing cell is either filled or written as a null.
    nan_count = {9: i64(0)} if column.dtype == "float32" else {}
    details = {
        1: _TYPES[column.dtype],
        2: list_of([_PLAIN, _RLE_DICTIONARY, *[_RLE] * column.is_optional]),
        3: list_of([binary(column.name)]),
        4: _ZSTD,
        5: i64(facts.rows),
        6: i64(facts.plain_size),
        7: i64(facts.size),
        9: i64(offset + facts.dictionary_size),
        11: i64(offset),
        12: struct({3: i64(facts.nulls), **ends, **nan_count}),
    }
    return struct(details)


def _schema_element(column: Column) -> Value:
    repetition = _OPTIONAL if column.is_optional else _REQUIRED
    element = {1: _TYPES[column.dtype], 3: repetition, 4: binary(column.name)}
    return struct(
        element | ({6: _UINT_32, 10: _UNSIGNED_32_BITS} if column.dtype == "uint32" else {})
    )
