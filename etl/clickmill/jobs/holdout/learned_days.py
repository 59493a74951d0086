"""Finds the prepared days that a model has learned from, by their content and not their names."""

from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.models.stored import Model, SplitDay
from clickmill.prepared.table import PreparedRows
from clickmill.storage.documents import digest
from clickmill.units import format_names


def describe_days(prepared: PreparedRows, counts: PreparedDayCounts) -> dict[str, SplitDay]:
    """Returns the prepared days by name. Without its counts, a day's name has to do as key."""
    days = {}
    for name, rows in prepared.table.rows_by_day.items():
        counted = counts.counted.get(name)
        if counted:
            contents = [(each.size, each.checksum) for each in counted.contents]
            days[name] = SplitDay(name, counted.key, rows, digest(contents, counted.partitions))
        else:
            days[name] = SplitDay(name, name, rows)
    return days


def trained_days(model: Model, prepared: PreparedRows, counts: PreparedDayCounts) -> set[str]:
    """Returns the prepared days that a model or its ancestors trained on, and their copies."""
    metadata = model.metadata
    return counts.with_copies(
        [
            name
            for name, day in describe_days(prepared, counts).items()
            if day.key in metadata.days or day.raw_key in metadata.raw_days
        ]
    )


def changed_days(model: Model, names: list[str], trained: set[str]) -> list[str]:
    """Returns those of the days that have a training day's name, but not its content.

    Such a day may hold new rows under an old name, or the old rows with a few changes.
    """
    return [name for name in names if name in model.metadata.days.values() and name not in trained]


def changed_days_warning(model_name: str, days: list[str]) -> str:
    """Returns the warning about the result of `changed_days`."""
    return (
        f"{model_name} has learned from other or earlier files of the name {format_names(days)}. "
        "If they share rows with these, its figures are too good."
    )
