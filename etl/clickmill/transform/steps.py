"""The steps of a dense column. They work on float64, in which NaN stands for a missing cell."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from clickmill.arrays import Array, Counts, dense_keys, dense_values, flip_negatives
from clickmill.counts.moments import DoubleMoments
from clickmill.counts.runs import regrouped

LARGEST = float(np.finfo(np.float32).max)

Number = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
Learned = Mapping[str, Any]
"""What a column's steps took from the fitted rows."""
Weighted = Iterable[tuple[Array, Array]]
"""Values, and the rows of each."""


class _Step(msgspec.Struct, frozen=True, tag_field="op"):
    def fit(self, values: Weighted, scratch: Path) -> Learned:
        return {}

    def apply(self, values: Array, learned: Learned) -> Array:
        raise NotImplementedError

    def undo(self, value: float, learned: Learned) -> float | None:
        """About what the value was before this step, if that can be told."""
        return value


class Fill(_Step, frozen=True, tag="fill"):
    value: Number = 0.0

    def apply(self, values: Array, learned: Learned) -> Array:
        return np.where(np.isnan(values), self.value, values)


class Clip(_Step, frozen=True, tag="clip"):
    min: Number | None = None
    max: Number | None = None

    def apply(self, values: Array, learned: Learned) -> Array:
        values = values if self.min is None else np.maximum(values, self.min)
        return values if self.max is None else np.minimum(values, self.max)


class Log(_Step, frozen=True, tag="log"):
    """ln(x + offset), and 0 where that has no logarithm."""

    offset: Number = 1.0
    float32: bool = False

    def apply(self, values: Array, learned: Learned) -> Array:
        if self.offset == 1 and not self.float32:
            return np.asarray(np.log1p(np.where(values <= -1, 0, values)))
        shifted: Array = (values + self.offset).astype(np.float32 if self.float32 else np.float64)
        return np.asarray(np.log(np.where(shifted <= 0, 1, shifted)), np.float64)

    def undo(self, value: float, learned: Learned) -> float:
        return float(np.expm1(min(value, np.log(LARGEST)))) + (1 - self.offset)


class LogSquare(_Step, frozen=True, tag="log-square"):
    """BARS's buckets: floor(ln(x)^2) above 2."""

    def apply(self, values: Array, learned: Learned) -> Array:
        return np.where(values > 2, np.floor(np.log(np.maximum(values, 2)) ** 2), values)

    def undo(self, value: float, learned: Learned) -> None:
        return None


class Standardize(_Step, frozen=True, tag="standardize"):
    def fit(self, values: Weighted, scratch: Path) -> Learned:
        moments = DoubleMoments()
        for numbers, rows in values:
            moments.add(numbers, rows)
        return {"mean": moments.mean() or 0.0, "std": moments.std()}

    def apply(self, values: Array, learned: Learned) -> Array:
        return _scaled(values, learned["mean"], learned["std"])

    def undo(self, value: float, learned: Learned) -> float:
        return float(value * (learned["std"] or 1) + learned["mean"])


class MinMax(_Step, frozen=True, tag="min-max"):
    def fit(self, values: Weighted, scratch: Path) -> Learned:
        ends = [float(end) for numbers, _ in values for end in (numbers.min(), numbers.max())]
        return {"min": min(ends, default=0.0), "max": max(ends, default=0.0)}

    def apply(self, values: Array, learned: Learned) -> Array:
        return _scaled(values, learned["min"], learned["max"] - learned["min"])

    def undo(self, value: float, learned: Learned) -> float:
        return float(value * ((learned["max"] - learned["min"]) or 1) + learned["min"])


class Quantiles(_Step, frozen=True, tag="quantiles"):
    """The number of edges below the value. Both count as float32, which sorts as a key does."""

    buckets: Annotated[int, msgspec.Meta(ge=2, le=65_536)] = 10

    def fit(self, values: Weighted, scratch: Path) -> Learned:
        total, before, edges = 0, 0, set()

        def as_keys() -> Iterator[Counts]:
            nonlocal total
            for numbers, rows in values:
                total += int(rows.sum())
                bits = (numbers.astype(np.float32) + np.float32(0)).view(np.int32)  # No -0.
                yield Counts(dense_keys(flip_negatives(bits)), rows, np.zeros_like(rows))

        for counts in regrouped(as_keys(), scratch):
            wanted = -(-np.arange(1, self.buckets) * total // self.buckets)
            reached = before + np.cumsum(counts.rows)
            places = reached.searchsorted(wanted[(wanted > before) & (wanted <= reached[-1])])
            edges.update(flip_negatives(dense_values(counts.keys[places])).view("f4").tolist())
            before = int(reached[-1])
        return {"edges": sorted(edges)}

    def apply(self, values: Array, learned: Learned) -> Array:
        buckets = np.array(learned["edges"], np.float32).searchsorted(values.astype(np.float32))
        return np.where(np.isnan(values), values, buckets)

    def undo(self, value: float, learned: Learned) -> None:
        return None


Step = Fill | Clip | Log | LogSquare | Standardize | MinMax | Quantiles
LEARNING_STEPS = Standardize, MinMax, Quantiles


def apply_steps(steps: Sequence[Step], values: Array, learned: Learned) -> Array:
    for step in steps:
        values = step.apply(values, learned)
    return values


def undo_steps(steps: Sequence[Step], value: float, learned: Learned) -> float | None:
    undone: float | None = value
    for step in reversed(steps):
        undone = None if undone is None else step.undo(undone, learned)
    return undone


def fit_steps(
    steps: Sequence[Step], ranges: Callable[[], Iterable[Counts]], nulls: int, scratch: Path
) -> Learned:
    """A step learns from what the steps before it give, and leaves missing cells out."""
    learned: dict[str, Any] = {}

    def values_after(earlier: Sequence[Step]) -> Weighted:
        for counts in ranges():
            values = dense_values(counts.keys).astype(np.float64)
            yield apply_steps(earlier, values, learned), counts.rows
        filled = apply_steps(earlier, np.array([np.nan]), learned)
        if nulls and not np.isnan(filled[0]):
            yield filled, np.array([nulls])

    for index, step in enumerate(steps):
        learned |= step.fit(values_after(steps[:index]), scratch)
    return learned


def _scaled(values: Array, origin: float, unit: float | None) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.clip((values - origin) / (unit or 1), -LARGEST, LARGEST))
