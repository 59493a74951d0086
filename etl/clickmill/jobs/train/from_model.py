"""Checks that a model which `train --from` continues has not met its validation rows before."""

from collections.abc import Sequence

from clickmill.errors import DataError
from clickmill.jobs.holdout.split import PreparedDays
from clickmill.models.stored import Model, read_metrics
from clickmill.units import format_names

_REMEDY = "Validate on a day that is new to it, with --valid-days, or train a new model."


def learned_days(parent: Model, known: PreparedDays) -> set[str]:
    """Returns the prepared days that the model has learned from, under any name."""
    return known.with_copies(
        [n for n, day in known.counted.items() if day.key in parent.metadata.days]
    )


def fitted_days(parent: Model, known: PreparedDays) -> set[str]:
    """Returns the prepared days that the model's Transform was fitted on.

    A Transform knows its days only by name. The model also knows the content of those that it has
    learned from, which tells whether a name has since been given to other rows.
    """
    learned = learned_days(parent, known)
    reused_names = {*parent.metadata.days.values()} - learned
    return (
        known.with_copies({*parent.transform_metadata.fit_days} - reused_names)
        if parent.transform_metadata.has_learned
        else set()
    )


def check_validation_is_new(
    parent: Model,
    known: PreparedDays,
    valid_days: Sequence[str],
    fraction: float | None,
    seed: int,
    *,
    may_be_fitted: bool,
) -> bool:
    """Refuses validation rows that the model or its Transform has seen.

    With `may_be_fitted`, the Transform may have seen them, and the result tells whether it has.
    """
    learned = [day for day in valid_days if day in learned_days(parent, known)]
    fitted = [day for day in valid_days if day in fitted_days(parent, known)]
    if fraction and learned == list(valid_days):
        before = read_metrics(parent.folder)
        draw = before.valid_fraction, before.valid_days, parent.metadata.settings.seed
        if draw == (fraction, learned, seed) and not before.model_saw_validation:
            # The same rows are drawn again, and they were held out then too.
            learned, fitted = [], fitted if before.transform_saw_validation else []
    if learned:
        raise DataError(
            f"The model in {parent.folder} has learned from {format_names(learned)}, so those rows "
            f"cannot judge it.\n{_REMEDY}"
        )
    if fitted and not may_be_fitted:
        raise DataError(
            f"The Transform of the model in {parent.folder} was fitted on {format_names(fitted)}, "
            f"so those rows cannot judge it.\n{_REMEDY}"
        )
    return bool(fitted)
