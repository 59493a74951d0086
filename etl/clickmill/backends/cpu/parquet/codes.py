"""This module reads a column of a Parquet file that clickmill wrote, as a dictionary and codes."""

from typing import Any

import numpy as np
import pyarrow.parquet as pq

from clickmill.arrays import CODE_GROUP, Array
from clickmill.backends.cpu.counting.bit_packing import unpack_into
from clickmill.backends.cpu.parquet.cells import dictionary_values, own_pages, packed_codes
from clickmill.backends.cpu.parquet.page_values import SPARE_BYTES
from clickmill.backends.cpu.parquet.pages import DECODING_ERRORS, read_chunk, require
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.steps import UnsupportedEncodingError

DTYPES = {"FLOAT": np.float32, "INT32": np.int32}


def read_codes(file: Any, footer: pq.FileMetaData, index: int, buffer: str) -> tuple[Array, Array]:
    """Returns the dictionary of the column at `index`, and each row's index in that dictionary."""
    try:
        column = footer.schema.column(index)
        require(footer.num_row_groups == 1 and column.max_definition_level == 0)
        require(column.physical_type in DTYPES and column.converted_type == "NONE")
        row_count = footer.num_rows
        chunk = read_chunk(file, footer.row_group(0).column(index))
        dictionary_page, *data_pages = own_pages(chunk, row_count)
        dictionary = dictionary_values(dictionary_page, DTYPES[column.physical_type])
        codes = scratch(buffer, row_count + CODE_GROUP, np.uint32)
        first_row = 0
        for page in data_pages:
            body, width = packed_codes(page)
            packed = scratch("pages", len(body) + SPARE_BYTES, np.uint8)
            packed[: len(body)] = body
            padded_rows = -(-page.length // CODE_GROUP) * CODE_GROUP
            require(first_row + page.length <= row_count)
            unpack_into(packed, width, codes[first_row : first_row + padded_rows])
            first_row += page.length
        codes = codes[:row_count]
        require(first_row == row_count and codes.max(initial=0) < len(dictionary))
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None
    return dictionary, codes
