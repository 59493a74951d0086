"""Opens the model that `train --from` continues, and checks that its validation rows are new.

That model is called the parent.
"""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.models.stored import Model, read_metrics
from clickmill.models.versions import find_model
from clickmill.prepared.splits import RandomSplit
from clickmill.schema import Schema
from clickmill.transform.metadata import check_files
from clickmill.units import format_names
from clickmill.workspace.layout import TRANSFORM

_REMEDY = "Validate on a day that is new to it, with --valid-days, or train a new model."


def open_parent(models_folder: Path, reference: str) -> Model:
    """Returns the model version that --from names, after verifying its weights and transform."""
    parent = find_model(models_folder, reference).check()
    transform = parent.transform_metadata
    check_files(parent.folder / TRANSFORM, transform, list(transform.files))
    return parent


def check_has_features(parent: Model, schema: Schema) -> None:
    """Raises a DataError if the workspace's schema lacks a feature of the parent's transform."""
    features = parent.transform_metadata.schema.features
    if absent := [name for name in features if name not in schema.features]:
        raise DataError(
            f"The model in {parent.folder} needs {format_names(absent)}, which the workspace's "
            "schema does not have.\nPut that back in the schema, or train a new model."
        )


def check_validation_is_new(
    parent: Model,
    prepared_days: PreparedDayCounts,
    trained: set[str],
    valid_days: Sequence[str],
    random_split: RandomSplit | None,
    *,
    allow_fitted: bool,
) -> bool:
    """Raises a DataError if the parent was trained, or its transform fitted, on held-out rows.

    `trained` are the days that it trained on. With `allow_fitted`, the transform may have been
    fitted on the held-out rows. Returns whether it was.
    """
    trained_on = [day for day in valid_days if day in trained]
    fitted_on = [day for day in valid_days if day in _fitted_days(parent, prepared_days, trained)]
    if random_split and trained_on == list(valid_days):
        metrics = read_metrics(parent.folder)
        is_same_split = metrics.valid_days == trained_on and _held_out_alike(parent, random_split)
        if is_same_split and not metrics.model_saw_validation:
            # The random split selects only rows that were held out from the parent.
            trained_on = []
            if not metrics.transform_saw_validation:
                fitted_on = []
    if trained_on:
        raise DataError(
            f"The model in {parent.folder} has learned from {format_names(trained_on)}, so it "
            f"cannot be evaluated on those rows.\n{_REMEDY}"
        )
    if fitted_on and not allow_fitted:
        raise DataError(
            f"The Transform of the model in {parent.folder} was fitted on "
            f"{format_names(fitted_on)}, so the model cannot be evaluated on those rows.\n{_REMEDY}"
        )
    return bool(fitted_on)


def split_seed_of(parent: Model) -> int:
    """Returns the seed of the parent's split. A version that records none used its own seed."""
    split = read_metrics(parent.folder).split
    return split.seed if split else parent.metadata.settings.seed


def _held_out_alike(parent: Model, split: RandomSplit) -> bool:
    """Returns whether a split of the parent's days has its validation rows, and any test rows."""
    metrics = read_metrics(parent.folder)
    if split.seed != split_seed_of(parent) or not metrics.valid_fraction:
        return False
    if metrics.split:
        sizes = metrics.split.sizes
        return sum(sizes) == sum(split.sizes) and sizes[1 : len(split.sizes)] == split.sizes[1:]
    return split.sizes[1:] == [round(Fraction(str(metrics.valid_fraction)) * sum(split.sizes))]


def _fitted_days(parent: Model, prepared_days: PreparedDayCounts, trained: set[str]) -> set[str]:
    """Returns the prepared days that the parent's transform was fitted on.

    A transform records its days only by name. The model also records the content of its training
    days, which shows whether one of those names has since been given to other rows.
    """
    if not parent.transform_metadata.has_learned:
        return set()
    reused_names = set(parent.metadata.days.values()) - trained
    return prepared_days.with_copies(set(parent.transform_metadata.fit_days) - reused_names)
