"""This module recovers the raw numbers, and the missing cells, behind prepared dense columns.

Most raw numbers follow from undoing a column's steps. The others are *residuals*: a missing cell
that was filled with 0, a negative number that was clipped, or a number that went into a bucket.
`prepare` writes them to a small Parquet file for each part, row for row with the prepared file.

That file has only the columns with a residual in the part, and is empty if there are none.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, dense_values
from clickmill.backends.steps import Backend, OutputColumn
from clickmill.counts.parts import StagedColumn, StagedPart
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.numbers import NumberEncoder
from clickmill.transform.rules import NUMERIC_STEPS, Dense
from clickmill.transform.steps import MAX_FLOAT32, Fill, Learned, undo_steps

FORMAT = 1
SUFFIX = ".res"
"""With .parquet, a search for prepared files would find these. A longer one may not fit a name."""
NO_RESIDUAL = -np.inf
"""A cell of the file has this value if undoing the steps gives the raw number."""
MISSING = np.inf
"""A cell of the file has this value if the raw cell was missing."""
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-6
"""A number counts as recovered within these errors, which allow for the rounding to float32."""


@dataclass(frozen=True)
class NumberDecoder:
    """A function from a dense column's prepared values to its raw numbers, with NaN for missing."""

    rules: Dense
    learned: Learned
    has_whole_numbers: bool

    @classmethod
    def of_column(cls, transform: TransformMetadata, name: str) -> "NumberDecoder":
        """Returns the decoder for one of the transform's dense columns."""
        return cls(transform.rules.dense[name], transform.dense[name], not transform.schema.log)

    def __call__(self, prepared: Array) -> Array:
        """Returns the raw number for each prepared value. A residual may override it."""
        numbers = self.undo(prepared)
        if self.has_whole_numbers:
            numbers = np.rint(numbers) + 0  # Adding 0 turns -0 into 0.
        return np.where(prepared == self._final_fill, np.nan, numbers)

    def undo(self, prepared: Array) -> Array:
        """Undoes the steps, and returns NaN throughout if they cannot be undone."""
        numbers = None
        if self.rules.type != "category":
            numbers = undo_steps(self.rules.steps, prepared.astype(np.float64), self.learned)
        return np.full(len(prepared), np.nan) if numbers is None else numbers

    @property
    def _final_fill(self) -> np.float32:
        """Returns the prepared value that stands for a missing cell, or NaN if there is none.

        A fill that other steps follow does not count, since CPUs round logarithms differently.
        """
        steps = self.rules.steps
        return np.float32(steps[-1].value if steps and isinstance(steps[-1], Fill) else np.nan)


def write_residuals(
    backend: Backend, transform: TransformMetadata, part: StagedPart, path: Path
) -> FileFingerprint:
    """Writes the residuals of a staged part."""
    schema = transform.schema
    outputs = []
    for name in schema.dense:
        column = part[name]
        residuals = _residuals(NumberDecoder.of_column(transform, name), column)
        if residuals is not None:
            rows = column.code_rows if column.null_count else column.key_rows
            outputs.append(OutputColumn(name, name, residuals, value_rows=rows))
    if not outputs:
        return write_file(path, [])
    codes = [part[name].codes for name in schema.dense]
    metadata = {"clickmill.format": str(FORMAT)}
    return write_file(path, backend.write_parquet(codes, schema, outputs, metadata))


def _residuals(decode: NumberDecoder, column: StagedColumn) -> Array | None:
    """Returns the file's value for each of the column's codes, or None if it has no residual."""
    # What the two default recipes lose is known, which saves encoding and decoding every value.
    if decode.rules == Dense(NUMERIC_STEPS) and not _may_equal_fill(decode, column.keys):
        return None
    if decode.rules == Dense() and decode.has_whole_numbers:
        return _negative_and_missing(column)
    raw = dense_values(column.keys).astype(np.float64)
    if column.null_count:
        raw = np.append(raw, np.nan)
    decoded = np.full(len(raw), np.nan)
    if decode.rules.type != "category":
        decoded = decode(NumberEncoder(decode.rules, decode.learned).encode_numbers(raw))
        if decode.rules.keep_nulls:
            decoded[np.isnan(raw)] = np.nan
    # In a column of tiny numbers, the absolute tolerance shrinks with them.
    tolerance = ABSOLUTE_TOLERANCE * min(1, np.nanmax(np.abs(raw), initial=0))
    is_recovered = np.isclose(decoded, raw, RELATIVE_TOLERANCE, tolerance, equal_nan=True)
    if is_recovered.all():
        return None
    residuals = np.where(np.isnan(raw), MISSING, raw.clip(-MAX_FLOAT32, MAX_FLOAT32))
    return np.where(is_recovered, NO_RESIDUAL, residuals).astype(np.float32)


def _negative_and_missing(column: StagedColumn) -> Array | None:
    numbers = dense_values(column.keys)
    negative_count = int(numbers.searchsorted(numbers.dtype.type(0)))
    if not negative_count and not column.null_count:
        return None
    residuals = np.full(len(numbers) + bool(column.null_count), NO_RESIDUAL, np.float32)
    residuals[:negative_count] = numbers[:negative_count]
    residuals[len(numbers) :] = MISSING
    return residuals


def _may_equal_fill(decode: NumberDecoder, keys: Array) -> bool:
    """Returns whether a present cell is prepared as 0. Only the keys beside the mean can be."""
    index = int(dense_values(keys).searchsorted(decode.undo(np.zeros(1))[0]))
    neighbors = keys[max(0, index - 1) : index + 1]
    return not NumberEncoder(decode.rules, decode.learned)(neighbors).all()
