"""Resolves the options of `train`, and makes every check that does not need to read rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from clickmill.errors import UsageError
from clickmill.jobs.holdout.learned_days import changed_days, changed_days_warning, trained_days
from clickmill.jobs.holdout.refit import fits_on_validation
from clickmill.jobs.holdout.segments import open_segments, with_segments
from clickmill.jobs.holdout.split import PreparedDayCounts, TrainValidationSplit, table_of_days
from clickmill.jobs.prepared_rows import find_prepared_rows
from clickmill.jobs.session import Session
from clickmill.jobs.train.days import split_days
from clickmill.jobs.train.exclusion import excluded_columns
from clickmill.jobs.train.from_model import (
    check_has_features,
    check_validation_is_new,
    open_parent,
    split_seed_of,
)
from clickmill.jobs.train.graph_vectors import GraphVectors, open_vectors
from clickmill.jobs.train.negatives import expected_share
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.rows import require_labels
from clickmill.jobs.train.settings import auto_tune, merge_settings, names_to_auto_tune
from clickmill.models.settings import ModelSettings
from clickmill.models.shape import ModelInputs
from clickmill.models.stored import Model
from clickmill.models.versions import version_name
from clickmill.prepared.table import ParquetTable, PreparedRows
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.segments.stored import SavedClustering
from clickmill.units import format_names
from clickmill.workspace.layout import MODELS, TRANSFORM


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """The specification of a training run: which model to train, and on which days."""

    name: str
    """The model's name in models/."""
    settings: ModelSettings
    auto_tuned: list[str]
    """The names of the settings that were chosen automatically, from the number of rows."""
    prepared: PreparedRows
    """The workspace's prepared rows, before any refit of the transform."""
    prepared_days: PreparedDayCounts
    split: TrainValidationSplit
    split_seed: int
    """The seed that draws the validation and test rows."""
    valid_days: list[str]
    """The days with validation rows. With a random split, these are the training days."""
    parent: Model | None
    """The model that --from continues."""
    parent_days: set[str]
    """The prepared days that the parent has been trained on."""
    parent_transform_saw_validation: bool
    """Whether the parent's transform was fitted on validation rows, which some recipes allow."""
    vectors: GraphVectors | None
    """The vectors that --init-embeddings starts from."""
    segments: SavedClustering | None
    """The clustering whose column is to be added. A parent brings its own, in its transform."""
    excluded: tuple[str, ...]
    """The prepared columns that the model does not read."""
    negative_rate: float

    def with_seed(self, seed: int) -> "RunSpec":
        """Returns the same run on the same split, with another seed."""
        return replace(self, settings=msgspec.structs.replace(self.settings, seed=seed))

    @property
    def parent_transform(self) -> Path | None:
        """Returns the folder of the parent's transform, which a continued model has to keep."""
        return self.parent.folder / TRANSFORM if self.parent else None


