"""Holds a raw column as its distinct cells, so that each is checked and converted only once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array, TextBuffers
from clickmill.backends import host
from clickmill.errors import DataError
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.problems import Problem, cell_text, quote_value
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_values,
    buffers_to_arrow,
    flags_to_arrow,
    numbers_to_arrow,
    text_array,
    text_buffers,
)

BLANKS = " \t\r\n\N{NO-BREAK SPACE}"
"""These are removed from both ends of a cell."""
TEXT = pa.large_string()
REPEAT_SAMPLE_ROWS = 1 << 14
MIN_DISTINCT_SHARE = 0.95
"""If this share of a sample's numbers differ, parsing all is faster than finding the repeats."""

_TEXT_IDS = pa.string().id, pa.binary().id, pa.large_string().id, pa.large_binary().id
WHOLE_FLOAT = r"^(-?(?:0|[1-9][0-9]*))\.0+$"
_MAX_EXACT_FLOAT = 2.0**63
_ENCODING_REMEDY = 'Name the encoding in the schema, such as encoding = "latin-1" under [file].'


@dataclass(frozen=True)
class Cells:
    """The cells of one column, or the items of all its lists."""

    name: str
    values: pa.Array
    """The raw values. They are distinct as a rule, but may repeat or be null."""
    indices: Array
    """For each cell, its index in `values` plus one, or 0 for a null."""
    bad_rows: BadRows
    ends: Array | None = None
    """For the items of lists, the index after each row's last item."""

    @classmethod
    def of(
        cls,
        name: str,
        column: pa.Array | pa.ChunkedArray,
        bad_rows: BadRows,
        ends: Array | None = None,
    ) -> "Cells":
        """Finds the distinct cells of a column. Those of a nested type are reported as bad."""
        if is_text(column.type) and len(column) and not column.null_count:
            distinct, indices = host().index_texts(text_chunks(column))
            return cls(name, like_column(distinct, column), indices, bad_rows, ends)
        column = plain_array(column)
        if pa.types.is_nested(column.type):
            every_cell = cls(name, column, np.arange(1, len(column) + 1), bad_rows, ends)
            remedy = "Write a single value. A column of lists needs list = true in the schema."
            every_cell.reject(~arrow_null_mask(column), "is not a single value", remedy)
            column = pa.nulls(len(column))
        values, indices = _dictionary_encode(column)
        return cls(name, values, indices, bad_rows, ends)

    @classmethod
    def one_for_each_row(cls, name: str, column: pa.Array, bad_rows: BadRows) -> "Cells":
        """Returns the cells of a column that seldom repeats, without finding distinct ones."""
        return cls(name, column, np.arange(1, len(column) + 1, dtype=np.uint32), bad_rows)

    def with_values(self, values: pa.Array) -> "Cells":
        """Returns the same cells, with each value replaced by the one at its index."""
        return Cells(self.name, values, self.indices, self.bad_rows, self.ends)

    def expand(self, values: pa.Array) -> pa.Array:
        """Returns one element for each cell, given one for each value."""
        # Arrow takes and writes an array much faster if it has no null at all.
        first = (
            values[:1] if len(values) and self.indices.min(initial=1) else pa.nulls(1, values.type)
        )
        return pa.concat_arrays([first, values]).take(numbers_to_arrow(self.indices))

    def reject(self, is_bad: Array, reason: str, remedy: str) -> None:
        """Reports the rows that hold a marked value. `reason` follows that value in a sentence."""
        if not is_bad.any():
            return
        bad_cells = np.flatnonzero(np.append(False, is_bad)[self.indices])
        rows = bad_cells if self.ends is None else self.ends.searchsorted(bad_cells, "right")

        def explain(row: int) -> Problem:
            index = int(self.indices[bad_cells[rows.searchsorted(row)]]) - 1
            return Problem(
                self.name, f"{quote_value(show_cell(self.values[index]))} {reason}", remedy
            )

        self.bad_rows.report(rows, explain)

    def reject_missing(self, converted: pa.Array, remedy: str) -> None:
        """Reports the rows that are null, or whose value became null in `converted`."""
        if not converted.null_count and self.indices.min(initial=1):
            return
        is_missing = np.append(True, arrow_null_mask(converted))[self.indices]
        problem = Problem(self.name, "the cell is missing", remedy)
        self.bad_rows.report(np.flatnonzero(is_missing), lambda _: problem)

    def trimmed_texts(self, *, whole_numbers: bool = False) -> pa.Array:
        """Returns each value as text without blanks around it. NaN becomes null.

        With `whole_numbers`, both the float and the text 7.0 become "7".
        """
        values = self.values
        if pa.types.is_floating(values.type):
            return _format_floats(values, whole_numbers=whole_numbers)
        if pa.types.is_timestamp(values.type):  # Arrow writes the fraction even if it is zero.
            return pc.replace_substring_regex(values.cast(TEXT), r"\.0+(Z?)$", r"\1")
        if is_text(values.type) and is_visible_ascii(text_buffers(values)):
            texts = values.cast(options=pc.CastOptions(TEXT, allow_invalid_utf8=True))
        else:
            texts = pc.utf8_trim(self.decoded(), BLANKS)
        if whole_numbers and _has_dot(texts) and pc.any(pc.ends_with(texts, "0")).as_py():
            return pc.replace_substring_regex(texts, WHOLE_FLOAT, r"\1")
        return texts

    def texts(self, missing: Sequence[str], *, whole_numbers: bool = False) -> pa.Array:
        """Returns `trimmed_texts`, with null in place of empty cells and of the missing words."""
        texts = self.trimmed_texts(whole_numbers=whole_numbers)
        is_missing = is_empty(texts)
        if missing:
            is_missing |= as_mask(pc.is_in(texts, text_array(tuple(missing))))
        return with_nulls(texts, is_missing)

    def decoded(self) -> pa.Array:
        """Returns each value as text. Bytes that are not UTF-8 are reported, and become null."""
        try:
            return self.values.cast(TEXT)
        except pa.ArrowNotImplementedError:
            raise DataError(
                f"The column {self.name} has the type {self.values.type}, which cannot be read.\n"
                "Store it as numbers or as text."
            ) from None
        except pa.ArrowInvalid:
            is_bad = np.array([not _is_utf8(value) for value in self.values.to_pylist()])
            self.reject(is_bad, "is not UTF-8 text", _ENCODING_REMEDY)
            return with_nulls(self.values, is_bad).cast(TEXT)


