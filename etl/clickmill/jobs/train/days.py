"""Splits the prepared days into training, validation and test days."""

from collections.abc import Collection, Sequence

from clickmill.errors import UsageError
from clickmill.jobs.holdout.split import TrainValidationSplit, days_for_testing
from clickmill.jobs.train.options import TrainOptions
from clickmill.prepared.splits import RandomSplit
from clickmill.prepared.table import ParquetTable
from clickmill.sources.discovery.names import select_days
from clickmill.units import format_names


def split_days(
    table: ParquetTable, options: TrainOptions, parent_days: Collection[str], seed: int
) -> tuple[TrainValidationSplit, list[str]]:
    """Returns the train/validation split, and the days that have validation rows.

    Without --train-days, every day trains that is not a validation or test day. A continued model
    skips `parent_days`, which it has already been trained on, unless that would leave no day.
    """
    rows_by_day = table.rows_by_day
    all_days = list(rows_by_day)
    valid_days = []
    if options.valid_days is not None:
        valid_days = select_days(options.valid_days, all_days)
    test_days = [day for day in days_for_testing(all_days) if day not in valid_days]
    if options.train_days is not None:
        train_days = select_days(options.train_days, all_days)
    else:
        other_days = [day for day in all_days if day not in valid_days and day not in test_days]
        new_days = [day for day in other_days if day not in parent_days]
        train_days = new_days or other_days
    _check_train_days(train_days, valid_days, test_days, all_days)

    random_split = None
    if options.fractions:
        row_count = sum(rows_by_day[day] for day in train_days)
        random_split = _split_at_random(row_count, options, seed)
        valid_days = train_days
    used_days = [day for day in all_days if day in train_days or day in valid_days]
    held_out_days = valid_days + [day for day in test_days if day not in train_days]
    return TrainValidationSplit(used_days, train_days, held_out_days, random_split), valid_days


def _check_train_days(
    train_days: Sequence[str],
    valid_days: Sequence[str],
    test_days: Sequence[str],
    all_days: Sequence[str],
) -> None:
    for day in train_days:
        if day in valid_days:
            raise UsageError(
                f"{day} is among both --train-days and --valid-days. Leave it out of one of them."
            )
    if not train_days:
        remedy = "Prepare more days, or use --valid-fraction."
        if test_days:
            remedy += f" {test_days[0]} trains only if --train-days names it."
        raise UsageError(
            f"No day is left to train on. The prepared days are {format_names(all_days)}.\n{remedy}"
        )


def _split_at_random(row_count: int, options: TrainOptions, seed: int) -> RandomSplit:
    assert options.fractions
    split = RandomSplit.from_fractions(options.fractions, row_count, seed)
    if min(split.sizes) >= 1:
        return split
    if options.split:
        raise UsageError(
            f"With {row_count:,} rows, --split {options.split} leaves a part without rows. "
            "Choose other shares."
        )
    raise UsageError(
        f"--valid-fraction {options.valid_fraction} leaves training or validation without rows. "
        "Choose another fraction."
    )
