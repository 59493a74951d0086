"""This module maps a column's raw keys to the keys that get ids.

Three things can come before the vocabulary: the steps of a dense column, a fill for missing cells,
and a modulus. Fitting and encoding both apply them through `KeyMapper`, so they cannot disagree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Counts, dense_keys, dense_values
from clickmill.counts.runs import Run, SeenRun, StoredRun, merge_runs, merge_unsorted
from clickmill.transform.rules import Categorical, Dense
from clickmill.transform.steps import Learned, apply_steps

_INT32 = np.iinfo(np.int32)


def round_to_int32(values: Array) -> Array:
    """Rounds floats to the nearest integer, with ties to even, and clips them to fit int32."""
    return np.asarray(np.clip(np.rint(values), _INT32.min, _INT32.max), np.int32)


@dataclass(frozen=True)
class KeyMapper:
    """A function from a column's raw keys to the keys that get ids. Several may map to one."""

    rules: Categorical
    dense: Dense | None
    """The rules of a dense column of the type "category", or None for a column of hashes."""
    learned: Learned
    """What that dense column's steps learned."""

    @property
    def zero_key(self) -> int:
        """Returns the key of the value 0 in this column."""
        return DENSE_ZERO_KEY if self.dense else 0

    @property
    def is_identity(self) -> bool:
        """Returns whether every key maps to itself."""
        return not self.dense and not self.rules.effective_modulus

    @property
    def missing_key(self) -> Array | None:
        """Returns the mapped key that missing cells count as, in an array, or None for no key."""
        if self.dense and self.dense.is_filled:
            return self._apply_modulus(self._apply_steps(np.array([np.nan])))
        if self.rules.missing == "zero":
            return np.array([self.zero_key], np.uint32)
        return None

    def __call__(self, keys: Array) -> Array:
        """Returns the mapped key for each raw key."""
        if self.dense:
            keys = self._apply_steps(dense_values(keys).astype(np.float64))
        return self._apply_modulus(keys)

    def map_counts(
        self, runs: Sequence[Run], null_count: int, first_null: int | None, scratch: Path
    ) -> Iterator[Counts]:
        """Returns the counts of the mapped keys in ascending batches, given runs of raw keys.

        The missing cells are included if they count as a key. `first_null` is the index of the
        first of them, or None if the runs do not record first rows.
        """
        missing_runs: list[Run] = []
        if null_count and (missing_key := self.missing_key) is not None:
            run = StoredRun.from_counts(Counts(missing_key, np.array([null_count]), np.array([0])))
            if first_null is None:
                missing_runs.append(run)
            else:
                missing_runs.append(SeenRun(run, np.array([first_null]), row_offset=0))
        if self.is_identity:
            return merge_runs([*runs, *missing_runs])
        batches = (counts.with_keys(self(counts.keys)) for counts in merge_runs(runs))
        return merge_unsorted(batches, scratch, missing_runs)

    def _apply_steps(self, values: Array) -> Array:
        """Applies the dense steps to float64 values, and returns the rounded results as keys."""
        assert self.dense
        return dense_keys(round_to_int32(apply_steps(self.dense.steps, values, self.learned)))

    def _apply_modulus(self, keys: Array) -> Array:
        modulus = self.rules.effective_modulus
        if not modulus:
            return keys
        if self.dense:
            return dense_keys(dense_values(keys) % np.int32(modulus))
        return keys % np.uint32(modulus)
