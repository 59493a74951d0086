"""Finds what stands out in the statistics: a useless label or column, and days over a limit.

The sentences are stored in stats.json, so changing one changes that file.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from clickmill.jobs.stats.document import DailyColumn, DailyStats, DayTotals, Finding
from clickmill.jobs.stats.options import StatsSettings
from clickmill.units import format_count

KINDS = (
    "no_clicks", "only_clicks", "empty", "constant", "small_day", "no_labels", "click_rate",
    "nulls", "psi", "unseen",
)  # fmt: skip
"""These are all the kinds of finding that this module gives."""
MIN_Z = 4
"""A share must change by this many standard errors, or else a small day would raise alarms."""
CHANCE_PSI = 50
"""PSI must exceed this times the sum of 1 / rows over the two sides, whatever the limit is.

Without any drift, PSI is about the number of bins times that sum. A small day has up to 11 bins.
"""
MIN_UNSEEN_CELLS = 100
"""In a day with fewer filled cells of a column, the share of new values means nothing."""
MAX_NAMES = 6
"""A sentence names at most this many columns."""


class _Column(msgspec.Struct):
    distinct: int
    quantiles: dict[str, float | None] = {}

    @property
    def has_fractions(self) -> bool:
        """Returns whether the column holds measurements, most of which are new on any day."""
        return any(value % 1 for value in self.quantiles.values() if value)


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


@dataclass
class _EarlierDays:
    """The totals of the days before the one that is being checked."""

    rows: int = 0
    labelled_rows: int = 0
    clicks: int = 0
    nulls: Counter[str] = field(default_factory=Counter)

    def add(self, day: _Day) -> None:
        self.rows += day.rows
        if day.clicks is not None:
            self.labelled_rows += day.rows
            self.clicks += day.clicks
        self.nulls.update({name: column.nulls for name, column in day.columns.items()})


def list_findings(document: dict[str, Any], limits: StatsSettings) -> list[Finding]:
    """Returns the findings about the whole log, and then those about each day in order."""
    stats = msgspec.convert(document, _Statistics)
    days = [
        _Day(name, totals.rows, totals.clicks, stats.daily[name].columns)
        for name, totals in stats.days.items()
    ]
    fractional = {name for name, column in stats.columns.items() if column.has_fractions}
    findings = [*_check_labels(days), *_check_columns(stats.columns)]
    earlier = _EarlierDays()
    for index, day in enumerate(days):
        findings += _check_size(day, days[:index] + days[index + 1 :], limits)
        if index:
            findings += _check_click_rate(day, earlier, limits)
            findings += _check_nulls(day, earlier, limits)
            findings += _check_drift(day, earlier, limits)
            findings += _check_unseen_values(day, fractional, limits)
        earlier.add(day)
    return findings


def psi_limit(rows: float, earlier_rows: float, limits: StatsSettings) -> float:
    """Returns the PSI above which a column has drifted. Few rows raise it above --max-psi."""
    return max(limits.max_psi, CHANCE_PSI * (1 / earlier_rows + 1 / rows))


def _check_labels(days: list[_Day]) -> Iterator[Finding]:
    rows = sum(day.rows for day in days if day.clicks is not None)
    clicks = sum(day.clicks or 0 for day in days)
    if not rows or 0 < clicks < rows:
        return
    kind, subject = ("only_clicks", "Every") if clicks else ("no_clicks", "No")
    text = (
        f"{subject} labelled row is a click, so no model can learn from these rows. "
        "Check the label column."
    )
    yield Finding(kind=kind, day=None, columns=[], text=text)


def _check_columns(columns: dict[str, _Column]) -> Iterator[Finding]:
    if empty := [name for name, column in columns.items() if column.distinct == 0]:
        text = f"Always missing: {join_names(empty)}."
        yield Finding(kind="empty", day=None, columns=empty, text=text)
    if constant := [name for name, column in columns.items() if column.distinct == 1]:
        text = f"Constant, apart from missing cells: {join_names(constant)}."
        yield Finding(kind="constant", day=None, columns=constant, text=text)


def _check_size(day: _Day, others: list[_Day], limits: StatsSettings) -> Iterator[Finding]:
    if not others:
        return
    median_rows = statistics.median(other.rows for other in others)
    if day.rows < limits.min_day_share * median_rows:
        rows = format_count(day.rows, "row")
        text = f"only {rows}, where the median of the other days is {median_rows:,.0f}."
        yield day.finding("small_day", [], text)


def _check_click_rate(day: _Day, earlier: _EarlierDays, limits: StatsSettings) -> Iterator[Finding]:
    if not earlier.labelled_rows:
        return
    if day.clicks is None:
        yield day.finding("no_labels", [], "no labels, where earlier days have them.")
        return
    old_rate = earlier.clicks / earlier.labelled_rows
    new_rate = day.clicks / day.rows
    is_large = abs(new_rate - old_rate) > limits.max_click_change * old_rate
    if is_large and _shares_differ(earlier.clicks, earlier.labelled_rows, day.clicks, day.rows):
        text = f"the click rate is {new_rate:.2%}, and was {old_rate:.2%} over the earlier days."
        yield day.finding("click_rate", [], text)


def _check_nulls(day: _Day, earlier: _EarlierDays, limits: StatsSettings) -> Iterator[Finding]:
    changes = {}
    for name, column in day.columns.items():
        old_share = earlier.nulls[name] / earlier.rows
        new_share = column.nulls / day.rows
        is_large = abs(new_share - old_share) > limits.max_null_change
        if is_large and _shares_differ(earlier.nulls[name], earlier.rows, column.nulls, day.rows):
            changes[name] = f"{name} ({old_share:.0%} to {new_share:.0%})"
    if changes:
        text = f"the share of missing cells jumps in {join_names(list(changes.values()))}."
        yield day.finding("nulls", list(changes), text)


def _check_drift(day: _Day, earlier: _EarlierDays, limits: StatsSettings) -> Iterator[Finding]:
    limit = psi_limit(day.rows, earlier.rows, limits)
    psi_by_column = {name: column.psi for name, column in day.columns.items()}
    if drifted := _above_limit(psi_by_column, limit):
        names = join_names([f"{name} ({psi:.2f})" for name, psi in drifted.items()])
        text = (
            f"drift from the earlier days in {names}. The figures are the population stability "
            f"index (PSI), which is 0 for no change and has the limit {limit:.2f}."
        )
        yield day.finding("psi", list(drifted), text)


def _check_unseen_values(
    day: _Day, fractional: set[str], limits: StatsSettings
) -> Iterator[Finding]:
    unseen_by_column = {
        name: column.unseen
        for name, column in day.columns.items()
        if name not in fractional and day.rows - column.nulls >= MIN_UNSEEN_CELLS
    }
    if unseen := _above_limit(unseen_by_column, limits.max_unseen):
        names = join_names([f"{name} ({share:.0%})" for name, share in unseen.items()])
        text = f"values that no earlier day has, as a share of the filled cells, in {names}."
        yield day.finding("unseen", list(unseen), text)


def _above_limit(metrics: dict[str, float | None], limit: float) -> dict[str, float]:
    """Returns the columns whose metric exceeds the limit, with the largest first."""
    above = {name: value for name, value in metrics.items() if value is not None and value > limit}
    return dict(sorted(above.items(), key=lambda item: -item[1]))


def _shares_differ(hits: int, rows: int, other_hits: int, other_rows: int) -> bool:
    """Returns whether two proportions are more than MIN_Z standard errors apart."""
    pooled_share = (hits + other_hits) / (rows + other_rows)
    variance = pooled_share * (1 - pooled_share) * (1 / rows + 1 / other_rows)
    return abs(hits / rows - other_hits / other_rows) > MIN_Z * math.sqrt(variance)


def join_names(names: list[str]) -> str:
    """Joins the first MAX_NAMES names with commas, and says how many more there are."""
    text = ", ".join(names[:MAX_NAMES])
    if len(names) > MAX_NAMES:
        text += f" and {len(names) - MAX_NAMES} more"
    return text
