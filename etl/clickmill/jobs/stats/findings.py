"""Finds what stands out in the statistics: useless columns, and days that cross a limit.

The sentences are stored in stats.json, so changing one changes that file.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from clickmill.jobs.stats.document import DailyColumn, DailyStats, DayTotals, Finding
from clickmill.jobs.stats.options import StatsSettings

MIN_Z = 4
"""A share must change by this many standard errors, or else a small day would raise alarms."""
CHANCE_PSI = 50
"""PSI must exceed this times the sum of 1 / rows over the two sides, whatever the limit is.

Without any drift, PSI is about the number of bins times that sum. A small day has up to 11 bins.
"""
MIN_UNSEEN_ROWS = 100
"""In a day with fewer rows than this, the share of new values means nothing."""
MAX_NAMES = 6
"""A sentence names at most this many columns."""


class _Column(msgspec.Struct):
    distinct: int


class _Statistics(msgspec.Struct):
    """The fields of stats.json that the findings are drawn from."""

    days: dict[str, DayTotals]
    daily: dict[str, DailyStats]
    columns: dict[str, _Column]


@dataclass(frozen=True)
class _Day:
    """The statistics of one day."""

    name: str
    rows: int
    clicks: int | None
    columns: dict[str, DailyColumn]

    def finding(self, kind: str, columns: Sequence[str], text: str) -> Finding:
        return Finding(kind=kind, day=self.name, columns=list(columns), text=f"{self.name}: {text}")


def list_findings(document: dict[str, Any], limits: StatsSettings) -> list[Finding]:
    """Returns the findings about whole columns, and then those about each day in order."""
    stats = msgspec.convert(document, _Statistics)
    days = [
        _Day(name, totals.rows, totals.clicks, stats.daily[name].columns)
        for name, totals in stats.days.items()
    ]
    findings = list(_check_columns(stats.columns))
    for index, day in enumerate(days):
        earlier = days[:index]
        findings += _check_size(day, earlier + days[index + 1 :], limits)
        if earlier:
            findings += _check_click_rate(day, earlier, limits)
            findings += _check_nulls(day, earlier, limits)
            findings += _check_drift(day, earlier, limits)
            findings += _check_unseen_values(day, limits)
    return findings


def _check_columns(columns: dict[str, _Column]) -> Iterator[Finding]:
    if empty := [name for name, column in columns.items() if column.distinct == 0]:
        text = f"Always missing: {_join(empty)}."
        yield Finding(kind="empty", day=None, columns=empty, text=text)
    if constant := [name for name, column in columns.items() if column.distinct == 1]:
        text = f"Constant, apart from missing cells: {_join(constant)}."
        yield Finding(kind="constant", day=None, columns=constant, text=text)


def _check_size(day: _Day, others: list[_Day], limits: StatsSettings) -> Iterator[Finding]:
    if not others:
        return
    median_rows = statistics.median(other.rows for other in others)
    if day.rows < limits.min_day_share * median_rows:
        text = f"only {day.rows:,} rows, where others have {median_rows:,.0f}."
        yield day.finding("small_day", [], text)


def _check_click_rate(day: _Day, earlier: list[_Day], limits: StatsSettings) -> Iterator[Finding]:
    labelled = [other for other in earlier if other.clicks is not None]
    if not labelled:
        return
    if day.clicks is None:
        yield day.finding("no_labels", [], "no labels, where earlier days have them.")
        return
    earlier_clicks = sum(other.clicks or 0 for other in labelled)
    earlier_rows = sum(other.rows for other in labelled)
    old_rate = earlier_clicks / earlier_rows
    new_rate = day.clicks / day.rows
    noise = _noise_threshold(earlier_clicks, earlier_rows, day.clicks, day.rows)
    if abs(new_rate - old_rate) > max(limits.max_click_change * old_rate, noise):
        text = f"the click rate is {new_rate:.2%}, and was {old_rate:.2%} before."
        yield day.finding("click_rate", [], text)


def _check_nulls(day: _Day, earlier: list[_Day], limits: StatsSettings) -> Iterator[Finding]:
    earlier_rows = sum(other.rows for other in earlier)
    changes = {}
    for name, column in day.columns.items():
        earlier_nulls = sum(other.columns[name].nulls for other in earlier)
        old_share = earlier_nulls / earlier_rows
        new_share = column.nulls / day.rows
        noise = _noise_threshold(earlier_nulls, earlier_rows, column.nulls, day.rows)
        if abs(new_share - old_share) > max(limits.max_null_change, noise):
            changes[name] = f"{name} ({old_share:.0%} to {new_share:.0%})"
    if changes:
        text = f"the share of missing cells jumps in {_join(list(changes.values()))}."
        yield day.finding("nulls", list(changes), text)


def _check_drift(day: _Day, earlier: list[_Day], limits: StatsSettings) -> Iterator[Finding]:
    earlier_rows = sum(other.rows for other in earlier)
    limit = max(limits.max_psi, CHANCE_PSI * (1 / earlier_rows + 1 / day.rows))
    psi_by_column = {name: column.psi for name, column in day.columns.items()}
    if drifted := _above_limit(psi_by_column, limit):
        names = _join([f"{name} ({psi:.2f})" for name, psi in drifted.items()])
        yield day.finding("psi", list(drifted), f"drift from the earlier days, by PSI, in {names}.")


def _check_unseen_values(day: _Day, limits: StatsSettings) -> Iterator[Finding]:
    if day.rows < MIN_UNSEEN_ROWS:
        return
    unseen_by_column = {name: column.unseen for name, column in day.columns.items()}
    if unseen := _above_limit(unseen_by_column, limits.max_unseen):
        names = _join([f"{name} ({share:.0%})" for name, share in unseen.items()])
        text = f"rows with values that no earlier day has, in {names}."
        yield day.finding("unseen", list(unseen), text)


def _above_limit(metrics: dict[str, float | None], limit: float) -> dict[str, float]:
    """Returns the columns whose metric exceeds the limit, with the largest first."""
    above = {name: value for name, value in metrics.items() if value is not None and value > limit}
    return dict(sorted(above.items(), key=lambda item: -item[1]))


def _noise_threshold(hits: int, rows: int, other_hits: int, other_rows: int) -> float:
    """Returns MIN_Z standard errors of the difference between two proportions."""
    pooled_share = (hits + other_hits) / (rows + other_rows)
    return MIN_Z * math.sqrt(pooled_share * (1 - pooled_share) * (1 / rows + 1 / other_rows))


def _join(names: list[str]) -> str:
    """Joins the first MAX_NAMES names with commas, and says how many more there are."""
    text = ", ".join(names[:MAX_NAMES])
    if len(names) > MAX_NAMES:
        text += f" and {len(names) - MAX_NAMES} more"
    return text