def resolve_spec(session: Session[TrainOptions]) -> RunSpec:
    """Returns the run that the options ask for. Raises an error if that run is not possible."""
    options = session.options
    models_folder = session.layout.root / MODELS
    prepared = find_prepared_rows(session)
    require_labels(prepared)
    parent = None
    if options.from_model is not None:
        parent = open_parent(models_folder, options.from_model)
        check_has_features(parent, prepared.fit.schema)
    segments = open_segments(session.layout.root, options.segments, prepared.fit.schema)
    if parent and segments:
        if parent.transform_metadata.segments != segments.model:
            raise UsageError(
                f"--from keeps the features of {parent.folder}, and {segments.path} is not among "
                "them.\nLeave out --segments, or train a new model."
            )
        segments = None
    transform = parent.transform_metadata if parent else prepared.fit
    if segments:
        transform = with_segments(transform, segments)
    excluded = _excluded(options, transform, parent)
    inputs = ModelInputs.from_transform(transform, excluded)
    settings = merge_settings(options, parent)
    if settings.model == "dlrm" and len(inputs.sparse) == 1 and not inputs.dense:
        raise UsageError(
            "dlrm learns from pairs of features, and it would get only one.\nUse another --model."
        )

    prepared_days = PreparedDayCounts(session.workspace, prepared)
    parent_days = trained_days(parent, prepared, prepared_days) if parent else set()
    split_seed = options.split_seed
    if split_seed is None:
        split_seed = split_seed_of(parent) if parent else 0
    split, valid_days = split_days(prepared.table, options, parent_days, split_seed)
    prepared_days.refuse_copies(split)
    parent_transform_saw_validation = False
    if parent:
        parent_transform_saw_validation = check_validation_is_new(
            parent,
            prepared_days,
            parent_days,
            valid_days,
            split.random_split,
            allow_fitted=fits_on_validation(session.workspace, parent.transform_metadata),
        )

    negative_rate = options.negative_rate or 1
    row_count = _training_row_count(prepared.table, split)
    if negative_rate < 1:
        share = expected_share(prepared_days, split.train_days, negative_rate)
        row_count = max(1, round(share * row_count))
    spec = RunSpec(
        name=options.name or _default_name(models_folder, parent, settings),
        settings=auto_tune(settings, row_count),
        auto_tuned=names_to_auto_tune(settings),
        prepared=prepared,
        prepared_days=prepared_days,
        split=split,
        split_seed=split_seed,
        valid_days=valid_days,
        parent=parent,
        parent_days=parent_days,
        parent_transform_saw_validation=parent_transform_saw_validation,
        vectors=open_vectors(
            session, prepared, prepared_days, split.held_out_days, inputs, settings
        ),
        segments=segments,
        excluded=excluded,
        negative_rate=negative_rate,
    )
    session.workspace.check_folders([f"{MODELS}/{spec.name}"])
    _log_day_choices(session, spec)
    return spec


def _excluded(
    options: TrainOptions, transform: TransformMetadata, parent: Model | None
) -> tuple[str, ...]:
    """Returns the columns to leave out. A continued model keeps those that it has."""
    excluded = excluded_columns(transform, options.exclude) if options.exclude else ()
    if parent and excluded not in ((), parent.metadata.excluded):
        raise UsageError(
            f"--from keeps the features of {parent.folder}, and --exclude names others.\n"
            "Leave out --exclude, or train a new model."
        )
    return parent.metadata.excluded if parent else excluded


def _default_name(models_folder: Path, parent: Model | None, settings: ModelSettings) -> str:
    """Returns the parent's name if it is in this workspace, and otherwise the architecture's."""
    if parent and parent.folder.parent.parent == models_folder:
        return parent.folder.parent.name
    return settings.model


def _training_row_count(table: ParquetTable, split: TrainValidationSplit) -> int:
    if split.random_split:
        return split.random_split.sizes[0]
    return table_of_days(table, split.train_days).rows


def _log_day_choices(session: Session[TrainOptions], spec: RunSpec) -> None:
    """Tells the user about choices of days and columns that they may not expect."""
    test_days = [day for day in spec.split.held_out_days if day not in spec.valid_days]
    if test_days and session.options.train_days is None:
        session.progress.info(
            f"{format_names(test_days)}: kept for testing. Only --train-days trains on such a day."
        )
    if spec.parent and (changed := changed_days(spec.parent, spec.valid_days, spec.parent_days)):
        session.progress.warn(changed_days_warning(version_name(spec.parent), changed))
    if spec.excluded:
        session.progress.info(f"The model leaves out {', '.join(spec.excluded)}.")
    clustered = set(spec.segments.day_keys.values()) if spec.segments else set()
    counted = spec.prepared_days.counted
    if seen := [day for day in spec.valid_days if day in counted and counted[day].key in clustered]:
        session.progress.info(
            f"The clusters of --segments were fitted on the features of {format_names(seen)} too, "
            "whose rows validate the model."
        )
    if spec.parent_days.issuperset(spec.split.train_days):
        session.progress.info(
            "No training day is new to the model, so it learns from the same ones again."
        )
