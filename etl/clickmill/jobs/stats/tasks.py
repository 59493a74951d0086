"""The task that computes the statistics of one column."""

from collections.abc import Sequence

from clickmill.jobs.stats.columns import describe_column
from clickmill.jobs.stats.days import DayColumnInfo
from clickmill.workspace.journal import TaskResult


def describe(
    column: str, days: Sequence[DayColumnInfo], *, fractional: bool, is_dense: bool
) -> TaskResult:
    """Returns a task result whose details are the column's `ColumnStats`. It writes no file."""
    return TaskResult(
        details=describe_column(column, days, fractional=fractional, is_dense=is_dense)
    )
