"""This module decodes columns of a Parquet file that clickmill wrote into one row-major array.

Each of the file's pages is one bit-packed run of dictionary indices, and all columns are cut into
pages at the same rows. So the rows can be written once, without an array for each column.
"""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy import uint32
from numpy.typing import DTypeLike

from clickmill.arrays import CODE_GROUP, Array
from clickmill.backends.cpu.counting.bit_packing import unpack_groups
from clickmill.backends.cpu.jit import kernel, reads, writes
from clickmill.backends.cpu.parquet.cells import Page, dictionary_values, own_pages, packed_codes
from clickmill.backends.cpu.parquet.page_values import (
    SPARE_BYTES,
)
from clickmill.backends.cpu.parquet.pages import (
    DECODING_ERRORS,
    read_chunk,
    require,
)
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.steps import UnsupportedEncodingError

PHYSICAL_TYPES = {"float32": "FLOAT", "int32": "INT32"}
BLOCK_ROWS = 256
"""This many codes of each column are unpacked at a time, so that they stay in the cache."""


def read_rows(path: Path, names: Sequence[str], dtype: DTypeLike) -> Array:
    """Returns the named columns, which must all be stored as `dtype`, shaped (rows, columns).

    A nullable column, or a file from another writer, raises an UnsupportedEncodingError.
    """
    with path.open("rb") as file:
        try:
            footer = pq.read_metadata(file)
            indices = [footer.schema.names.index(name) for name in names]
            for column in map(footer.schema.column, indices):
                require(column.physical_type == PHYSICAL_TYPES[np.dtype(dtype).name])
                require(column.max_definition_level == 0)
            groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
            rows = np.empty((sum(group.num_rows for group in groups), len(names)), np.uint32)
            first_row = 0
            for group in groups:
                chunks = [read_chunk(file, group.column(index)) for index in indices]
                _decode_chunks(chunks, rows[first_row : first_row + group.num_rows])
                first_row += group.num_rows
        except DECODING_ERRORS:
            raise UnsupportedEncodingError from None
    return rows.view(dtype)


def _decode_chunks(chunks: Sequence[Array], rows: Array) -> None:
    """Fills `rows` from the column chunks of one row group."""
    columns = [own_pages(chunk, len(rows)) for chunk in chunks]
    dictionary_pages, *data_pages = zip(*columns, strict=True)
    dictionaries = np.concatenate([dictionary_values(page, np.uint32) for page in dictionary_pages])
    dictionary_ends = np.cumsum([0, *(page.length for page in dictionary_pages)])
    block = np.empty((len(chunks), BLOCK_ROWS), np.uint32)
    first_row = 0
    for pages in data_pages:
        row_count = pages[0].length
        require(all(page.length == row_count for page in pages))
        content, runs = _join_codes(pages)
        page_rows = rows[first_row : first_row + row_count]
        require(_fill_rows(content, runs, dictionaries, dictionary_ends, block, page_rows))
        first_row += row_count


def _join_codes(pages: Sequence[Page]) -> tuple[Array, Array]:
    """Returns the pages' packed codes in one array, and each page's offset and bit width."""
    bodies, widths = zip(*map(packed_codes, pages), strict=True)
    *offsets, size = accumulate(map(len, bodies), initial=0)
    content = scratch("pages", size + SPARE_BYTES, np.uint8)
    np.concatenate(bodies, out=content[:size])
    return content, np.array(list(zip(offsets, widths, strict=True)), np.int64)


@kernel(
    (reads("uint8"), reads("int64", 2), reads("uint32"), reads("int64"), *[writes("uint32", 2)] * 2)
)
def _fill_rows(
    content: Array,
    runs: Array,
    dictionaries: Array,
    dictionary_ends: Array,
    block: Array,
    rows: Array,
) -> bool:
    """Looks up every code, and returns whether all were in their column's dictionary.

    `block` is a buffer for each column's BLOCK_ROWS indices into `dictionaries`.
    """
    for start in range(0, len(rows), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(rows) - start)
        for column in range(len(runs)):
            width = runs[column, 1]
            position = runs[column, 0] + start // CODE_GROUP * width
            base = dictionary_ends[column]
            unpack_groups(content, position, width, base, block[column], 0, count)
            largest = uint32(0)
            for row in range(count):
                largest = max(largest, uint32(block[column, row] - uint32(base)))
            if largest >= dictionary_ends[column + 1] - base:
                return False
        block_rows = rows[start:]
        for row in range(count):
            for column in range(len(runs)):
                block_rows[row, column] = dictionaries[block[column, row]]
    return True
