"""This module finds given values in sorted runs, whichever kind of key they have."""

from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from clickmill.arrays import Array, ArrowArray
from clickmill.backends import host
from clickmill.counts.runs import StoredRun
from clickmill.storage.arrow import text_buffers

NOT_FOUND = -1


class Values(Protocol):
    """Some values of a column, as their keys and, for a user's categories, their texts."""

    @property
    def keys(self) -> Array:
        """Returns each value's key."""

    @property
    def texts(self) -> ArrowArray | None:
        """Returns each value's text, or None if the keys are the values."""


SortedValues = TypeVar("SortedValues", bound=Values)


def find(run: Values, keys: Array, texts: ArrowArray | None) -> Array:
    """Returns each value's index in a run that is not empty, or NOT_FOUND."""
    if texts is not None:
        return host().find_texts(run.keys, text_buffers(run.texts), keys, text_buffers(texts))
    positions = run.keys.searchsorted(keys)
    return np.where(run.keys.take(positions, mode="clip") == keys, positions, NOT_FOUND)


class RunIndex(Generic[SortedValues]):
    """An index of the runs of one table. No value is in two of them, although a key may be."""

    def __init__(self, runs: Sequence[SortedValues]) -> None:
        self._runs = [run for run in runs if len(run.keys)]
        self._first_keys = np.array([run.keys[0] for run in self._runs])
        self._last_keys = np.array([run.keys[-1] for run in self._runs])

    def locate(
        self, keys: Array, texts: ArrowArray | None
    ) -> Iterator[tuple[SortedValues, Array, Array]]:
        """Yields each run that has some of the values, their indices, and their indices there."""
        order = None
        if (keys[1:] < keys[:-1]).any():  # The keys are usually sorted.
            order = keys.argsort(kind="stable")
            keys, texts = keys[order], None if texts is None else texts.take(order)
        starts = keys.searchsorted(self._first_keys)
        stops = keys.searchsorted(self._last_keys, "right")
        for number in np.flatnonzero(starts < stops).tolist():
            span = slice(int(starts[number]), int(stops[number]))
            run = self._runs[number]
            positions = find(run, keys[span], None if texts is None else texts[span])
            found = np.flatnonzero(positions != NOT_FOUND)
            indices = found + span.start
            yield run, indices if order is None else order[indices], positions[found]


def counts_of(index: RunIndex[StoredRun], keys: Array, texts: ArrowArray | None) -> Array:
    """Returns the rows and the clicks of each value, as an array of shape (2, values)."""
    counts = np.zeros((2, len(keys)), np.int64)
    for run, indices, positions in index.locate(keys, texts):
        counts[:, indices] = run.counts_at(positions)
    return counts
