"""From a column's raw keys to the keys that get ids: its dense steps, its fill and its modulus."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Counts, dense_keys, dense_values
from clickmill.counts.runs import Run, SeenRun, StoredRun, merge_runs, regrouped
from clickmill.transform.rules import Categorical, Dense
from clickmill.transform.steps import Learned, apply_steps

_INT32 = np.iinfo(np.int32)


def whole_numbers(values: Array) -> Array:
    return np.asarray(np.clip(np.rint(values), _INT32.min, _INT32.max), np.int32)


@dataclass(frozen=True)
class KeyMapper:
    rules: Categorical
    dense: Dense | None
    learned: Learned

    @property
    def zero_key(self) -> int:
        return DENSE_ZERO_KEY if self.dense else 0

    def __call__(self, keys: Array) -> Array:
        if self.dense:
            keys = self._of_numbers(dense_values(keys).astype(np.float64))
        return self._folded(keys)

    @property
    def missing_key(self) -> Array | None:
        """The key that missing cells count as, if they count as one."""
        if self.dense and self.dense.is_filled:
            return self._folded(self._of_numbers(np.array([np.nan])))
        return np.array([self.zero_key], np.uint32) if self.rules.missing == "zero" else None

    def counts(
        self, runs: Sequence[Run], nulls: int, first_null: int | None, scratch: Path
    ) -> Iterator[Counts]:
        """The counts of these keys, from those of the raw ones."""
        filled: list[Run] = []
        if nulls and (key := self.missing_key) is not None:
            run = StoredRun.of(Counts(key, np.array([nulls]), np.array([0])))
            filled.append(run if first_null is None else SeenRun(run, np.array([first_null]), 0))
        if not self.dense and not self.rules.divisor:
            return merge_runs([*runs, *filled])
        ranges = (counts.with_keys(self(counts.keys)) for counts in merge_runs(runs))
        return regrouped(ranges, scratch, filled)

    def _of_numbers(self, values: Array) -> Array:
        assert self.dense
        return dense_keys(whole_numbers(apply_steps(self.dense.steps, values, self.learned)))

    def _folded(self, keys: Array) -> Array:
        if not (divisor := self.rules.divisor):
            return keys
        if self.dense:
            return dense_keys(dense_values(keys) % np.int32(divisor))
        return keys % np.uint32(divisor)
