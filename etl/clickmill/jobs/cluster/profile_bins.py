"""Divides the raw numbers of a column into bins, from which its quartiles in a cluster are found.

One pass counts each cluster's rows in each bin. A bin with a single value then gives a quartile at
once, and a second pass collects the values in the few other bins that hold one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, dense_keys, dense_values
from clickmill.counts.runs import StoredRun, map_runs, merge_runs
from clickmill.prepared.columns import open_columns
from clickmill.prepared.table import TableFile
from clickmill.transform.residuals import NumberDecoder

MAX_PARTS = 8192
MAX_CELLS = 100_000
"""The rows are cut into up to MAX_PARTS equal parts, and into fewer if the groups times the parts
would exceed this. A bin has either a single value, or at most one part.
"""


@dataclass(frozen=True)
class NumberBins:
    """The bins of one column. The bin after the last one is for missing cells."""

    cuts: Array
    """The ascending borders between the bins. Each lies midway between two values."""
    values: Array
    """The value of each bin that is known to have only one, and NaN for each other."""

    def find(self, numbers: Array) -> Array:
        """Returns the bin of each number. NaN sorts last, and so gets the bin for missing cells."""
        return np.append(self.cuts, np.inf).searchsorted(numbers)


def bins_from_counts(
    count_files: Sequence[Path], columns: Sequence[str], row_count: int, group_count: int
) -> dict[str, NumberBins]:
    """Runs on a worker, and returns the bins of these columns."""
    runs = map_runs(count_files, columns)
    return {
        name: _divide(
            ((dense_values(counts.keys), counts.rows) for counts in merge_runs(runs[name])),
            row_count,
            group_count,
        )
        for name in columns
    }


def bins_from_file(
    file: TableFile, decoders: dict[str, NumberDecoder | None], group_count: int
) -> dict[str, NumberBins]:
    """Runs on a worker, and returns bins that suit one file. Other files may have other values."""
    bins = {}
    with open_columns(file) as reader:
        for name, decode in decoders.items():
            numbers, codes = reader.raw(name, decode)
            cells = numbers[codes]
            counted = np.unique(cells[np.isfinite(cells)], return_counts=True)
            cuts = _divide([counted] if len(counted[0]) else [], file.rows, group_count).cuts
            bins[name] = NumberBins(cuts, np.full(len(cuts) + 1, np.nan))
    return bins


def nearest_counted(runs: Sequence[StoredRun], numbers: Array) -> Array:
    """Returns the counted value nearest to each number, which removes the errors of decoding."""
    nearest = np.full(len(numbers), np.inf)
    for run in runs:
        if not len(run.keys):
            continue
        keys = numbers
        if run.keys.dtype != np.float64:
            limits = np.iinfo(np.int32)
            keys = dense_keys(numbers.clip(limits.min, limits.max).astype(np.int32))
        positions = run.keys.searchsorted(keys)
        for neighbors in positions - 1, positions:
            values = dense_values(run.keys.take(neighbors, mode="clip"))
            nearest = np.where(abs(values - numbers) < abs(nearest - numbers), values, nearest)
    return nearest


def _divide(batches: Iterable[tuple[Array, Array]], row_count: int, group_count: int) -> NumberBins:
    """Returns the bins for batches of ascending distinct values, each with its number of rows."""
    cuts, first_values, last_values = [np.empty(0)], [np.empty(0)], [np.empty(0)]
    part_count = min(MAX_PARTS, MAX_CELLS // group_count)
    rows_before = 0
    previous_value, previous_part = np.nan, -1
    for values, rows in batches:
        # A value gets a bin of its own if its rows cross a border between equal parts of all rows.
        ends = rows_before + np.cumsum(rows)
        parts = (ends - rows) * part_count // row_count + ends * part_count // row_count
        starts = np.flatnonzero(np.diff(parts, prepend=previous_part))
        values_before = np.append(previous_value, values)[starts]
        cuts.append(values_before / 2 + values[starts] / 2)
        first_values.append(values[starts])
        last_values.append(values_before)
        rows_before, previous_value, previous_part = ends[-1], values[-1], parts[-1]
    if not rows_before:
        return NumberBins(np.empty(0), np.full(1, np.nan))
    firsts = np.concatenate(first_values)
    lasts = np.append(np.concatenate(last_values)[1:], previous_value)
    return NumberBins(np.concatenate(cuts)[1:], np.where(firsts == lasts, firsts, np.nan))
