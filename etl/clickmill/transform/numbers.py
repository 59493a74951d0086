"""This module encodes a dense column whose outputs are numbers, and not ids."""

import numpy as np

from clickmill.arrays import Array, ArrowArray, dense_values
from clickmill.transform.keys import round_to_int32
from clickmill.transform.rules import Dense
from clickmill.transform.steps import Learned, apply_steps


class NumberEncoder:
    """A function from a dense column's keys to its float32 or int32 outputs."""

    def __init__(self, rules: Dense, learned: Learned) -> None:
        self._rules = rules
        self._learned = learned
        self.missing = None if rules.keep_nulls else self.encode_numbers(np.array([np.nan]))
        """The output for a missing cell as an array of one element, or None if it is a null."""

    def __call__(self, keys: Array, texts: ArrowArray | None = None) -> Array:
        """Returns the output for each raw key."""
        return self.encode_numbers(dense_values(keys).astype(np.float64))

    def encode_numbers(self, numbers: Array) -> Array:
        """Returns the output for each raw number. NaN is a missing cell, and a null becomes 0."""
        values = apply_steps(self._rules.steps, numbers, self._learned)
        if self._rules.keep_nulls:
            values = np.where(np.isnan(values), 0, values)
        return round_to_int32(values) if self._rules.type == "int32" else values.astype(np.float32)
