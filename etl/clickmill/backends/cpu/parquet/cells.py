"""This module reads single cells of a Parquet file that clickmill wrote.

Each of its pages is one bit-packed run of dictionary indices, so a row can be read without unpacking
the others.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from clickmill.arrays import CODE_GROUP, Array
from clickmill.backends.cpu.parquet.page_values import DICTIONARY, INDEXED_DATA, LEVELS_IN_BODY, MAX_BIT_WIDTH
from clickmill.backends.cpu.parquet.pages import DECODING_ERRORS, ZSTD, decompress, read_chunk, read_pages, require
from clickmill.backends.cpu.parquet.thrift import read_varint
from clickmill.backends.cpu.text.fields import WORD_BYTES
from clickmill.backends.steps import UnsupportedEncodingError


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
    indices = np.empty(len(rows), np.int64)
    first_row = 0
    try:
        pages = read_pages(chunk, row_count, is_optional=False)
        require(pages["kind"][0] == DICTIONARY and (pages["kind"][1:] == INDEXED_DATA).all())
        require((pages["levels_size"] == LEVELS_IN_BODY).all())
        dictionary = _content(chunk, pages[0]).view(dtype)
        require(len(dictionary) == pages["count"][0])
        for page in pages[1:]:
            start, stop = rows.searchsorted([first_row, first_row + page["count"]])
            if start < stop:
                content = b"".join([_content(chunk, page).data, bytes(WORD_BYTES)])
                indices[start:stop] = _take_codes(content, rows[start:stop] - first_row)
            first_row += page["count"]
        return dictionary[indices]
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None


def _content(chunk: Array, page: np.void) -> Array:
    return decompress(chunk[page["start"] : page["end"]], page["size"], ZSTD)


def _take_codes(page: bytes, rows: Array) -> Array:
    """Returns the codes in some rows of a page that holds a single bit-packed run.

    The page has the codes' bit width, the run's header, the codes, and a spare word.
    """
    width = page[0]
    run_header, codes_start = read_varint(page, 1)
    group_count, is_bit_packed = divmod(run_header, 2)
    require(is_bit_packed and width <= MAX_BIT_WIDTH and rows[-1] < CODE_GROUP * group_count)
    codes_size = group_count * width
    require(codes_start + codes_size + WORD_BYTES == len(page))
    # In this view a word starts at every byte, and it holds any code that starts in that byte.
    words: Array = np.ndarray(codes_size + 1, "<i8", page, codes_start, strides=1)
    bits = rows * width
    mask = (1 << width) - 1
    return np.asarray((words[bits >> 3] >> (bits & 7)) & mask)
