"""This module turns prepared rows back into raw ones, for a new fit when the raw files are gone.

The counts hold every raw value of a column, so encoding them shows which raw value each prepared
value came from. Where several raw values share a prepared one, as the rare ones do, any of them
stands in for the others. `ColumnDecoder.is_exact_for` checks that another transform cannot tell the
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
from clickmill.transform.encoder import column_encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.numbers import NumberEncoder
from clickmill.transform.rules import Dense
from clickmill.transform.steps import LEARNING_STEPS, MinMax, Standardize

MISSING_KEY = -1
"""The key that a prepared value decodes to if only missing cells have that value."""
BATCH_KEYS = 1 << 20
"""The number of keys that are encoded at a time, which bounds the memory."""
FLOAT_TOLERANCE = 1e-6
"""Floats may be this far off, since large integers that are close together share a float32."""


@dataclass(frozen=True)
class ColumnDecoder:
    """A decoder from one column's prepared values to raw keys, through a table in a file."""

    name: str
    metadata: TransformMetadata
    """The transform that prepared the rows."""
    folder: Path
    """The folder of that transform."""
    path: Path
    """The file that holds the table."""

    def write_table(self, counts: Sequence[Path]) -> FileFingerprint:
        """Writes the table, given the files of counts of the days that are to be decoded."""
        encode = column_encoder(self.metadata, self.folder, self.name)
        if isinstance(encode, NumberEncoder):
            values, keys = self._number_table(encode, counts)
            return write_arrays(self.path, [(self.name, [values, keys])])
        if not self._id_count:  # The hashes were kept as they are, so they need no table.
            return write_arrays(self.path, [])
        with atomic_write_path(self.path) as temporary:
            keys_by_id = create_mapped(temporary, self._id_count, np.int64)
            keys_by_id[:] = MISSING_KEY
            for keys in self._key_batches(counts):
                keys_by_id[encode(keys)] = keys
        return fingerprint_file(self.path)

    def load(self) -> Callable[[Array], Array]:
        """Opens the table, and returns a function from prepared values to raw keys as int64."""
        if self._id_count:
            keys_by_id = np.load(self.path, mmap_mode="r")
            return lambda ids: np.asarray(keys_by_id[ids])
        if self.name in self.metadata.rules.categorical:
            return lambda hashes: hashes.astype(np.int64)
        [(values, keys)] = map_arrays(self.path, [self.name])[self.name]
        # The nearest value is taken, as another type of CPU may have rounded the rows differently.
        midpoints = (values[:-1] + values[1:]) / 2
        return lambda numbers: np.asarray(keys[midpoints.searchsorted(numbers)])

    def is_exact_for(
        self, other: TransformMetadata, folder: Path, counts: Sequence[Path], nulls: int
    ) -> bool:
        """Returns whether `other` encodes each decoded cell as it would the true raw cell.

        `folder` holds that other transform. `counts` are the files with the column's raw keys, and
        `nulls` is the number of its missing cells.
        """
        decode = self.load()
        encode = column_encoder(self.metadata, self.folder, self.name)
        encode_other = column_encoder(other, folder, self.name)
        for keys in self._key_batches(counts):
            stand_ins = decode(encode(keys)).astype(np.uint32)
            if not _agree(encode_other(stand_ins), encode_other(keys)):
                return False

        # Missing cells decode exactly if they became nulls, have a flag, or have their own value.
        if not nulls or encode.missing is None or _has_missing_flag(self.metadata, self.name):
            return True
        stand_in = decode(encode.missing)
        if stand_in[0] == MISSING_KEY:
            return True
        # Otherwise they decode to a real value, from which `other` must not distinguish them.
        if encode_other.missing is None or _has_missing_flag(other, self.name):
            return False
        return _agree(encode_other(stand_in.astype(np.uint32)), encode_other.missing)

    def is_rare(self, keys: Array) -> Array:
        """Returns which keys are rare. In decoded rows, those stand in for other rare values."""
        vocabulary = self.metadata.categorical.get(self.name)
        if not vocabulary or not vocabulary.rare_rows:
            return np.zeros(len(keys), np.bool_)
        rules = self.metadata.rules.categorical[self.name]
        ids = column_encoder(self.metadata, self.folder, self.name)(keys)
        first_rare_id = rules.rare_id(vocabulary.values)
        return (ids >= first_rare_id) & (ids < first_rare_id + rules.rare_buckets)

    @property
    def _id_count(self) -> int | None:
        """Returns the number of ids in the prepared column, or None if it does not hold ids."""
        return next(column.ids for column in self.metadata.columns if column.name == self.name)

    def _key_batches(self, counts: Sequence[Path]) -> Iterator[Array]:
        """Yields all of the column's raw keys. A key repeats if several days have it."""
        for run in map_runs(counts, [self.name])[self.name]:
            for start in range(0, len(run.keys), BATCH_KEYS):
                yield run.keys[start : start + BATCH_KEYS]

    def _number_table(self, encode: NumberEncoder, counts: Sequence[Path]) -> tuple[Array, Array]:
        """Returns the prepared values in ascending order, and a raw key for each."""
        fill_value = np.zeros(1) if encode.missing is None else encode.missing
        values = fill_value.astype(np.float64)
        keys = np.array([MISSING_KEY], np.int64)
        for batch in self._key_batches(counts):
            # `unique` takes the first of equal values, so a real key displaces MISSING.
            values, indices = np.unique(np.concatenate([encode(batch), values]), return_index=True)
            keys = np.concatenate([batch, keys])[indices]
        return values, keys


def can_be_decoded(metadata: TransformMetadata) -> bool:
    """Returns whether decoding applies. It knows only 32-bit keys, and no added columns."""
    return not metadata.schema.log and not metadata.has_added_columns


def can_be_fitted_again(metadata: TransformMetadata) -> bool:
    """Returns whether a subset of the fitted rows gives the same fit when decoded as when raw.

    Decoding loses the rare values. That is harmless, because a value that is rare among all rows is
    also rare in a subset. It is not harmless if `max_vocab` made the value rare, or if rare values
    share their id with a frequent one.
    """
    for name, vocabulary in metadata.categorical.items():
        rules = metadata.rules.categorical[name]
        is_capped = 0 < rules.max_vocab <= vocabulary.values + rules.reserved_id_count
        if vocabulary.rare_rows and (is_capped or rules.rare == rules.first_value_id):
            return False
    return all(_can_refit_dense(rules) for rules in metadata.rules.dense.values())


def _can_refit_dense(rules: Dense) -> bool:
    """Returns whether the steps learn nothing, or learn only a final scaling, which is lossless."""
    if not any(isinstance(step, LEARNING_STEPS) for step in rules.steps):
        return True
    *earlier, last = rules.steps
    if any(isinstance(step, LEARNING_STEPS) for step in earlier):
        return False
    return rules.type == "float32" and isinstance(last, Standardize | MinMax)


def _has_missing_flag(metadata: TransformMetadata, name: str) -> bool:
    return name in metadata.rules.dense and metadata.rules.dense[name].missing_flag


def _agree(actual: Array, expected: Array) -> bool:
    """Returns whether two arrays of outputs are equal, within the tolerance if they are floats."""
    if expected.dtype == np.float32:
        return np.allclose(actual, expected, rtol=FLOAT_TOLERANCE, atol=FLOAT_TOLERANCE)
    return np.array_equal(actual, expected)
