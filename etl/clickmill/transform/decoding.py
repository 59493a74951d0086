"""Turns prepared rows back into raw ones, for a new fit after the raw files have been deleted.

The counts hold every raw value of a column, so encoding them shows which raw value each prepared
value came from. Where several raw values share a prepared one, as the rare ones do, any of them
stands in for the others. `ColumnDecoder.suits` checks that another Transform cannot tell the
difference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.counts.runs import map_runs
from clickmill.storage.array_file import create_mapped, map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint, atomic_write_path, fingerprint_file
from clickmill.transform.encoder import Ids, Numbers, column_encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.steps import LEARNING_STEPS, MinMax, Standardize

MISSING = -1
"""The decoded key of a prepared value that only missing cells have."""
BATCH_KEYS = 1 << 20
ROUNDING = 1e-6
"""How far a float may be off, since large integers that are close together share a float32."""


@dataclass(frozen=True)
class ColumnDecoder:
    """Decodes one column, through a table that is kept in the file `path`."""

    name: str
    fit: TransformMetadata
    """The Transform that prepared the rows."""
    folder: Path
    """The folder of that Transform."""
    path: Path

    def write_table(self, counts: Sequence[Path]) -> FileFingerprint:
        """Writes the table from the counts of the days that are to be decoded."""
        encode = column_encoder(self.fit, self.folder, self.name)
        if isinstance(encode, Numbers):
            values, keys = self._number_table(encode, counts)
            return write_arrays(self.path, [(self.name, [values, keys])])
        if not self._ids:  # The hashes are kept as they are.
            return write_arrays(self.path, [])
        with atomic_write_path(self.path) as temporary:
            table = create_mapped(temporary, self._ids, np.int64)
            table[:] = MISSING
            for keys in self._keys(counts):
                table[encode(keys)] = keys
        return fingerprint_file(self.path)

    def load(self) -> Callable[[Array], Array]:
        """Returns the function from prepared values to raw keys, which are int64."""
        if self._ids:
            table = np.load(self.path, mmap_mode="r")
            return lambda ids: np.asarray(table[ids])
        if self.name in self.fit.rules.categorical:
            return lambda hashes: hashes.astype(np.int64)
        [(values, keys)] = map_arrays(self.path, [self.name])[self.name]
        # The nearest value is taken, as another type of CPU may have rounded the rows differently.
        middles = (values[:-1] + values[1:]) / 2
        return lambda numbers: np.asarray(keys[middles.searchsorted(numbers)])

    def suits(
        self, other: TransformMetadata, folder: Path, counts: Sequence[Path], nulls: int
    ) -> bool:
        """Returns whether `other` gives each decoded cell what it gives the true raw cell."""
        decode, encode = self.load(), column_encoder(self.fit, self.folder, self.name)
        encode_other = column_encoder(other, folder, self.name)
        for keys in self._keys(counts):
            stand_ins = decode(encode(keys)).astype(np.uint32)
            if not _agree(encode_other(stand_ins), encode_other(keys)):
                return False
        if not nulls or encode.missing is None or _flags_missing(self.fit, self.name):
            return True
        stand_in = decode(encode.missing)
        if stand_in[0] == MISSING:
            return True
        if encode_other.missing is None or _flags_missing(other, self.name):
            return False
        return _agree(encode_other(stand_in.astype(np.uint32)), encode_other.missing)

    def is_rare(self, keys: Array) -> Array:
        """Returns which keys are rare. After decoding, they carry the rows of other rare values."""
        vocabulary = self.fit.categorical.get(self.name)
        if not vocabulary or not vocabulary.rare_rows:
            return np.zeros(len(keys), np.bool_)
        rules = self.fit.rules.categorical[self.name]
        ids = column_encoder(self.fit, self.folder, self.name)(keys)
        first = rules.rare_id(vocabulary.values)
        return (ids >= first) & (ids < first + rules.rare_buckets)

    @property
    def _ids(self) -> int | None:
        return next(column.ids for column in self.fit.columns if column.name == self.name)

    def _keys(self, counts: Sequence[Path]) -> Iterator[Array]:
        for run in map_runs(counts, [self.name])[self.name]:
            for first in range(0, len(run.keys), BATCH_KEYS):
                yield run.keys[first : first + BATCH_KEYS]

    def _number_table(self, encode: Numbers | Ids, counts: Sequence[Path]) -> tuple[Array, Array]:
        """Returns the prepared values in rising order, and a raw key for each."""
        filled = np.zeros(1) if encode.missing is None else encode.missing
        values, keys = filled.astype(np.float64), np.array([MISSING], np.int64)
        for some in self._keys(counts):
            # `unique` takes the first of equal values, so a real key displaces MISSING.
            values, places = np.unique(np.concatenate([encode(some), values]), return_index=True)
            keys = np.concatenate([some, keys])[places]
        return values, keys


def can_be_fitted_again(fit: TransformMetadata) -> bool:
    """Returns whether some of the fit's rows, once decoded, give the same fit as the raw rows.

    A value that is rare among all rows is rare among some of them, unless a cap made it rare.
    """
    for name, vocabulary in fit.categorical.items():
        rules = fit.rules.categorical[name]
        is_capped = 0 < rules.max_vocab <= vocabulary.values + rules.reserved
        if vocabulary.rare_rows and (is_capped or rules.rare == rules.start):
            return False
    for dense in fit.rules.dense.values():
        if any(isinstance(step, LEARNING_STEPS) for step in dense.steps):
            *earlier, last = dense.steps
            is_scaled = dense.type == "float32" and isinstance(last, Standardize | MinMax)
            if not is_scaled or any(isinstance(step, LEARNING_STEPS) for step in earlier):
                return False
    return True


def _flags_missing(fit: TransformMetadata, name: str) -> bool:
    return name in fit.rules.dense and fit.rules.dense[name].missing_flag


def _agree(found: Array, expected: Array) -> bool:
    if expected.dtype == np.float32:
        return np.allclose(found, expected, rtol=ROUNDING, atol=ROUNDING)
    return np.array_equal(found, expected)
