"""This module reads all page headers of a Parquet column chunk in one kernel call.

Writers end a page every 20,000 rows, and decoding so many headers in Python would take longer than
decoding their pages. thrift.py describes the encoding.
"""

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import kernel, reads, writes
from clickmill.backends.cpu.parquet.field_ids import PageHeader
from clickmill.backends.cpu.parquet.thrift import (
    TYPE_BITS,
    TYPE_MASK,
    VARINT_BITS,
    VARINT_MASK,
    VARINT_MORE,
    TypeId,
)
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.steps import UnsupportedEncodingError

MAX_PAGES = 1 << 13
"""A chunk with more pages than this is left to pyarrow."""

# A header is a row in which each field's value is at the index of its id. The fields of the struct
# that is nested in the header follow, and that struct's own id takes the place of field 0.
NESTED = 10
"""This is added to the id of a nested field."""
HEADER_FIELDS = 2 * NESTED
BODY_START = 0
"""At this index is the offset of the page's body in the chunk."""
ABSENT = -(1 << 32)
"""This stands for a field that the header lacks. It is below every 32-bit integer."""

MAX_VARINT_SHIFT = 63
DAMAGED = -1

# Kernels can use constants, but not the attributes of a class.
_TRUE, _FALSE, _I32, _I64 = TypeId.TRUE, TypeId.FALSE, TypeId.I32, TypeId.I64
_BINARY, _STRUCT = TypeId.BINARY, TypeId.STRUCT
_BODY_SIZE = PageHeader.COMPRESSED_PAGE_SIZE


def read_headers(data: Array) -> Array:
    """Returns a row for each page that fills a chunk, which is valid until the next call."""
    table = scratch("page headers", MAX_PAGES * HEADER_FIELDS, np.int64).reshape(MAX_PAGES, -1)
    page_count = _read_headers(data, table)
    if page_count == DAMAGED:
        raise UnsupportedEncodingError
    return table[:page_count]


@kernel((reads("uint8"), writes("int64", 2)))
def _read_headers(data: Array, table: Array) -> int:
    """Fills a row of the table for each page, and returns their number, or else DAMAGED."""
    position = page_count = 0
    while position < len(data):
        if page_count == len(table):
            return DAMAGED
        header = table[page_count]
        for index in range(HEADER_FIELDS):
            header[index] = ABSENT
        # The depth is 0 in the header, and 1 in its nested struct. Below that are statistics.
        depth = outer_id = inner_id = 0
        while depth >= 0:
            if position >= len(data):
                return DAMAGED
            id_delta = data[position] >> TYPE_BITS
            type_id = data[position] & TYPE_MASK
            position += 1
            if id_delta == 0:
                if type_id != 0:
                    return DAMAGED
                depth -= 1  # A zero byte ends a struct.
                continue

            value = int(type_id == _TRUE)
            is_skipped_type = (type_id == _I64) | (type_id == _BINARY)
            if type_id == _I32 or is_skipped_type:
                shift = 0
                while shift == 0 or data[position - 1] >= VARINT_MORE:
                    if position >= len(data) or shift > MAX_VARINT_SHIFT:
                        return DAMAGED
                    value |= (data[position] & VARINT_MASK) << shift
                    shift += VARINT_BITS
                    position += 1
                if type_id != _I64 and value >> 32:
                    return DAMAGED
                if type_id == _BINARY:
                    position += value
                value = (value >> 1) ^ -(value & 1)  # This undoes the zigzag encoding.
            elif (type_id != _TRUE) & (type_id != _FALSE) & (type_id != _STRUCT):
                return DAMAGED

            if depth == 0:
                outer_id += id_delta
            elif depth == 1:
                inner_id += id_delta
            if max(outer_id, inner_id) >= NESTED or (depth < 2 and is_skipped_type):
                return DAMAGED
            if type_id == _STRUCT:
                if depth == 0:
                    if header[NESTED] != ABSENT:
                        return DAMAGED
                    header[NESTED] = outer_id
                depth += 1
            elif depth == 0:
                header[outer_id] = value
            elif depth == 1:
                header[NESTED + inner_id] = value

        if not 0 <= header[_BODY_SIZE] <= len(data) - position:
            return DAMAGED
        header[BODY_START] = position
        position += header[_BODY_SIZE]
        page_count += 1
    return page_count
