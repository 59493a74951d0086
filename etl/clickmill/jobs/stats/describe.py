"""Computes the statistics that depend only on the days, and not on any setting."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from clickmill.backends.steps import ListTotals
from clickmill.counts.cross_products import read_cross_products
from clickmill.jobs.scan.count import counts_files_of
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.jobs.stats import tasks
from clickmill.jobs.stats.columns import ColumnStats
from clickmill.jobs.stats.correlations import correlations, missing_groups
from clickmill.jobs.stats.days import DayColumnInfo
from clickmill.jobs.stats.document import FORMAT, DailyStats, DayTotals
from clickmill.storage.documents import digest
from clickmill.workspace.layout import STATS_CACHE
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.work_directory import WorkDirectory


def compute_statistics(
    session: Session, work_dir: WorkDirectory, states: Sequence[DayState], key: str
) -> dict[str, Any]:
    """Returns the body of stats.json, plus the "frequencies" from which vocabularies are sized.

    The days must all be counted, and `key` is their digest.
    """
    schema = session.workspace.manifest.schema
    days = [state.counted for state in states]
    files_by_day = [counts_files_of(session, [state]) for state in states]
    totals = _totals(days)
    is_normalized = days[0].fractional
    columns = _describe_columns(session, work_dir, days, files_by_day, key)
    cross_products = read_cross_products((path for paths in files_by_day for path in paths), schema)

    document: dict[str, Any] = {"format": FORMAT, "synthetic": days[0].synthetic}
    if is_normalized:
        document["normalized"] = True
    document |= {
        "partial_days": [day.name for day in days if day.partial],
        "rejected_rows": sum(day.rejected for day in days),
        "rows": totals.rows,
        "clicks": totals.clicks,
        "days": {day.name: _totals([day]) for day in days},
        "columns": {name: columns[name].entry for name in schema.features},
        "daily": {
            day.name: DailyStats(
                click_rate=day.clicks / day.rows if day.labelled else None,
                columns={name: columns[name].daily[index] for name in schema.features},
            )
            for index, day in enumerate(days)
        },
        "correlations": None,
        "missing_together": None,
        "frequencies": [columns[name].frequencies for name in schema.categorical],
    }
    for name in schema.lists:
        lists = ListTotals.total([day.lists[name] for day in days])
        document["columns"][name] |= {
            "items": lists.cells - lists.empty,
            "empty_lists": lists.empty,
            "max_length": lists.longest,
        }
    if cross_products.rows == totals.rows:  # Some counts may have been stored without them.
        document["missing_together"] = missing_groups(cross_products, schema)
        if not is_normalized and schema.dense:
            document["correlations"] = correlations(cross_products, schema)
    return document


def _describe_columns(
    session: Session,
    work_dir: WorkDirectory,
    days: Sequence[CountedDay],
    files_by_day: Sequence[Sequence[Path]],
    key: str,
) -> dict[str, ColumnStats]:
    """Has the workers describe each column, and returns the results by column name."""
    schema = session.workspace.manifest.schema
    calls = {}
    for name in *schema.categorical, *schema.dense:  # The slowest columns start first.
        day_infos = [
            _day_info(day, paths, name) for day, paths in zip(days, files_by_day, strict=True)
        ]
        calls[name] = partial(
            tasks.describe,
            name,
            day_infos,
            fractional=days[0].fractional,
            is_dense=name in schema.dense,
        )
    task_result = session.perform_by_column(
        work_dir, "describe", _totals(days).rows, calls, digest(key, STATS_CACHE)
    )
    return msgspec.convert(task_result.details, dict[str, ColumnStats])


def _day_info(day: CountedDay, paths: Sequence[Path], column: str) -> DayColumnInfo:
    """Returns a column's totals. In a column of lists, each item counts as a row."""
    rows, clicks = day.rows, day.clicks
    if totals := day.lists.get(column):
        rows, clicks = totals.cells, totals.clicks
    return DayColumnInfo(paths, rows, clicks if day.labelled else None, day.nulls[column])


def _totals(days: Sequence[CountedDay]) -> DayTotals:
    clicks = [day.clicks for day in days if day.labelled]
    return DayTotals(sum(day.rows for day in days), sum(clicks) if clicks else None)
