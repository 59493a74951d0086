"""Summarizes each column in each cluster, in raw units and over all rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.counts.runs import map_runs
from clickmill.jobs.cluster import profile_bins, profile_tasks
from clickmill.jobs.cluster.groups import file_groups
from clickmill.jobs.cluster.profile_bins import NumberBins
from clickmill.jobs.cluster.profile_tasks import (
    NULL_ID,
    CategoryColumn,
    Grouping,
    NumberColumn,
    ValueCounts,
)
from clickmill.jobs.cluster.source import RowSource
from clickmill.jobs.session import Session
from clickmill.runtime.tasks import Task
from clickmill.transform.segments.space import ClusterSpace

MAX_OTHER_COLUMNS = 100
"""Besides the clustered columns, the profiles cover this many numeric ones and categories each."""
COMMON_VALUES = 64
"""A category is counted for this many of its first values, and for any that it is clustered by."""
BATCH_COLUMNS = 64
"""One pass counts this many columns, which bounds the memory of their counts."""
QUARTILES = 0.25, 0.5, 0.75


@dataclass(frozen=True)
class NumberSummary:
    """A numeric column in each group. The last entry of each array is for all rows together."""

    missing: Array
    """The number of missing cells."""
    quartiles: Array
    """The three quartiles of the present cells, or NaN if there are none."""
    shift: Array
    """How much likelier a present cell is to be above one of another group than below it."""


@dataclass(frozen=True)
class CategorySummary:
    """A category in each group."""

    values: list[str | None]
    """The values that were counted. None stands for a missing cell."""
    rows: Array
    """The rows of each value, shaped (groups + 1, values). The last row is for all groups."""


def summarize_columns(
    session: Session, source: RowSource, space: ClusterSpace, grouping: Grouping
) -> tuple[dict[str, NumberSummary], dict[str, CategorySummary]]:
    """Makes the passes over all rows, and returns the summaries by column."""
    numbers: dict[str, NumberSummary] = {}
    categories: dict[str, CategorySummary] = {}
    columns = [
        *_number_columns(session, source, space, grouping.count),
        *_category_columns(source, space),
    ]
    for start in range(0, len(columns), BATCH_COLUMNS):
        batch = columns[start : start + BATCH_COLUMNS]
        counts: dict[str, Array] = {}
        for result in _map_files(session, source, profile_tasks.count_bins, grouping, batch):
            counts |= {name: counts.get(name, 0) + result[name] for name in result}
        for column in batch:
            if isinstance(column, CategoryColumn):
                rows = _with_total(counts[column.name])[:, :-1]
                categories[column.name] = CategorySummary(list(column.values.values()), rows)
        batch_numbers = [column for column in batch if isinstance(column, NumberColumn)]
        numbers |= _summarize_numbers(session, source, grouping, batch_numbers, counts)
    return numbers, categories


def _number_columns(
    session: Session, source: RowSource, space: ClusterSpace, group_count: int
) -> list[NumberColumn]:
    table, runtime = source.table, session.runtime
    clustered = [axis.name for axis in space.numbers]
    names = clustered if table.is_external else _covered(table.schema.dense, clustered)
    if source.days_without_raw_numbers or not names:
        return []
    decoders = {name: source.decoder(name) for name in names}
    if source.count_files is None:
        largest_file = max(table.files, key=lambda file: file.rows)
        futures = [
            runtime.submit(
                partial(profile_bins.bins_from_file, largest_file, decoders, group_count)
            )
        ]
    else:
        task_count = min(len(names), runtime.capacity().slots)
        futures = [
            runtime.submit(
                profile_bins.bins_from_counts,
                source.count_files,
                names[first::task_count],
                table.rows,
                group_count,
            )
            for first in range(task_count)
        ]
    bins: dict[str, NumberBins] = {}
    for result in runtime.gather(futures):
        bins |= result
    return [NumberColumn(name, decoders[name], bins[name]) for name in names]


def _category_columns(source: RowSource, space: ClusterSpace) -> Iterator[CategoryColumn]:
    if source.transform is None:
        return
    clustered = {axis.name: axis.values for axis in space.categories}
    for name in _covered(source.table.schema.scalar_categorical, list(clustered)):
        ids = source.category_ids(name)
        values: dict[int, str | None] = {**ids.first_values(COMMON_VALUES)}
        values |= {id_: value for value, id_ in ids.ids_of(clustered.get(name, ())).items()}
        if source.transform.rules.categorical[name].missing == "null":
            values[NULL_ID] = None
        elif ids.missing_id is not None:
            values[ids.missing_id] = None
        if values:
            yield CategoryColumn(name, values)


def _covered(names: Sequence[str], clustered: Sequence[str]) -> list[str]:
    """Returns the clustered columns and the first of the others, in the order of the schema."""
    chosen = set(clustered)
    chosen.update([name for name in names if name not in chosen][:MAX_OTHER_COLUMNS])
    return [name for name in names if name in chosen]


def _summarize_numbers(
    session: Session,
    source: RowSource,
    grouping: Grouping,
    columns: Sequence[NumberColumn],
    counts: dict[str, Array],
) -> dict[str, NumberSummary]:
    searches = {
        column.name: _QuartileSearch(column.bins, counts[column.name]) for column in columns
    }
    wanted = [(column, searches[column.name].wanted) for column in columns]
    wanted = [(column, mask) for column, mask in wanted if mask.any()]
    collected: dict[str, ValueCounts] = {}
    if wanted:
        for result in _map_files(session, source, profile_tasks.collect_numbers, grouping, wanted):
            for name, found in result.items():
                collected[name] = (
                    ValueCounts.add_up([found, collected[name]]) if name in collected else found
                )
    runs = map_runs(source.count_files or [], list(collected))
    summaries = {}
    for name, search in searches.items():
        if name in collected:
            found = collected[name]
            search.resolve(found)
            if source.count_files:
                is_known = ~np.isnan(search.values)
                search.values[is_known] = profile_bins.nearest_counted(
                    runs[name], search.values[is_known]
                )
        summaries[name] = search.summary()
    return summaries


class _QuartileSearch:
    """The search for the order statistics on either side of each group's quartiles."""

    def __init__(self, bins: NumberBins, counts: Array) -> None:
        counts = _with_total(counts)
        self._bins = bins
        self._missing = counts[:, -1]
        self._counts = counts[:, :-1]
        self._ends = self._counts.cumsum(axis=1)
        has_rows = self._ends[:, -1:] > 0
        # As in NumPy and pandas, a quartile is interpolated between the two nearest ranks.
        positions = np.maximum(self._ends[:, -1:] - 1, 0) * np.array(QUARTILES)
        self._fractions = positions % 1
        self._ranks = np.hstack([np.floor(positions), np.ceil(positions)]).astype(np.int64)
        found = (self._ends[:, None, :] <= self._ranks[:, :, None]).sum(axis=2)
        self._found = np.minimum(found, len(bins.values) - 1)
        self.values = np.where(has_rows, bins.values[self._found], np.nan)
        self._open = np.argwhere(np.isnan(self.values) & has_rows)

    @property
    def wanted(self) -> Array:
        """Returns which bins of each group hold an order statistic that is still unknown."""
        mask = np.zeros((len(self._counts), len(self._bins.values) + 1), np.bool_)
        groups, slots = self._open.T
        mask[groups, self._found[groups, slots]] = True
        return np.asarray(mask[:-1] | mask[-1])

    def resolve(self, collected: ValueCounts) -> None:
        """Finds the unknown order statistics among the numbers of the wanted bins."""
        bins = self._bins.find(collected.numbers)
        starts = collected.groups.searchsorted(np.arange(len(self._counts)))
        for group, slot in self._open.tolist():
            bin_ = self._found[group, slot]
            is_total = group == len(self._counts) - 1
            span = slice(None) if is_total else slice(starts[group], starts[group + 1])
            in_bin = bins[span] == bin_
            numbers, rows = collected.numbers[span][in_bin], collected.rows[span][in_bin]
            order = numbers.argsort()
            rank = self._ranks[group, slot] - self._ends[group, bin_] + self._counts[group, bin_]
            self.values[group, slot] = numbers[
                order[rows[order].cumsum().searchsorted(rank, "right")]
            ]

    def summary(self) -> NumberSummary:
        """Returns the result, once every order statistic is known."""
        below, above = np.split(self.values, 2, axis=1)
        quartiles = np.where(below == above, below, below + (above - below) * self._fractions)
        others = (self._counts[-1] - self._counts).astype(np.float64)
        others_below = others.cumsum(axis=1) - others
        others_above = others.sum(axis=1, keepdims=True) - others_below - others
        pair_counts = np.maximum(self._ends[:, -1] * others.sum(axis=1), 1)
        shift = (self._counts * (others_below - others_above)).sum(axis=1) / pair_counts
        return NumberSummary(self._missing, quartiles, shift)


def _with_total(counts: Array) -> Array:
    return np.vstack([counts, counts.sum(axis=0)])


def _map_files(
    session: Session, source: RowSource, function: Callable[..., Any], *arguments: Any
) -> Iterator[Any]:
    """Yields `function(files, *arguments)` for each group of files, as the workers finish them."""
    tasks = []
    for files in file_groups(session.runtime, source.table):
        row_count = sum(file.rows for file in files)
        tasks.append(Task(partial(function, files, *arguments), row_count, row_count))
    for _, result in session.runtime.run("profile", tasks):
        yield result
