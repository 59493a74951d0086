"""Encodes coded columns as Parquet.

A coded column is already what Parquet stores: a dictionary, and bit-packed places in it. pyarrow
takes numbers only row by row and hashes them all again, which alone costs more than the rest of
`prepare`. Field numbers and constants are those of parquet.thrift.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.backends.cpu import bits, pages
from clickmill.backends.cpu.counting import distinct
from clickmill.backends.cpu.thrift import Value, binary, i32, i64, list_of, struct, varint
from clickmill.schema import CODE_GROUP, Array, Codes

MAGIC = b"PAR1"
PAGE_ROWS = 1 << 17

_TYPES = {np.dtype(np.int32): i32(1), np.dtype(np.float32): i32(4)}
_REQUIRED, _ZSTD = i32(0), i32(6)
_PLAIN, _RLE, _RLE_DICTIONARY = map(i32, (pages.PLAIN, pages.RLE, pages.RLE_DICTIONARY))
_DATA_PAGE, _DICTIONARY_PAGE = i32(pages.DATA_PAGE), i32(pages.DICTIONARY_PAGE)


def encode_parquet(
    columns: Mapping[str, tuple[Array, Codes]], metadata: Mapping[str, str]
) -> Iterator[Any]:
    yield MAGIC
    offset, plain_size = len(MAGIC), 0
    chunks, schema = [], [struct({4: binary("schema"), 5: i32(len(columns))})]
    for name, (values, codes) in columns.items():
        rows = codes.rows
        parts = list(_pages(values, codes))
        sizes = [len(header) + len(body) for header, body, _ in parts]
        column_plain_size = sum(len(header) + size for header, _, size in parts)
        details = {
            1: _TYPES[values.dtype],
            2: list_of([_PLAIN, _RLE_DICTIONARY]),
            3: list_of([binary(name)]),
            4: _ZSTD,
            5: i64(rows),
            6: i64(column_plain_size),
            7: i64(sum(sizes)),
            9: i64(offset + sizes[0]),
            11: i64(offset),
            12: _statistics(values),
        }
        chunks.append(struct({2: i64(0), 3: struct(details)}))
        schema.append(struct({1: _TYPES[values.dtype], 3: _REQUIRED, 4: binary(name)}))
        offset += sum(sizes)
        plain_size += column_plain_size
        for header, body, _ in parts:
            yield from (header, body)

    row_group = struct({1: list_of(chunks), 2: i64(plain_size), 3: i64(rows)})
    pairs = [struct({1: binary(key), 2: binary(value)}) for key, value in metadata.items()]
    natural_order = struct({1: struct({})})
    footer = {
        1: i32(2),
        2: list_of(schema),
        3: i64(rows),
        4: list_of([row_group]),
        5: list_of(pairs),
        6: binary("clickmill version 1"),
        7: list_of([natural_order] * len(columns)),
    }
    encoded = struct(footer).encoded
    yield encoded + len(encoded).to_bytes(4, "little") + MAGIC


def _pages(values: Array, codes: Codes) -> Iterator[tuple[bytes, Any, int]]:
    # Rare categories share one id, so the dictionary shrinks and the codes narrow.
    dictionary, table = distinct(values.view(np.uint32))
    width = Codes.width_for(len(dictionary))
    packed = bits.pack(bits.unpack_codes(codes), table, width).packed
    yield _page(
        _DICTIONARY_PAGE, dictionary.tobytes(), {7: struct({1: i32(len(dictionary)), 2: _PLAIN})}
    )
    for first in range(0, codes.rows, PAGE_ROWS):
        rows = min(PAGE_ROWS, codes.rows - first)
        start, groups = first // CODE_GROUP * width, -(-rows // CODE_GROUP)
        # One bit-packed run of the RLE hybrid: its header is the number of groups, then a 1 bit.
        body = bytes([width]) + varint(groups << 1 | 1) + packed[start:][: groups * width].data
        header = struct({1: i32(rows), 2: _RLE_DICTIONARY, 3: _RLE, 4: _RLE})
        yield _page(_DATA_PAGE, body, {5: header})


def _page(kind: Value, body: bytes, details: dict[int, Value]) -> tuple[bytes, Any, int]:
    """The header, the compressed body and the body's plain size."""
    compressed = pa.Codec("zstd", 1).compress(body)
    header = struct({1: kind, 2: i32(len(body)), 3: i32(len(compressed)), **details})
    return header.encoded, compressed, len(body)


def _statistics(values: Array) -> Value:
    least, most = values.min(), values.max()
    if least == 0:
        least = -abs(least)  # The format wants a float minimum of zero written as -0.
    return struct({3: i64(0), 5: binary(most.tobytes()), 6: binary(least.tobytes())})
