"""This module defines the steps that a recipe can apply to a dense column.

Steps work on float64 arrays, in which NaN stands for a missing cell. A step's tag is its `op` in a
recipe, and its fields are its other keys there. Both are stored formats. docs/extending.md shows
how to add a step.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from clickmill.arrays import Array, Counts, dense_keys, dense_values, flip_negatives
from clickmill.counts.moments import DoubleMoments
from clickmill.counts.runs import merge_unsorted

MAX_FLOAT32 = float(np.finfo(np.float32).max)

Number = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
"""A number in a recipe. Its bounds rule out NaN and infinities, and keep it within float32."""
Learned = Mapping[str, Any]
"""What all steps of a column learned from the fitted rows, such as "mean" and "std"."""
WeightedValues = Iterable[tuple[Array, Array]]
"""Batches of values, each with the number of rows that have each value. None of them is NaN."""


class _Step(msgspec.Struct, frozen=True, tag_field="op"):
    """The base class of all steps. A subclass implements at least `apply`."""

    def fit(self, values: WeightedValues, scratch: Path) -> Learned:
        """Returns what the step learns from its input, which can be iterated only once.

        `scratch` is a folder for temporary files.
        """
        return {}

    def apply(self, values: Array, learned: Learned) -> Array:
        """Returns the output for each value, which must not depend on the other values.

        A finite value must give an output that is finite as a float32. NaN must stay NaN, unless
        the step is there to fill it.
        """
        raise NotImplementedError

    def undo(self, values: Array, learned: Learned) -> Array | None:
        """Returns roughly the inputs that give these outputs, or None if that cannot be told.

        Cluster profiles use it to get back to the units of the raw logs. Residuals are stored for
        the cells on which it is wrong, so changing what it returns changes a stored format.
        """
        return values


class Fill(_Step, frozen=True, tag="fill"):
    """A step that replaces missing cells with `value`."""

    value: Number = 0.0

    def apply(self, values: Array, learned: Learned) -> Array:
        return np.where(np.isnan(values), self.value, values)


class Clip(_Step, frozen=True, tag="clip"):
    """A step that limits values to a range. Either end of it may be left open."""

    min: Number | None = None
    max: Number | None = None

    def apply(self, values: Array, learned: Learned) -> Array:
        if self.min is not None:
            values = np.maximum(values, self.min)
        if self.max is not None:
            values = np.minimum(values, self.max)
        return values


class Log(_Step, frozen=True, tag="log"):
    """A step that gives ln(x + offset), or 0 where that is undefined."""

    offset: Number = 1.0
    float32: bool = False
    """Whether the logarithm is computed in float32, as in TorchRec."""

    def apply(self, values: Array, learned: Learned) -> Array:
        if self.offset == 1 and not self.float32:
            return np.asarray(np.log1p(np.where(values <= -1, 0, values)))
        shifted: Array = (values + self.offset).astype(np.float32 if self.float32 else np.float64)
        return np.asarray(np.log(np.where(shifted <= 0, 1, shifted)), np.float64)

    def undo(self, values: Array, learned: Learned) -> Array:
        return np.asarray(np.expm1(np.minimum(values, np.log(MAX_FLOAT32))) + (1 - self.offset))


class SignedLog(_Step, frozen=True, tag="signed-log"):
    """A step that gives sign(x) * ln(1 + |x|), which keeps negative numbers apart."""

    def apply(self, values: Array, learned: Learned) -> Array:
        return np.asarray(np.sign(values) * np.log1p(np.abs(values)))

    def undo(self, values: Array, learned: Learned) -> Array:
        magnitudes = np.expm1(np.minimum(np.abs(values), np.log(MAX_FLOAT32)))
        return np.asarray(np.sign(values) * magnitudes)


class LogSquare(_Step, frozen=True, tag="log-square"):
    """A step that gives the buckets of the BARS benchmark: floor(ln(x)^2) above 2, and else x."""

    def apply(self, values: Array, learned: Learned) -> Array:
        return np.where(values > 2, np.floor(np.log(np.maximum(values, 2)) ** 2), values)

    def undo(self, values: Array, learned: Learned) -> None:
        return None


class Standardize(_Step, frozen=True, tag="standardize"):
    """A step that gives (x - mean) / std, or x - mean if the deviation is 0 or undefined."""

    def fit(self, values: WeightedValues, scratch: Path) -> Learned:
        moments = DoubleMoments()
        for numbers, rows in values:
            moments.add(numbers, rows)
        return {"mean": moments.mean() or 0.0, "std": moments.std()}

    def apply(self, values: Array, learned: Learned) -> Array:
        return _shift_and_scale(values, learned["mean"], learned["std"])

    def undo(self, values: Array, learned: Learned) -> Array:
        return np.asarray(values * (learned["std"] or 1) + learned["mean"])


class MinMax(_Step, frozen=True, tag="min-max"):
    """A step that scales the fitted range to 0 to 1. Later values may lie outside that range."""

    def fit(self, values: WeightedValues, scratch: Path) -> Learned:
        extremes = []
        for numbers, _ in values:
            extremes += [float(numbers.min()), float(numbers.max())]
        return {"min": min(extremes, default=0.0), "max": max(extremes, default=0.0)}

    def apply(self, values: Array, learned: Learned) -> Array:
        return _shift_and_scale(values, learned["min"], learned["max"] - learned["min"])

    def undo(self, values: Array, learned: Learned) -> Array:
        return np.asarray(values * ((learned["max"] - learned["min"]) or 1) + learned["min"])


class Quantiles(_Step, frozen=True, tag="quantiles"):
    """A step that gives the number of bucket edges below each value.

    The edges are exact quantiles, and equal ones merge. Values and edges are compared as float32,
    because a float32 fits a key, and so can be sorted as counts are.
    """

    buckets: Annotated[int, msgspec.Meta(ge=2, le=65_536)] = 10

    def fit(self, values: WeightedValues, scratch: Path) -> Learned:
        total_rows = 0

        def as_counts() -> Iterator[Counts]:
            nonlocal total_rows
            for numbers, rows in values:
                total_rows += int(rows.sum())
                yield Counts(_float_keys(numbers), rows, np.zeros_like(rows))

        edges: set[float] = set()
        rows_before = 0
        # The merge consumes all of its input before it yields, so `total_rows` is complete here.
        for counts in merge_unsorted(as_counts(), scratch):
            # Edge i is the value of the row that has the rank ceil(i * total_rows / buckets).
            edge_ranks = -(-np.arange(1, self.buckets) * total_rows // self.buckets)
            cumulative_rows = rows_before + np.cumsum(counts.rows)
            is_in_batch = (edge_ranks > rows_before) & (edge_ranks <= cumulative_rows[-1])
            indices = cumulative_rows.searchsorted(edge_ranks[is_in_batch])
            edges.update(_float_values(counts.keys[indices]).tolist())
            rows_before = int(cumulative_rows[-1])
        return {"edges": sorted(edges)}

    def apply(self, values: Array, learned: Learned) -> Array:
        buckets = np.array(learned["edges"], np.float32).searchsorted(values.astype(np.float32))
        return np.where(np.isnan(values), values, buckets)

    def undo(self, values: Array, learned: Learned) -> None:
        return None


Step = Fill | Clip | Log | SignedLog | LogSquare | Standardize | MinMax | Quantiles
"""The steps that a recipe can name."""
LEARNING_STEPS = Standardize, MinMax, Quantiles
"""The steps that implement `fit`."""


def apply_steps(steps: Sequence[Step], values: Array, learned: Learned) -> Array:
    """Returns the float64 values after each of the steps in turn."""
    for step in steps:
        values = step.apply(values, learned)
    return values


def undo_steps(steps: Sequence[Step], values: Array, learned: Learned) -> Array | None:
    """Returns roughly the raw values that give these outputs, or None if a step has no inverse."""
    for step in reversed(steps):
        undone = step.undo(values, learned)
        if undone is None:
            return None
        values = undone
    return values


def fit_steps(
    steps: Sequence[Step],
    read_counts: Callable[[], Iterable[Counts]],
    null_count: int,
    scratch: Path,
) -> Learned:
    """Fits a column's steps in turn, and returns all that they learned.

    Each step learns from the output of the steps before it. The missing cells take part only once
    a step has filled them. `read_counts` is called once for each step that learns.
    """
    learned: dict[str, Any] = {}

    def values_after(earlier_steps: Sequence[Step]) -> WeightedValues:
        for counts in read_counts():
            values = dense_values(counts.keys).astype(np.float64)
            yield apply_steps(earlier_steps, values, learned), counts.rows
        fill_value = apply_steps(earlier_steps, np.array([np.nan]), learned)
        if null_count and not np.isnan(fill_value[0]):
            yield fill_value, np.array([null_count])

    for index, step in enumerate(steps):
        learned |= step.fit(values_after(steps[:index]), scratch)
    return learned


def _shift_and_scale(values: Array, origin: float, scale: float | None) -> Array:
    """Returns (values - origin) / scale, clipped to fit float32. A scale of 0 or None means 1."""
    with np.errstate(over="ignore"):
        return np.asarray(np.clip((values - origin) / (scale or 1), -MAX_FLOAT32, MAX_FLOAT32))


def _float_keys(numbers: Array) -> Array:
    """Rounds the numbers to float32, and returns keys that sort as those do."""
    floats = numbers.astype(np.float32) + np.float32(0)  # Adding 0 turns -0 into 0.
    return dense_keys(flip_negatives(floats.view(np.int32)))


def _float_values(keys: Array) -> Array:
    """Returns the float32 numbers that `_float_keys` turned into these keys."""
    return flip_negatives(dense_values(keys)).view(np.float32)
