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
from clickmill.sources.logs.cells import (
    TEXT,
    Cells,
    as_mask,
    is_empty,
    is_text,
    is_visible_ascii,
    like_column,
    plain_array,
    text_chunks,
    with_nulls,
)
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_values,
    take_texts,
    text_array,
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
    is_present = ~arrow_null_mask(texts) if texts.null_count else slice(None)
    present = texts.drop_null() if texts.null_count else texts
    buffers = text_buffers(present)
    keys = host().hash_texts(buffers)
    order, ranks = host().sort_texts(keys, buffers)
    table = np.zeros(len(texts) + 1, np.uint32)
    table[1:][is_present] = ranks + 1
    sorted_indices = host().take_indices(table, indices)
    return DistinctColumn(
        host().take_indices(keys, order), take_texts(present, order), sorted_indices, lengths
    )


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
    items, lengths = _items(raw, column, missing, bad_rows)
    texts = items.trimmed_texts(whole_numbers=bool(column.whole_numbers))
    is_missing = is_empty(texts) & ~arrow_null_mask(texts)
    indices = items.indices
    if is_missing.any() or 0 < column.max_length < lengths.max(initial=0):
        is_item = np.append(True, ~is_missing)
        indices, lengths = host().keep_last_items(indices, lengths, is_item, column.max_length)
    if missing:
        is_missing |= as_mask(pc.is_in(texts, text_array(tuple(missing))))
    return category_column(with_nulls(texts, is_missing), indices, lengths)


def _items(
    raw: pa.Array | pa.ChunkedArray, column: LogColumn, missing: Sequence[str], bad_rows: BadRows
) -> tuple[Cells, Array]:
    """Returns the items of all lists, and their lengths. Some that do not count may be left out."""
    separator = column.list.encode() if isinstance(column.list, str) else b""
    if len(separator) == 1 and is_text(raw.type) and not missing and not raw.null_count:
        chunks = text_chunks(raw)
        # An item of blanks does not count, so the last ones are known only if there is none.
        max_length = column.max_length if all(map(is_visible_ascii, chunks)) else 0
        distinct, indices, lengths = host().index_items(chunks, separator[0], max_length)
        values = like_column(distinct, raw)
        return Cells(column.name, values, indices, bad_rows, np.cumsum(lengths)), lengths
    lists = to_lists(column.name, plain_array(raw), column.list, missing, bad_rows)
    lengths = arrow_values(pc.list_value_length(lists).fill_null(0).cast(pa.int32()), np.int32)
    items = plain_array(pc.list_flatten(lists))
    return Cells.of(column.name, items, bad_rows, np.cumsum(lengths)), lengths


def to_lists(
    name: str, raw: pa.Array, separator: str | bool, missing: Sequence[str], bad_rows: BadRows
) -> pa.Array:
    """Returns a column as an array of lists. Text is split at the separator, or read as JSON."""
    if is_list(raw.type):
        return raw
    if isinstance(separator, str) and is_text(raw.type) and not missing:
        return pc.split_pattern(raw, separator)  # Such cells seldom repeat.
    cells = Cells.of(name, raw, bad_rows)
    texts = cells.texts(missing, whole_numbers=True)
    if isinstance(separator, str):
        return cells.expand(pc.split_pattern(texts, separator))
    lists = parse_lists(texts)
    remedy = 'Write it as [1, 2], or name its separator in the schema, such as list = "|".'
    cells.reject(arrow_null_mask(lists) & ~arrow_null_mask(texts), "is not a list", remedy)
    return cells.expand(lists)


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