def is_text(data_type: pa.DataType) -> bool:
    """Returns whether the type holds strings or bytes with offsets."""
    return data_type.id in _TEXT_IDS


def seldom_repeats(column: pa.Array | pa.ChunkedArray) -> bool:
    """Returns whether this is a long column of text whose first cells are nearly all different."""
    if not is_text(column.type) or column.null_count or len(column) <= REPEAT_SAMPLE_ROWS:
        return False
    distinct, _ = host().index_texts(text_chunks(column[:REPEAT_SAMPLE_ROWS]))
    return len(distinct.offsets) > MIN_DISTINCT_SHARE * REPEAT_SAMPLE_ROWS


def text_chunks(column: pa.Array | pa.ChunkedArray) -> list[TextBuffers]:
    """Returns the buffers of each chunk of a column of strings or bytes."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return list(map(text_buffers, chunks))


def like_column(values: TextBuffers, column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns values from a column as strings, or as bytes if the column may not be UTF-8."""
    texts = buffers_to_arrow(*values)
    return texts if column.type in (pa.string(), TEXT) else texts.view(pa.large_binary())


def is_visible_ascii(texts: TextBuffers) -> bool:
    """Returns whether the bytes need neither validation nor trimming, as is usual for ids."""
    data = texts.data[texts.offsets[0] : texts.offsets[-1]]
    return bool(ord(" ") < data.min(initial=ord("~")) and data.max(initial=0) <= ord("~"))


def is_empty(texts: pa.Array) -> Array:
    """Returns whether each string has no bytes. The result for a null is arbitrary."""
    offsets = text_buffers(texts).offsets
    return np.asarray(offsets[1:] == offsets[:-1])


def as_mask(flags: pa.Array) -> Array:
    """Returns Arrow's booleans as NumPy's, with false in place of null."""
    bits = np.frombuffer(flags.buffers()[1] or b"", np.uint8)
    mask = np.unpackbits(bits, count=flags.offset + len(flags), bitorder="little")
    mask = mask[flags.offset :].view(np.bool_)
    return mask & ~arrow_null_mask(flags) if flags.null_count else mask


def with_nulls(values: pa.Array, is_null: Array) -> pa.Array:
    """Returns the values with null wherever the mask is true."""
    if not is_null.any():
        return values
    return pc.if_else(flags_to_arrow(is_null), pa.nulls(1, values.type)[0], values)


def plain_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns a column as one array, whose type is one that Arrow's kernels all take."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], TEXT)
    if pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type):
        return column.cast(pa.large_binary())
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def show_cell(cell: pa.Scalar) -> str:
    """Returns a raw cell as text for a message or for the file of rejected rows."""
    if pa.types.is_temporal(cell.type):  # Python has no type for some of Arrow's times.
        cell = cell.cast(TEXT)
    return cell_text(cell.as_py())


def _dictionary_encode(column: pa.Array) -> tuple[pa.Array, Array]:
    if column.null_count == len(column):
        return text_array(()), np.zeros(len(column), np.uint32)
    encoded = pc.dictionary_encode(column)
    codes = arrow_values(encoded.indices, encoded.indices.type.to_pandas_dtype())
    indices = np.add(codes, 1, dtype=np.uint32, casting="unsafe")
    if encoded.indices.null_count:
        indices[arrow_null_mask(encoded.indices)] = 0
    return plain_array(encoded.dictionary), indices


def _has_dot(texts: pa.Array) -> bool:
    return bool((text_buffers(texts).data == ord(".")).any())


def _is_utf8(value: bytes | None) -> bool:
    return value is None or value.decode(errors="ignore").encode() == value


def _format_floats(values: pa.Array, *, whole_numbers: bool) -> pa.Array:
    """Writes floats as a CSV file would, with a whole number as 7.0 or else as 7."""
    numbers = values.to_numpy(zero_copy_only=False)
    is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < _MAX_EXACT_FLOAT)
    integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(TEXT)
    if not whole_numbers:
        integers = pc.binary_join_element_wise(integers, pa.scalar("0", TEXT), pa.scalar(".", TEXT))
    return with_nulls(pc.if_else(is_whole, integers, values.cast(TEXT)), np.isnan(numbers))
