"""Converts raw cells to categories, lists of categories and crosses."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array, DistinctColumn
from clickmill.backends import host
from clickmill.log_schema import LogColumn
from clickmill.sources.logs import sql
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import TEXT, Cells, as_mask, is_text, plain_array, with_nulls
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_values,
    buffers_to_arrow,
    numbers_to_arrow,
    text_buffers,
)

CROSS_SEPARATOR = "|"
"""This stands between the values of a cross. Within a value, it follows a backslash."""

# The cast takes lists as Python prints them, with single quotes.
_PARSE_LIST = """CASE
    WHEN NOT starts_with(cell, '[') THEN NULL
    WHEN json_valid(cell) THEN json_extract_string(cell, '$[*]')
    ELSE TRY_CAST(cell AS VARCHAR[]) END"""


def category_column(
    texts: pa.Array, indices: Array, lengths: Array | None = None
) -> DistinctColumn:
    """Returns a categorical feature, given `Cells.indices` and each value's text or null."""
    is_present = ~arrow_null_mask(texts)
    present = texts.drop_null()
    buffers = text_buffers(present)
    keys = host().hash_texts(buffers)
    order, ranks = host().sort_texts(keys, buffers)
    table = np.zeros(len(texts) + 1, np.uint32)
    table[1:][is_present] = ranks + 1
    sorted_indices = host().take_indices(table, indices)
    return DistinctColumn(keys[order], present.take(order), sorted_indices, lengths)


def with_boolean_spelling(texts: pa.Array, spellings: Sequence[str]) -> pa.Array:
    """Returns the texts with these spellings of false and true in place of any others."""
    for spelling in spellings:
        is_same = pc.equal(pc.ascii_lower(texts), spelling.lower())
        texts = pc.if_else(is_same, pa.scalar(spelling, TEXT), texts)
    return texts


def list_column(
    raw: pa.Array, column: LogColumn, missing: Sequence[str], bad_rows: BadRows
) -> DistinctColumn:
    """Returns a feature with each row's last items. An empty text between separators is no item."""
    lists = to_lists(column.name, raw, column.list, missing, bad_rows)
    lengths = arrow_values(pc.list_value_length(lists).fill_null(0).cast(pa.int64()), np.int64)
    items = Cells.of(column.name, plain_array(pc.list_flatten(lists)), bad_rows, np.cumsum(lengths))
    texts = items.trimmed_texts(whole_numbers=bool(column.whole_numbers))
    is_item = np.append(True, ~as_mask(pc.equal(pc.binary_length(texts), 0)))
    indices, lengths = host().keep_last_items(items.indices, lengths, is_item, column.max_length)
    is_missing = ~is_item[1:] | as_mask(pc.is_in(texts, pa.array(missing, TEXT)))
    return category_column(with_nulls(texts, is_missing), indices, lengths)


def to_lists(
    name: str, raw: pa.Array, separator: str | bool, missing: Sequence[str], bad_rows: BadRows
) -> pa.Array:
    """Returns a column as an array of lists. Text is split at the separator, or read as JSON."""
    if is_list(raw.type):
        return raw
    if isinstance(separator, str) and is_text(raw.type) and not missing:
        return _split(raw, separator)  # Such cells seldom repeat.
    cells = Cells.of(name, raw, bad_rows)
    texts = cells.texts(missing, whole_numbers=True)
    if isinstance(separator, str):
        return cells.expand(pc.split_pattern(texts, separator))
    lists = parse_lists(texts)
    remedy = 'Write it as [1, 2], or name its separator in the schema, such as list = "|".'
    cells.reject(arrow_null_mask(lists) & ~arrow_null_mask(texts), "is not a list", remedy)
    return cells.expand(lists)


def _split(cells: pa.Array, separator: str) -> pa.Array:
    """Splits text or bytes. For a separator of one byte, a kernel is faster than pyarrow."""
    if len(separator.encode()) > 1 or cells.null_count:
        return pc.split_pattern(cells, separator)
    offsets, items = host().split_texts(text_buffers(cells), ord(separator))
    item_bytes = buffers_to_arrow(*items).view(pa.large_binary())
    return pa.LargeListArray.from_arrays(numbers_to_arrow(offsets), item_bytes)


def parse_lists(texts: pa.Array) -> pa.Array:
    """Parses texts such as [1, "a"] into lists of text. Any other text gives null."""
    return sql.select(_PARSE_LIST, pa.table({"cell": texts}))


def is_list(data_type: pa.DataType) -> bool:
    """Returns whether the type holds lists."""
    checks = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(check(data_type) for check in checks)


def cross_texts(columns: Sequence[DistinctColumn]) -> pa.Array:
    """Returns each row's values as one text, which differs whenever any of the values does.

    A missing value is an empty text within it. The result is null if all values are missing.
    """
    parts = []
    for column in columns:
        escaped = pc.replace_substring(column.texts, "\\", "\\\\")
        escaped = pc.replace_substring(escaped, CROSS_SEPARATOR, "\\" + CROSS_SEPARATOR)
        parts.append(pa.concat_arrays([pa.array([""], TEXT), escaped]).take(column.indices))
    joined = pc.binary_join_element_wise(*parts, pa.scalar(CROSS_SEPARATOR, TEXT))
    return with_nulls(joined, np.all([column.indices == 0 for column in columns], axis=0))
