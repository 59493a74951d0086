"""This module writes a column of lists of ids as Parquet, from the codes of its items.

Parquet stores an *entry* for each item, and one for each empty list. An entry's repetition level is
0 if it starts a row, and its definition level is 0 if it stands for an empty list.
"""

from itertools import pairwise

import numpy as np

from clickmill.arrays import Array, Codes
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.parquet import writer
from clickmill.backends.cpu.parquet.field_ids import (
    ColumnMetaData,
    ConvertedType,
    Encoding,
    FieldRepetitionType,
    LogicalType,
    SchemaElement,
    Type,
)
from clickmill.backends.cpu.parquet.thrift import Value, binary, i32, i64, list_of, struct
from clickmill.backends.steps import OutputColumn

PAGE_ENTRIES = 1 << 18
"""A page ends with the row in which its entries reach this number."""

_PATH = "list", "element"


def list_file(output: OutputColumn, codes: Codes, lengths: Array) -> bytes:
    """Returns a file with one column of lists of int32, in which nothing is null."""
    dictionary, remap = writer.dictionary_of(output.values, output.value_rows)
    width = Codes.width_for(len(dictionary))
    indices = bit_packing.unpack_codes(codes)
    entry_starts = np.append(0, np.cumsum(np.maximum(lengths, 1)))
    cuts = entry_starts.searchsorted(np.arange(0, entry_starts[-1], PAGE_ENTRIES)).tolist()
    pages = [writer.dictionary_page(dictionary)]
    first_item = 0
    for first_row, end_row in pairwise(dict.fromkeys([*cuts, len(lengths)])):
        starts = entry_starts[first_row : end_row + 1] - entry_starts[first_row]
        entry_count = int(starts[-1])
        empty_entries = starts[:-1][lengths[first_row:end_row] == 0]
        item_count = entry_count - len(empty_entries)
        items = indices[first_item : first_item + item_count]
        first_item += item_count
        body = (
            writer.encode_levels(_levels(entry_count, starts[:-1]))
            + writer.page_prefix(_levels(entry_count, empty_entries), item_count, width)
            + bit_packing.pack(items, remap, width).packed.data[
                : writer.packed_size(item_count, width)
            ]
        )
        pages.append(writer.data_page(entry_count, body))
    encodings = Encoding.PLAIN, Encoding.RLE_DICTIONARY, Encoding.RLE
    chunk = {
        ColumnMetaData.TYPE: i32(Type.INT32),
        ColumnMetaData.ENCODINGS: list_of(list(map(i32, encodings))),
        ColumnMetaData.PATH_IN_SCHEMA: list_of(list(map(binary, (output.name, *_PATH)))),
        ColumnMetaData.NUM_VALUES: i64(int(entry_starts[-1])),
    }
    return writer.one_column_file(_schema_elements(output.name), chunk, pages, len(lengths))


def _levels(entry_count: int, zeros: Array) -> Array:
    """Returns a packed bit for each entry, which is set unless the entry is among `zeros`."""
    levels = np.ones(entry_count, np.bool_)
    levels[zeros] = False
    return np.packbits(levels, bitorder="little")


def _schema_elements(name: str) -> list[Value]:
    """Returns the three levels with which the format describes a list."""
    column = {
        SchemaElement.REPETITION_TYPE: i32(FieldRepetitionType.REQUIRED),
        SchemaElement.NAME: binary(name),
        SchemaElement.NUM_CHILDREN: i32(1),
        SchemaElement.CONVERTED_TYPE: i32(ConvertedType.LIST),
        SchemaElement.LOGICAL_TYPE: struct({LogicalType.LIST: struct({})}),
    }
    repeated = {
        SchemaElement.REPETITION_TYPE: i32(FieldRepetitionType.REPEATED),
        SchemaElement.NAME: binary(_PATH[0]),
        SchemaElement.NUM_CHILDREN: i32(1),
    }
    element = {
        SchemaElement.TYPE: i32(Type.INT32),
        SchemaElement.REPETITION_TYPE: i32(FieldRepetitionType.REQUIRED),
        SchemaElement.NAME: binary(_PATH[1]),
    }
    return [struct(column), struct(repeated), struct(element)]
