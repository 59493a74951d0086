"""Summarizes each day for the page, and lays out the daily metrics of all columns compactly."""

from typing import Any

from clickmill.jobs.stats.findings import psi_limit
from clickmill.jobs.stats.options import StatsSettings

DECIMALS = {"psi": 3, "jensen_shannon": 4, "unseen": 3}
"""The page shows each daily metric with this many decimals, so it stores no more."""


def describe_days(stats: dict[str, Any], limits: StatsSettings) -> list[dict[str, Any]]:
    """Returns the days in order, each with the columns that changed the most on it."""
    categories = [name for name, column in stats["columns"].items() if "quantiles" not in column]
    days = []
    earlier_rows = 0
    for name, totals in stats["days"].items():
        columns = stats["daily"][name]["columns"]
        summary = {
            "name": name,
            "nulls": sum(column["nulls"] for column in columns.values()),
            "psi_limit": psi_limit(totals["rows"], earlier_rows, limits) if earlier_rows else None,
            "highest_psi": _highest(columns, list(columns), "psi"),
            "highest_unseen": _highest(columns, categories, "unseen"),
        }
        days.append(totals | summary)
        earlier_rows += totals["rows"]
    return days


def daily_metrics(stats: dict[str, Any]) -> dict[str, list[list[float | None]]]:
    """Returns a matrix for each metric, with a row for each column and an entry for each day."""
    days = [day["columns"] for day in stats["daily"].values()]
    names = list(stats["columns"])
    matrices = {"nulls": [[day[name]["nulls"] for day in days] for name in names]}
    for metric, decimals in DECIMALS.items():
        matrices[metric] = [[_round(day[name][metric], decimals) for day in days] for name in names]
    return matrices


def _highest(columns: dict[str, Any], names: list[str], metric: str) -> dict[str, Any] | None:
    """Returns which of the named columns has the highest value of a metric, and that value."""
    measured = [name for name in names if columns[name][metric] is not None]
    if not measured:
        return None
    name = max(measured, key=lambda name: columns[name][metric])
    return {"column": name, "value": columns[name][metric]}


def _round(value: float | None, decimals: int) -> float | None:
    """Rounds a value, but never to exactly 0 or 1, which would claim "none" or "all"."""
    if value is None:
        return None
    rounded = round(value, decimals)
    if rounded != value and rounded in (0, 1):
        nudge = 10.0 ** -(decimals + 1)
        return rounded + nudge if value > rounded else rounded - nudge
    return rounded
