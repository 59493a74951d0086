"""Describes one column over all days, with a single merge of their counts.

Drift and the measures of information work on bins. A dense column has a bin for each decile. A
categorical column has one for each frequent value, and one for all other values. Both have a last
bin for missing cells.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, Counts
from clickmill.counts.runs import concatenate_counts, merge_runs
from clickmill.jobs.stats import measures
from clickmill.jobs.stats.days import DayColumn, DayColumnInfo, NewValueCounter
from clickmill.jobs.stats.document import DailyColumn
from clickmill.jobs.stats.frequencies import Frequencies
from clickmill.jobs.stats.histogram import describe_distribution
from clickmill.jobs.stats.summary import TOP_VALUES, describe_dense, numbers_of_keys

MIN_BIN_ROWS = 30
"""A categorical value needs at least this many rows to get a bin of its own."""
DRIFT_ROWS_PER_VALUE = 200
"""Drift compares one categorical value for this many rows, within the next two limits.

With more bins than its rows can fill, a small day would seem to drift by chance.
"""
MIN_DRIFT_VALUES = 4
MAX_DRIFT_VALUES = 50


class ColumnStats(msgspec.Struct, frozen=True, kw_only=True):
    """All that is computed for one column. The task journal stores these field names."""

    entry: dict[str, Any]
    """The column's entry under "columns" in stats.json."""
    daily: list[DailyColumn]
    """The column's metrics in each day."""
    frequencies: list[tuple[int, int]]
    """Pairs of a count and the number of values that occur that often. A dense column has none."""


class FrequentValues:
    """A collector of the TOP_VALUES most frequent values, and of all with at least `min_rows`."""

    counts: Counts
    """The values so far, by descending number of rows, and then by ascending value."""
    distinct: int
    """The number of distinct values so far, whether or not they were kept."""

    def __init__(self, min_rows: int) -> None:
        self._min_rows = min_rows
        self.distinct = 0
        self.counts = Counts(np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.int64))

    def watch(self, ranges: Iterable[Counts]) -> Iterator[Counts]:
        """Yields each key range of the column's counts unchanged, and keeps its frequent values."""
        for counts in ranges:
            self._add(counts)
            yield counts

    def _add(self, counts: Counts) -> None:
        self.distinct += len(counts)
        # Keys ascend, so a later value must have more rows to displace an earlier one.
        rows_to_beat = self.counts.rows[TOP_VALUES - 1] if len(self.counts) >= TOP_VALUES else 0
        is_candidate = counts.rows > min(rows_to_beat, self._min_rows - 1)
        if counts.texts is not None:
            import pyarrow.compute as pc

            if rows_to_beat and self.counts.texts is not None:  # Texts do not come in their order.
                is_earlier = pc.less(counts.texts, self.counts.texts[TOP_VALUES - 1])
                is_candidate |= (counts.rows == rows_to_beat) & is_earlier.to_numpy(False)
        candidates = counts[is_candidate]
        joined = concatenate_counts([self.counts, candidates]) if len(self.counts) else candidates
        keep_count = max(TOP_VALUES, (joined.rows >= self._min_rows).sum())
        if joined.texts is None:
            order = np.argsort(-joined.rows, kind="stable")
        else:
            table = pa.table({"rows": joined.rows, "text": joined.texts})
            keys = [("rows", "descending"), ("text", "ascending")]
            order = pc.sort_indices(table, keys).to_numpy()
        self.counts = joined[order[:keep_count]]


def describe_column(
    column: str, day_infos: Sequence[DayColumnInfo], *, fractional: bool, is_dense: bool
) -> ColumnStats:
    """Returns a column's statistics. `fractional` says that the dense columns hold floats."""
    days = [DayColumn(info, column) for info in day_infos]
    row_count = sum(info.rows for info in day_infos)
    null_count = sum(info.nulls for info in day_infos)
    has_labels = any(info.clicks is not None for info in day_infos)
    # At most sqrt(rows) values then get a bin, so the information that the bins seem to hold by
    # chance tends to zero as the rows grow.
    min_bin_rows = max(MIN_BIN_ROWS, math.isqrt(row_count))

    # The three collectors see the merged counts as `ranges` is consumed.
    frequencies = Frequencies()
    new_values = NewValueCounter(days)
    frequent = FrequentValues(min_bin_rows)
    merged = merge_runs([run for day in days for run in day.runs])
    ranges = frequencies.watch(new_values.watch(frequent.watch(merged)))

    entry: dict[str, Any] = {"nulls": null_count}
    if is_dense:
        non_null_rows = row_count - null_count
        summary, decile_keys = describe_dense(ranges, non_null_rows, fractional=fractional)
        entry |= summary
        entry |= describe_distribution(
            days,
            summary["min"],
            summary["max"],
            non_null_rows,
            decile_keys.dtype,
            fractional=fractional,
        )
        bins_by_day = [day.totals_by_bin(decile_keys) for day in days]
    else:
        for _ in ranges:
            pass
        entry["distinct"] = frequent.distinct
        entry["top"] = _top_values(frequent.counts[:TOP_VALUES], has_labels=has_labels)
        entry["histogram"] = frequencies.histogram()
        bin_values = frequent.counts[frequent.counts.rows >= min_bin_rows]
        bins_by_day = [day.totals_by_value(bin_values) for day in days]
    labelled_bins = _sum_labelled_days(days, bins_by_day)
    entry |= frequencies.describe()
    entry |= _label_information(labelled_bins)

    entry["click_rates"] = None
    if has_labels:
        top = frequent.counts[:TOP_VALUES]
        top_names = numbers_of_keys(top.keys, fractional) if is_dense else _category_names(top)
        by_value = _sum_labelled_days(days, [day.totals_by_value(top) for day in days])
        entry["click_rates"] = {
            "by_value": _click_rates("value", top_names, by_value),
            "missing": measures.click_rate(*by_value[:, -1].tolist()),
        }
        if is_dense:
            deciles = numbers_of_keys(decile_keys, fractional)
            entry["click_rates"]["by_quantile"] = _click_rates("to", deciles, labelled_bins)

    rows_by_day = [rows for rows, _ in bins_by_day]
    return ColumnStats(
        entry=entry,
        daily=_compare_days(days, new_values, rows_by_day, is_dense=is_dense),
        frequencies=[] if is_dense else sorted(frequencies.values_by_count.items()),
    )


