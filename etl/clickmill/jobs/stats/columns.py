"""Describes one column over all days. It merges their counts once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from clickmill.arrays import Array, Counts, dense_keys, flip_negatives
from clickmill.counts.runs import merge_runs
from clickmill.jobs.stats import measures
from clickmill.jobs.stats.days import DayColumn, DayColumnInfo, NewValueCounter
from clickmill.jobs.stats.frequencies import Frequencies
from clickmill.jobs.stats.summary import TOP_VALUES, describe_dense, values_of_keys

MIN_POOLED_ROWS = 30
EVEN_BINS = 20
MIN_DRIFT_VALUES, MAX_DRIFT_VALUES, DRIFT_ROWS_PER_VALUE = 4, 50, 200
"""With more bins than its rows can fill, a small day would seem to drift by chance."""


class _Common:
    """The commonest values, and all that have `least` rows: by falling count, then rising key."""

    def __init__(self, least: int) -> None:
        self._least, self.distinct = least, 0
        self.counts = Counts(np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.int64))

    def watch(self, ranges: Iterable[Counts]) -> Iterator[Counts]:
        for counts in ranges:
            self.distinct += len(counts)
            # Keys rise, so a later value must have more rows to displace an earlier one.
            bar = self.counts.rows[TOP_VALUES - 1] if len(self.counts) >= TOP_VALUES else 0
            both = self.counts, counts[counts.rows > min(bar, self._least - 1)]
            joined = Counts(
                *map(np.concatenate, zip(*(vars(c).values() for c in both), strict=True))
            )
            order = np.argsort(-joined.rows, kind="stable")
            self.counts = joined[order[: max(TOP_VALUES, (joined.rows >= self._least).sum())]]
            yield counts


def describe_column(
    column: str, facts: Sequence[DayColumnInfo], *, fractional: bool, is_dense: bool
) -> dict[str, Any]:
    """Its entry in stats.json, its figures by day, and how many values have each count."""
    days = [DayColumn(each, column) for each in facts]
    rows, nulls = sum(day.rows for day in facts), sum(day.nulls for day in facts)
    # At most sqrt(rows) values then stand alone, so what they could memorise tends to nothing.
    pooled_below = max(MIN_POOLED_ROWS, math.isqrt(rows))
    frequencies, novelty, common = Frequencies(), NewValueCounter(days), _Common(pooled_below)
    merged = merge_runs([run for day in days for run in day.runs])
    ranges = frequencies.watch(novelty.watch(common.watch(merged)))
    if is_dense:
        entry, deciles = describe_dense(ranges, rows - nulls, fractional=fractional)
        entry |= _dense_shape(days, entry, rows - nulls, fractional)
        binned = [day.totals_by_bin(deciles) for day in days]
        name: Callable[[Array], list[Any]] = lambda keys: values_of_keys(keys, fractional).tolist()  # noqa: E731
    else:
        entry, name = _categorical(ranges, common, facts), _hex
        entry["histogram"] = frequencies.histogram()
        kept = common.counts.keys[common.counts.rows >= pooled_below]
        binned = [day.totals_by_key(kept) for day in days]
    entry |= frequencies.describe() | _signal(facts, binned)
    entry["click_rates"] = None
    if any(day.clicks is not None for day in facts):
        top = common.counts.keys[:TOP_VALUES]
        by_value = _labelled(facts, [day.totals_by_key(top) for day in days])
        entry["click_rates"] = {
            "by_value": _rates("value", name(top), by_value),
            "missing": measures.click_rate(*by_value[:, -1].tolist()),
        }
        if is_dense:
            entry["click_rates"]["by_quantile"] = _rates(
                "to", name(deciles), _labelled(facts, binned)
            )
    return {
        "entry": {"nulls": nulls, **entry},
        "daily": _daily(days, novelty, [rows for rows, _ in binned], pool=not is_dense),
        "frequencies": [] if is_dense else sorted(frequencies.values_by_count.items()),
    }


def _hex(keys: Array) -> list[str]:
    return [f"{key:08x}" for key in keys.tolist()]


def _categorical(
    ranges: Iterable[Counts], common: _Common, facts: Sequence[DayColumnInfo]
) -> dict[str, Any]:
    for _ in ranges:
        pass
    top, labelled = common.counts[:TOP_VALUES], any(day.clicks is not None for day in facts)
    figures = zip(_hex(top.keys), top.rows.tolist(), top.clicks.tolist(), strict=True)
    return {
        "distinct": common.distinct,
        "top": [{"value": v, "count": n, "clicks": c if labelled else None} for v, n, c in figures],
    }


def _dense_shape(
    days: Sequence[DayColumn], entry: dict[str, Any], filled: int, fractional: bool
) -> dict[str, Any]:
    """Integers go in bins that double in width: -3 to -2, -1, 0, 1, 2 to 3, 4 to 7..."""
    if not filled:
        return {"zero_share": None, "negative_share": None, "histogram": []}
    least, most = entry["min"], entry["max"]
    tops: Array
    if fractional:
        tops = np.unique(np.linspace(least, most, EVEN_BINS + 1)[1:].astype(np.float32) + 0)
        keys, starts = dense_keys(flip_negatives(tops.view(np.int32))), [least, *tops[:-1].tolist()]
    else:
        edges = np.array(
            [*(-(1 << bit) for bit in range(31, -1, -1)), *((1 << b) - 1 for b in range(32))]
        )
        tops = np.append(edges[(edges >= least) & (edges < most)], most).astype(np.int32)
        keys, starts = dense_keys(tops), [least, *(tops[:-1] + 1).tolist()]
    rows = np.sum([day.totals_by_bin(keys)[0, :-1] for day in days], axis=0)
    up_to_zero = dense_keys(np.array([-1, 0], np.int32))
    negative, zero, _ = np.sum([day.totals_by_bin(up_to_zero)[0] for day in days], axis=0)
    bins = zip(starts, tops.tolist(), rows.tolist(), strict=True)
    return {
        "zero_share": int(zero) / filled,
        "negative_share": int(negative) / filled,
        "histogram": [{"from": start, "to": top, "rows": count} for start, top, count in bins],
    }


def _pooled(table: Array) -> Array:
    """As many of the commonest values as the smaller side can fill, the rest, and missing cells."""
    fillable = max(MIN_DRIFT_VALUES, table.sum(axis=1).min() // DRIFT_ROWS_PER_VALUE)
    values = min(MAX_DRIFT_VALUES, fillable, table.shape[1] - 2)
    return np.column_stack([table[:, :values], table[:, values:-1].sum(axis=1), table[:, -1]])


def _labelled(facts: Sequence[DayColumnInfo], tables: Sequence[Array]) -> Array:
    pairs = zip(facts, tables, strict=True)
    return sum((table for day, table in pairs if day.clicks is not None), np.zeros_like(tables[0]))


def _signal(facts: Sequence[DayColumnInfo], tables: Sequence[Array]) -> dict[str, float | None]:
    rows, clicks = _labelled(facts, tables)
    if not 0 < clicks.sum() < rows.sum():
        return {"information_value": None, "mutual_information": None}
    return {
        "information_value": measures.stability_index(clicks, rows - clicks),
        "mutual_information": measures.mutual_information(rows, clicks),
    }


def _rates(key: str, names: list[Any], table: Array) -> list[dict[str, Any]]:
    return [
        {key: name, **measures.click_rate(*figures)}
        for name, figures in zip(names, table.T.tolist(), strict=False)
    ]


def _daily(
    days: Sequence[DayColumn], novelty: NewValueCounter, bins: list[Array], *, pool: bool
) -> list[dict[str, Any]]:
    daily = []
    for index, day in enumerate(days):
        filled, values = day.facts.rows - day.facts.nulls, sum(len(run.keys) for run in day.runs)
        figures: dict[str, Any] = dict.fromkeys(
            ("unseen", "unseen_values", "psi", "jensen_shannon")
        )
        if index and filled:
            figures["unseen"] = novelty.new_rows[index] / filled
            figures["unseen_values"] = novelty.new_values[index] / values
        if index:
            pair = np.stack([bins[index], np.sum(bins[:index], axis=0)])
            now, earlier = _pooled(pair) if pool else pair
            figures["psi"] = measures.stability_index(now, earlier)
            figures["jensen_shannon"] = measures.jensen_shannon(now, earlier)
        daily.append({"nulls": day.facts.nulls} | figures)
    return daily
