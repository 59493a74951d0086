"""This module computes means and standard deviations from exact integer sums.

Nothing is rounded until the result is asked for, so it does not depend on the order of the values.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from clickmill.arrays import Array

LIMB_BITS = 12
"""Values are multiplied in limbs of this many bits, as in long multiplication.

The product of two limbs and a row count then fits an int64 for up to 2^39 rows.
"""


@dataclass
class Moments:
    """An accumulator of the sum and the sum of squares of whole multiples of `unit`."""

    unit: Fraction = Fraction(1)
    rows: int = 0
    total: int = 0
    """The sum of the values, in multiples of `unit`."""
    squares: int = 0
    """The sum of their squares, in multiples of `unit` squared."""

    def add(self, values: Array, rows: Array) -> None:
        """Adds non-negative int64 multiples of `unit`. `rows` says how often each one occurs."""
        shifts = range(0, int(values.max()).bit_length(), LIMB_BITS)
        limbs = {shift: (values >> shift) & ((1 << LIMB_BITS) - 1) for shift in shifts}
        self.rows += int(rows.sum())
        for shift, limb in limbs.items():
            weighted = limb * rows
            self.total += int(weighted.sum()) << shift
            for other_shift, other_limb in limbs.items():
                self.squares += int(np.dot(weighted, other_limb)) << (shift + other_shift)

    def mean(self, origin: int = 0) -> float | None:
        """Returns the mean minus `origin`, or None if there are no rows."""
        if not self.rows:
            return None
        return float(self.unit * self.total / self.rows - origin)

    def std(self) -> float | None:
        """Returns the sample standard deviation (ddof 1), or None for fewer than two rows."""
        if self.rows < 2:
            return None
        variance = Fraction(self.rows * self.squares - self.total**2, self.rows * (self.rows - 1))
        return math.sqrt(variance * self.unit**2)


@dataclass
class FloatMoments(Moments):
    """An accumulator for finite float32 values.

    Each float is an integer significand times a power of two. So all floats are whole multiples of
    one tiny unit, and Python's integers can hold their sums exactly.
    """

    SIGNIFICAND_BITS: ClassVar[int] = 24
    UNIT_BITS: ClassVar[int] = 149 + SIGNIFICAND_BITS
    """The unit is 2^-UNIT_BITS, which is below the last bit of the smallest float, 2^-149."""

    def __post_init__(self) -> None:
        self.unit = Fraction(1, 1 << self.UNIT_BITS)

    def add(self, values: Array, rows: Array) -> None:
        """Adds floats of either sign. `rows` says how often each one occurs."""
        mantissas, exponents = np.frexp(values.astype(np.float64))
        significands = np.ldexp(mantissas, self.SIGNIFICAND_BITS).astype(np.int64)
        # Neighbours with the same exponent and sign are added together, as integers. The values
        # come sorted, so there are few such groups.
        is_boundary = (np.diff(exponents) != 0) | np.diff(significands < 0)
        boundaries = np.flatnonzero(is_boundary) + 1
        groups = zip(
            np.split(significands, boundaries),
            np.split(rows, boundaries),
            [0, *boundaries],
            strict=True,
        )
        for group_significands, group_rows, start in groups:
            group = Moments()
            group.add(np.abs(group_significands), group_rows)
            signed_total = -group.total if group_significands[0] < 0 else group.total
            shift = int(exponents[start]) - self.SIGNIFICAND_BITS + self.UNIT_BITS
            self.rows += group.rows
            self.total += signed_total << shift
            self.squares += group.squares << (2 * shift)


@dataclass
class DoubleMoments(FloatMoments):
    """An accumulator for finite float64 values, the smallest of which is 2^-1074."""

    SIGNIFICAND_BITS = 53
    UNIT_BITS = 1074 + SIGNIFICAND_BITS