def _category_names(counts: Counts) -> list[str]:
    if counts.texts is not None:
        return list(counts.texts.to_pylist())
    return [f"{key:08x}" for key in counts.keys.tolist()]


def _top_values(top: Counts, *, has_labels: bool) -> list[dict[str, Any]]:
    """Returns a categorical column's most frequent values, as stats.json lists them."""
    values = zip(_category_names(top), top.rows.tolist(), top.clicks.tolist(), strict=True)
    return [
        {"value": value, "count": rows, "clicks": clicks if has_labels else None}
        for value, rows, clicks in values
    ]


def _sum_labelled_days(days: Sequence[DayColumn], totals_by_day: Sequence[Array]) -> Array:
    """Adds up the rows and the clicks in each bin, over the days that have labels."""
    total = np.zeros_like(totals_by_day[0])
    for day, totals in zip(days, totals_by_day, strict=True):
        if day.info.clicks is not None:
            total += totals
    return total


def _label_information(totals: Array) -> dict[str, float | None]:
    """Returns how much a row's bin says about its label. That needs rows of both labels."""
    rows, clicks = totals
    if not 0 < clicks.sum() < rows.sum():
        return {"information_value": None, "mutual_information": None}
    return {
        "information_value": measures.stability_index(clicks, rows - clicks),
        "mutual_information": measures.mutual_information(rows, clicks),
    }


def _click_rates(field: str, names: list[Any], totals: Array) -> list[dict[str, Any]]:
    """Returns the click rate of each of the first bins, with the bin's name under `field`."""
    return [
        {field: name, **measures.click_rate(rows, clicks)}
        for name, (rows, clicks) in zip(names, totals.T.tolist(), strict=False)
    ]


def _compare_days(
    days: Sequence[DayColumn],
    new_values: NewValueCounter,
    rows_by_day: list[Array],
    *,
    is_dense: bool,
) -> list[DailyColumn]:
    """Compares each day with all earlier days. `rows_by_day` has each day's rows in each bin."""
    daily = [DailyColumn(nulls=days[0].info.nulls)]
    for index, day in enumerate(days[1:], start=1):
        unseen = unseen_values = None
        if non_null_rows := day.info.rows - day.info.nulls:
            unseen = new_values.new_rows[index] / non_null_rows
            unseen_values = new_values.new_values[index] / sum(len(run.keys) for run in day.runs)
        histograms = np.stack([rows_by_day[index], np.sum(rows_by_day[:index], axis=0)])
        if not is_dense:
            histograms = _merge_small_bins(histograms)
        current, earlier = histograms
        metrics = DailyColumn(
            nulls=day.info.nulls,
            unseen=unseen,
            unseen_values=unseen_values,
            psi=measures.stability_index(current, earlier),
            jensen_shannon=measures.jensen_shannon(current, earlier),
        )
        daily.append(metrics)
    return daily


def _merge_small_bins(histograms: Array) -> Array:
    """Keeps only as many values as the smaller histogram can fill, and adds the rest to "others".

    The last two bins are for all other values and for missing cells, both before and after.
    """
    fillable = max(MIN_DRIFT_VALUES, histograms.sum(axis=1).min() // DRIFT_ROWS_PER_VALUE)
    value_count = min(MAX_DRIFT_VALUES, fillable, histograms.shape[1] - 2)
    others = histograms[:, value_count:-1].sum(axis=1)
    return np.column_stack([histograms[:, :value_count], others, histograms[:, -1]])
