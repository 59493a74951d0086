"""Turns --split and --valid-days into a split of the prepared rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import UNSET

from clickmill.errors import UsageError
from clickmill.jobs.export.formats import FORMATS
from clickmill.jobs.export.options import ExportSettings
from clickmill.jobs.holdout.split import TrainValidationSplit, days_for_testing
from clickmill.prepared import splits
from clickmill.sources.discovery.names import select_days
from clickmill.units import format_count

UNSPLIT = ""
"""The name of the only split of an export that is not split. Its files get no subfolder."""


@dataclass(frozen=True)
class ExportSplit:
    """The way in which an export splits its rows."""

    name: str
    """The value of --split, or its default."""
    row_split: splits.Split
    """This assigns each row to a split. --shuffle applies only to the first split."""
    sizes: dict[str, int]
    """The number of rows in each split that the files show, by the split's name."""
    holdout: TrainValidationSplit
    """The order of the days, and which of their rows a transform may be fitted on."""


@dataclass(frozen=True)
class _DayRoles:
    """The days of an export, once the test days have been set apart."""

    rows_by_day: dict[str, int]
    """The number of rows in each day that is not a test day."""
    rows_by_test_day: dict[str, int]
    valid_days: list[str]
    """The --valid-days, or else the last day that is not a test day."""


def choose_split(rows_by_day: Mapping[str, int], settings: ExportSettings) -> ExportSplit:
    """Returns the split that the settings ask for, or raises an error if a split would be empty."""
    name = _split_name(settings)
    if name == splits.NONE and settings.format != "torchrec":
        return ExportSplit(
            name,
            splits.split_by_day(rows_by_day, []),
            {UNSPLIT: sum(rows_by_day.values())},
            TrainValidationSplit(list(rows_by_day), list(rows_by_day), []),
        )
    days = _assign_days(rows_by_day, settings.valid_days)
    if name == splits.NONE:
        return _torchrec_split(days)
    seed = settings.seed if settings.split_seed is UNSET else settings.split_seed
    return _train_validation_split(name, days, seed)


def _split_name(settings: ExportSettings) -> str:
    if not settings.valid_days:
        return settings.split or FORMATS[settings.format].default_split
    if settings.split and settings.split != splits.BY_DAY:
        raise UsageError(
            f"--valid-days is for --split day, not {settings.split}. Leave one of them out."
        )
    return splits.BY_DAY


def _assign_days(rows_by_day: Mapping[str, int], valid_selection: str | None) -> _DayRoles:
    names = list(rows_by_day)
    valid_days = select_days(valid_selection, names) if valid_selection else []
    test_days = {day: rows_by_day[day] for day in days_for_testing(names) if day not in valid_days}
    other_days = {day: rows for day, rows in rows_by_day.items() if day not in test_days}
    return _DayRoles(other_days, test_days, valid_days or list(other_days)[-1:])


def _torchrec_split(days: _DayRoles) -> ExportSplit:
    """Holds out the last of several days, which TorchRec evaluates on.

    The files do not show this split, but the day must stay out of the shuffle.
    """
    held_out_days = list(days.rows_by_test_day)
    if len(days.rows_by_day) > 1:
        held_out_days = [*days.valid_days, *held_out_days]
    train_days = [day for day in days.rows_by_day if day not in held_out_days]
    all_days = days.rows_by_day | days.rows_by_test_day
    return ExportSplit(
        splits.NONE,
        splits.split_by_day(all_days, held_out_days),
        {UNSPLIT: sum(all_days.values())},
        TrainValidationSplit(list(all_days), train_days, held_out_days),
    )


def _train_validation_split(name: str, days: _DayRoles, seed: int) -> ExportSplit:
    """Splits at random, by halves or by day, and adds the test days to the test split."""
    row_split: splits.Split
    random_split = None
    valid_days = days.valid_days
    train_days = [day for day in days.rows_by_day if day not in valid_days]
    if fractions := splits.parse_fractions(name):
        row_count = sum(days.rows_by_day.values())
        row_split = random_split = splits.RandomSplit.from_fractions(fractions, row_count, seed)
        train_days = valid_days = list(days.rows_by_day)
    elif name == splits.HALVES:
        row_split = splits.split_last_day(days.rows_by_day)
    else:
        row_split = splits.split_by_day(days.rows_by_day, valid_days)

    test_days = list(days.rows_by_test_day)
    if test_days:
        row_split = splits.WithTestDays(row_split, sum(days.rows_by_test_day.values()))

    sizes = dict(zip(splits.SPLIT_NAMES, row_split.sizes, strict=False))
    for split, size in sizes.items():
        if size <= 0:
            raise _empty_split_error(name, split, days, is_random=random_split is not None)

    all_days = [*days.rows_by_day, *test_days]
    holdout = TrainValidationSplit(all_days, train_days, [*valid_days, *test_days], random_split)
    return ExportSplit(name, row_split, sizes, holdout)


def _empty_split_error(name: str, split: str, days: _DayRoles, *, is_random: bool) -> UsageError:
    if is_random:
        remedy = "Prepare more rows."
    else:
        remedy = "Prepare more days, or use --split 8:1:1."
        if days.rows_by_test_day:
            test_day = next(iter(days.rows_by_test_day))
            remedy += f" {test_day} goes to the test split, unless --valid-days names it."
    row_count = format_count(sum(days.rows_by_day.values()), "row")
    day_count = format_count(len(days.rows_by_day), "day")
    return UsageError(
        f"With {row_count} in {day_count}, --split {name} leaves none for {split}.\n{remedy}"
    )
