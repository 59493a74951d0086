"""This module reads single cells of a Parquet file that clickmill wrote.

Each of its pages is one bit-packed run of dictionary indices, so a row can be read without
unpacking the others.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from clickmill.arrays import CODE_GROUP, Array
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.backends.cpu.parquet.page_values import (
    DICTIONARY,
    INDEXED_DATA,
    LEVELS_IN_BODY,
    MAX_BIT_WIDTH,
)
from clickmill.backends.cpu.parquet.pages import (
    DECODING_ERRORS,
    ZSTD,
    decompress,
    read_chunk,
    read_pages,
    require,
)
from clickmill.backends.cpu.parquet.thrift import read_varint
from clickmill.backends.steps import UnsupportedEncodingError


class Page(NamedTuple):
    """A page that clickmill wrote, still compressed."""

    body: Array
    size: int
    """The size of the body once it is decompressed."""
    length: int
    """The number of rows, or of a dictionary's entries."""


def take_cells(path: Path, names: Sequence[str], rows: Array) -> list[Array]:
    """Returns each named column's values in some rows of a file that clickmill wrote.

    The row indices must ascend. A nullable column, or a file from another writer, raises an
    UnsupportedEncodingError.
    """
    with path.open("rb") as file:
        footer = pq.read_metadata(file)
        fields = footer.schema.to_arrow_schema()
        require(not any(fields.field(name).nullable for name in names))
        columns: list[list[Array]] = [[] for _ in names]
        first_row = 0
        for group in map(footer.row_group, range(footer.num_row_groups)):
            start, stop = rows.searchsorted([first_row, first_row + group.num_rows])
            if start < stop:
                for name, chunks in zip(names, columns, strict=True):
                    data = read_chunk(file, group.column(fields.get_field_index(name)))
                    dtype = fields.field(name).type.to_pandas_dtype()
                    group_rows = rows[start:stop] - first_row
                    chunks.append(take_values(data, group.num_rows, dtype, group_rows))
            first_row += group.num_rows
    return [np.concatenate(chunks) for chunks in columns]


def take_values(chunk: Array, row_count: int, dtype: DTypeLike, rows: Array) -> Array:
    """Returns the values in some ascending rows of a chunk from `read_chunk` that has no nulls."""
    try:
        dictionary_page, *data_pages = own_pages(chunk, row_count)
        dictionary = dictionary_values(dictionary_page, dtype)
        first_rows = list(accumulate((page.length for page in data_pages), initial=0))
        spans = pairwise(rows.searchsorted(first_rows).tolist())
        require(not len(rows) or 0 <= rows[0] <= rows[-1] < row_count)
        rows = np.ascontiguousarray(rows, np.int64)
        indices = np.empty(len(rows), np.int64)
        for page, first_row, (start, stop) in zip(data_pages, first_rows, spans, strict=False):
            if start < stop:
                _take_codes(*packed_codes(page), first_row, rows[start:stop], indices[start:stop])
        return dictionary[indices]
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None


def own_pages(chunk: Array, row_count: int) -> list[Page]:
    """Returns a chunk's dictionary page, and then its data pages, which hold indices into that."""
    pages = read_pages(chunk, row_count, is_optional=False)
    require(pages["kind"][0] == DICTIONARY and (pages["kind"][1:] == INDEXED_DATA).all())
    require((pages["levels_size"] == LEVELS_IN_BODY).all())
    fields = zip(*(pages[name].tolist() for name in ("start", "end", "size", "count")), strict=True)
    return [Page(chunk[start:end], size, count) for start, end, size, count in fields]


def dictionary_values(page: Page, dtype: DTypeLike) -> Array:
    """Returns the values of a dictionary page."""
    values = decompress(page.body, page.size, ZSTD).view(dtype)
    require(len(values) == page.length)
    return values


def packed_codes(page: Page) -> tuple[Array, int]:
    """Returns the bytes and the bit width of a data page's codes, which must be one packed run."""
    content = decompress(page.body, page.size, ZSTD)
    width = int(content[0])
    run_header, codes_start = read_varint(content.data, 1)  # type: ignore[arg-type]
    group_count, is_bit_packed = divmod(run_header, 2)
    require(is_bit_packed and width <= MAX_BIT_WIDTH and page.length <= CODE_GROUP * group_count)
    require(codes_start + group_count * width == len(content))
    return content[codes_start:], width


@kernel((reads("uint8"), INT, INT, reads("int64"), writes("int64")))
def _take_codes(packed: Array, width: int, first_row: int, rows: Array, codes: Array) -> None:
    """Reads the codes of these rows, from a page that starts at `first_row`."""
    for index in range(len(rows)):
        bit = (rows[index] - first_row) * width
        word = 0  # The page has no spare bytes, so the code's own are read one by one.
        for position in range((bit + width - 1) >> 3, (bit >> 3) - 1, -1):
            word = (word << 8) | packed[position]
        codes[index] = (word >> (bit & 7)) & ((1 << width) - 1)
