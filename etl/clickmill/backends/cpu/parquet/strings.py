"""This module writes a column of strings that seldom repeat, such as ids, as Parquet.

pyarrow spends most of its time on such a column in zstd's search for repeats, which finds nothing
in random ids. Here, a sample of the column decides whether that search is worth its time.
"""

from itertools import pairwise

import numpy as np
from numpy import uint64

from clickmill.arrays import Array, TextBuffers
from clickmill.backends.code_compression import choose_compressor
from clickmill.backends.cpu.counting.texts import WORD_BYTES, copy_text, leading_words, word_at
from clickmill.backends.cpu.intrinsics import store_word, trailing_zeros
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.parquet import writer
from clickmill.backends.cpu.parquet.field_ids import (
    ColumnMetaData,
    ConvertedType,
    Encoding,
    FieldRepetitionType,
    LogicalType,
    SchemaElement,
    Statistics,
    Type,
)
from clickmill.backends.cpu.parquet.page_values import LENGTH_BYTES
from clickmill.backends.cpu.parquet.thrift import binary, i32, i64, list_of, struct

PAGE_BYTES = 1 << 19
"""A page ends with the row in which its strings reach this size, or after PAGE_ROWS rows."""
MAX_STATISTIC_BYTES = 4096
"""As in pyarrow, a longer minimum or maximum is left out of the footer."""


def string_file(name: str, texts: TextBuffers, is_present: Array) -> bytes:
    """Returns a file with one column of UTF-8 strings. Those that are not present become null."""
    offsets = texts.offsets.astype(np.int64, copy=False)
    flags = is_present.view(np.uint8)
    by_size = offsets.searchsorted(np.arange(offsets[0], offsets[-1], PAGE_BYTES)).tolist()
    cuts = sorted({*by_size, *range(0, len(flags), writer.PAGE_ROWS), len(flags)})
    pages = []
    compressor = None
    for first, end in pairwise(cuts):
        levels = writer.encode_levels(np.packbits(flags[first:end], bitorder="little"))
        value_bytes = offsets[end] - offsets[first] + LENGTH_BYTES * (end - first)
        body = np.empty(len(levels) + value_bytes + WORD_BYTES, np.uint8)
        body[: len(levels)] = np.frombuffer(levels, np.uint8)
        size = _frame(offsets[first:], texts.data, flags[first:end], body, len(levels))
        compressor = compressor or choose_compressor(body[len(levels) : size].data)
        pages.append(writer.plain_page(end - first, body[:size].data, compressor))

    statistics = {Statistics.NULL_COUNT: i64(len(flags) - int(np.count_nonzero(flags)))}
    if is_present.any():
        words = leading_words(TextBuffers(offsets, texts.data))
        present_words = words if is_present.all() else words[is_present]
        is_extreme = (words == present_words.min()) | (words == present_words.max())
        rows = _extreme_rows(offsets, texts.data, np.flatnonzero(is_extreme & is_present))
        minimum, maximum = (texts.data[offsets[row] : offsets[row + 1]].tobytes() for row in rows)
        if max(len(minimum), len(maximum)) <= MAX_STATISTIC_BYTES:
            statistics[Statistics.MAX_VALUE] = binary(maximum)
            statistics[Statistics.MIN_VALUE] = binary(minimum)
    chunk = {
        ColumnMetaData.TYPE: i32(Type.BYTE_ARRAY),
        ColumnMetaData.ENCODINGS: list_of([i32(Encoding.PLAIN), i32(Encoding.RLE)]),
        ColumnMetaData.PATH_IN_SCHEMA: list_of([binary(name)]),
        ColumnMetaData.NUM_VALUES: i64(len(flags)),
        ColumnMetaData.STATISTICS: struct(statistics),
    }
    element = {
        SchemaElement.TYPE: i32(Type.BYTE_ARRAY),
        SchemaElement.REPETITION_TYPE: i32(FieldRepetitionType.OPTIONAL),
        SchemaElement.NAME: binary(name),
        SchemaElement.CONVERTED_TYPE: i32(ConvertedType.UTF8),
        SchemaElement.LOGICAL_TYPE: struct({LogicalType.STRING: struct({})}),
    }
    return writer.one_column_file([struct(element)], chunk, pages, len(flags))


@kernel((reads("int64"), reads("uint8"), reads("uint8"), writes("uint8"), INT))
def _frame(offsets: Array, data: Array, is_present: Array, body: Array, size: int) -> int:
    """Appends each present string after its length, and returns the body's new size."""
    for row in range(len(is_present)):
        if is_present[row]:
            start, stop = offsets[row], offsets[row + 1]
            store_word(body, size, uint64(stop - start))
            copy_text(data, start, stop, body, size + LENGTH_BYTES)
            size += LENGTH_BYTES + stop - start
    return size


@helper
def _is_before(offsets: Array, data: Array, row: int, other: int) -> bool:
    """Returns whether a row's string sorts before another's, byte by byte."""
    start, stop = offsets[row], offsets[row + 1]
    other_start, other_stop = offsets[other], offsets[other + 1]
    for offset in range(0, min(stop - start, other_stop - other_start), WORD_BYTES):
        word = word_at(data, start + offset, stop)
        other_word = word_at(data, other_start + offset, other_stop)
        if word != other_word:
            # Shifting out the bytes after the first that differs makes that the highest.
            shift = uint64(8 * (WORD_BYTES - 1 - trailing_zeros(word ^ other_word) // 8))
            return bool(word << shift < other_word << shift)
    return bool(stop - start < other_stop - other_start)


@kernel((reads("int64"), reads("uint8"), reads("int64")))
def _extreme_rows(offsets: Array, data: Array, rows: Array) -> tuple[int, int]:
    """Returns those of the rows that have the least and the greatest string."""
    least = greatest = rows[0]
    for row in rows:
        if _is_before(offsets, data, row, least):
            least = row
        elif _is_before(offsets, data, greatest, row):
            greatest = row
    return least, greatest
