"""This module ranks scores exactly, by sorting them in memory-mapped files.

A score from 0 to 1 fits in the lower 30 bits of its float32, and those bits sort as the score does.
A sort key has the number of the row's slice or group above them, so one sort ranks every row among
those that share its number.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from clickmill.arrays import Array

SCORE_BITS = np.uint64(30)


def sort_keys(numbers: Array | None, scores: Array) -> Array:
    """Returns the key of each score, given the number of its slice or group, if it has one."""
    keys = scores.view(np.uint32).astype(np.uint64)
    if numbers is not None:
        keys |= numbers.astype(np.uint64) << SCORE_BITS
    return keys


def sort_file(path: Path) -> Array:
    """Sorts a file of uint64 in place, and returns it memory-mapped.

    The sort partitions the keys in sequential passes, so it also works if they exceed the memory.
    """
    if not path.stat().st_size:
        return np.empty(0, np.uint64)
    keys = np.asarray(np.memmap(path, np.uint64, "r+"))
    keys.sort()
    return keys


class SortedScores:
    """One model's keys in ascending order, with the clicks apart from the other rows."""

    def __init__(self, prefix: Path, batches: Iterable[tuple[Array, Array]]) -> None:
        """Sorts batches of keys and click masks into files whose paths start with `prefix`."""
        clicks_path, others_path = prefix.with_suffix(".clicks"), prefix.with_suffix(".others")
        with clicks_path.open("wb") as clicks_file, others_path.open("wb") as others_file:
            for keys, is_click in batches:
                clicks_file.write(keys[is_click].data)
                others_file.write(keys[~is_click].data)
        self.clicks = sort_file(clicks_path)
        self.others = sort_file(others_path)

    def placements(self, keys: Array, is_click: Array) -> Array:
        """Returns the share of each row's pairs that the model orders correctly.

        A pair is a click and an unclicked row with the same number, and a tie counts as half. The
        mean over the clicks is the AUC. A row that has no pairs gets 0.
        """
        shares = np.empty(len(keys))
        for has_label, opposite in (is_click, self.others), (~is_click, self.clicks):
            rows = np.flatnonzero(has_label)
            rows = rows[keys[rows].argsort()]  # In ascending order, the searches share cache lines.
            below, total = count_below(opposite, keys[rows])
            correct = below if opposite is self.others else total - below
            shares[rows] = correct / np.maximum(total, 1)
        return shares


def count_below(sorted_keys: Array, keys: Array) -> tuple[Array, Array]:
    """Returns, for each key, the sorted keys with its number that are lower, and all such keys.

    Both are counts, and an equal key counts as half a lower one. `keys` must be in ascending order.
    """
    numbers = keys >> SCORE_BITS
    starts = run_starts(numbers)
    lengths = np.diff(starts, append=len(keys))
    first = sorted_keys.searchsorted(numbers[starts] << SCORE_BITS)
    end = sorted_keys.searchsorted((numbers[starts] + np.uint64(1)) << SCORE_BITS)
    middle = (sorted_keys.searchsorted(keys, "left") + sorted_keys.searchsorted(keys, "right")) / 2
    return middle - first.repeat(lengths), (end - first).repeat(lengths)


def run_starts(values: Array) -> Array:
    """Returns the index at which each run of equal values starts."""
    is_start = np.ones(len(values), np.bool_)
    is_start[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_start)
