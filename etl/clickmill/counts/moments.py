"""Means and deviations without rounding along the way, so that no order of adding changes them."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from clickmill.arrays import Array

LIMB_BITS = 12
"""Two limbs times a row count stay within 64 bits for up to 2^39 rows."""


@dataclass
class Moments:
    """Of numbers that are whole multiples of `unit`."""

    unit: Fraction = Fraction(1)
    rows: int = 0
    total: int = 0
    squares: int = 0

    def add(self, multiples: Array, rows: Array) -> None:
        """Each of the non-negative int64 `multiples` occurs in so many rows."""
        shifts = range(0, int(multiples.max()).bit_length(), LIMB_BITS)
        limbs = {shift: (multiples >> shift) & ((1 << LIMB_BITS) - 1) for shift in shifts}
        self.rows += int(rows.sum())
        for shift, limb in limbs.items():
            weighted = limb * rows
            self.total += int(weighted.sum()) << shift
            for other_shift, other in limbs.items():
                self.squares += int(np.dot(weighted, other)) << (shift + other_shift)

    def mean(self, origin: int = 0) -> float | None:
        return float(self.unit * self.total / self.rows - origin) if self.rows else None

    def std(self) -> float | None:
        """With ddof 1."""
        if self.rows < 2:
            return None
        spread = Fraction(self.rows * self.squares - self.total**2, self.rows * (self.rows - 1))
        return math.sqrt(spread * self.unit**2)


@dataclass
class FloatMoments(Moments):
    """Of float32: each is its 24-bit digits times a power of two. Infinities are refused before."""

    DIGITS: ClassVar[int] = 24
    MIN_EXPONENT: ClassVar[int] = 149 + DIGITS

    def __post_init__(self) -> None:
        self.unit = Fraction(1, 1 << self.MIN_EXPONENT)

    def add(self, multiples: Array, rows: Array) -> None:
        fractions, exponents = np.frexp(multiples.astype(np.float64))
        digits = np.ldexp(fractions, self.DIGITS).astype(np.int64)
        kinds = 2 * exponents + (digits < 0)
        edges = np.flatnonzero(np.diff(kinds)) + 1  # The numbers are sorted, so these are few.
        for run, weights, first in zip(
            np.split(digits, edges), np.split(rows, edges), [0, *edges], strict=True
        ):
            part, shift = Moments(), int(exponents[first]) - self.DIGITS + self.MIN_EXPONENT
            part.add(np.abs(run), weights)
            self.rows += part.rows
            self.total += (-part.total if run[0] < 0 else part.total) << shift
            self.squares += part.squares << 2 * shift


@dataclass
class DoubleMoments(FloatMoments):
    """Of float64."""

    DIGITS = 53
    MIN_EXPONENT = 1074 + DIGITS
