"""Selects the training, holdout and validation rows of a run, and builds its training plan."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from clickmill.errors import DataError
from clickmill.jobs.holdout.overlap import refuse_overlap
from clickmill.jobs.holdout.refit import FittedRows, Refit
from clickmill.jobs.holdout.split import table_of_days
from clickmill.jobs.session import Session
from clickmill.jobs.train.graph_vectors import write_first_rows
from clickmill.jobs.train.negatives import calibration_rows, drop_negatives
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.row_order import count_clicks, write_sample, write_shuffled_copy
from clickmill.jobs.train.rows import hold_out, sample_rows, select_rows
from clickmill.jobs.train.spec import RunSpec
from clickmill.models.settings import MAX_HOLDOUT_ROWS
from clickmill.models.shape import ModelInputs, ModelShape
from clickmill.storage.documents import digest
from clickmill.training.loader import EpochPartition, host_batches
from clickmill.training.plan import HOLDOUT_FILE, TrainingPlan
from clickmill.training.row_selection import NegativeSampling, RowSelection
from clickmill.workspace.work_directory import WorkDirectory

MLPERF_PRESETS = "mlperf-dlrm", "mlperf-dcnv2"
"""MLPerf validates on the first half of a day, so with these, --valid-rows takes the first rows."""

WEIGHT_BATCH_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The rows of a run, as prepared by the transform that the model will use."""

    fitted: FittedRows
    shape: ModelShape
    """The model's shape, which depends on the transform's vocabularies."""
    training: RowSelection
    """The rows of the training split. They still include the holdout."""
    validation: RowSelection
    transform_saw_validation: bool
    key: str
    """A digest of everything that a checkpoint depends on. It survives moving the workspace."""
    experiment: str
    """A digest of the same, but without the seed."""


def provide_rows(session: Session[TrainOptions], spec: RunSpec, refit: Refit) -> FittedRows:
    """Returns the run's days. If they need another transform, they are prepared again first."""
    train_days = spec.split.train_days
    if refit.is_needed:
        # This raises early if the largest file does not fit in memory.
        session.runtime.capacity(max(file.rows for file in spec.prepared.table.files))
    all_trained_days = {
        *train_days,
        *spec.parent_days,
        *(spec.vectors.days if spec.vectors else ()),
    }
    refuse_overlap(session, spec.prepared, spec.prepared_days, all_trained_days, spec.valid_days)
    return refit.provide_rows("train")


def select_data(
    options: TrainOptions, spec: RunSpec, refit: Refit, fitted: FittedRows
) -> TrainingData:
    """Returns the rows of one seed's run."""
    train_days = spec.split.train_days
    table = fitted.prepared.table
    if spec.split.random_split:
        training, validation, *_ = select_rows(table, train_days, spec.split.random_split)
    else:
        [training] = select_rows(table, train_days)
        [validation] = select_rows(table, spec.valid_days)
    validation = _limit_validation(validation, options, spec.split_seed)
    trained_row_count = training.row_count - (spec.settings.holdout_rows or 0)

    day_keys = [fitted.prepared.day_keys[day] for day in (*train_days, *spec.valid_days)]
    parent_identity = spec.parent.identity if spec.parent else None
    if spec.vectors:  # They take the place of a parent, as what the weights start from.
        parent_identity = digest(spec.vectors.fingerprint, spec.vectors.columns)
    rows = day_keys, [trained_row_count, validation.row_count], parent_identity
    variant = spec.split_seed, spec.split.random_split, spec.excluded, spec.negative_rate
    # An interrupted run of the earlier release is found by a key that lacks `variant`.
    has_test_part = len(options.fractions or ()) > 2
    is_plain = spec.split_seed == spec.settings.seed and spec.negative_rate == 1
    is_plain = is_plain and not spec.excluded and not has_test_part
    inputs = ModelInputs.from_transform(fitted.prepared.fit, spec.excluded)
    # The strategy changes the result, but is not in the key, so that any can resume a checkpoint.
    strategy = (
        [options.strategy, options.bsp, options.cache_settings] if options.uses_servers else []
    )
    return TrainingData(
        fitted=fitted,
        shape=ModelShape(inputs, spec.settings),
        training=training,
        validation=validation,
        transform_saw_validation=_transform_saw_validation(spec, refit),
        key=digest(spec.settings, *rows, *([] if is_plain else [variant])),
        experiment=digest(
            msgspec.structs.replace(spec.settings, seed=0), *rows, variant, *strategy
        ),
    )


def build_plan(
    session: Session[TrainOptions],
    work_dir: WorkDirectory,
    spec: RunSpec,
    data: TrainingData,
    run_folder: Path,
) -> TrainingPlan:
    """Returns the plan for the ranks.

    This shuffles the training rows on disk if they need it, and writes the rows for the learning
    curve to `run_folder`. Those are the holdout, or else a sample of the validation rows.
    """
    seed = spec.settings.seed
    columns = data.fitted.prepared.columns
    table = table_of_days(data.fitted.prepared.table, spec.split.train_days)
    click_counts = count_clicks(session, table, spec.split.random_split, data.shape.inputs)
    training = data.training
    if click_counts.needs_shuffling:
        training = write_shuffled_copy(
            session, work_dir, data.key, table, columns, spec.split.random_split, seed
        )
    holdout_rows = spec.settings.holdout_rows or 0
    label = table.schema.label
    shape, click_rate = data.shape, click_counts.smoothed_click_rate
    all_rows, dropped = training, None
    if spec.negative_rate < 1:
        sampling = NegativeSampling(spec.negative_rate, seed)
        training, dropped = drop_negatives(session, training, label, sampling, holdout_rows)
    training, holdout = hold_out(training, holdout_rows, seed)
    stops_early = holdout.row_count > 0
    curve_rows = holdout if stops_early else sample_rows(data.validation, MAX_HOLDOUT_ROWS, seed)
    curve_rows = write_sample(session, curve_rows, columns, label, run_folder / HOLDOUT_FILE)
    if spec.vectors:
        transform = data.fitted.transform_folder, data.fitted.prepared.fit
        write_first_rows(session, spec.vectors, shape, transform, run_folder)
    calibration = []
    if dropped:
        kept_sample = curve_rows if stops_early else sample_rows(training, MAX_HOLDOUT_ROWS, seed)
        calibration = calibration_rows(kept_sample, dropped, seed)
    if shape.inputs.schema.weight:
        weighed_rows = all_rows if dropped else training
        mean_weight, click_rate = _weighted_means(weighed_rows, shape.inputs, seed)
        shape = replace(shape, inputs=replace(shape.inputs, weight_scale=1 / mean_weight))
    return TrainingPlan(
        shape=shape,
        training=training,
        holdout=curve_rows,
        calibration=calibration,
        stops_early=stops_early,
        validation=data.validation,
        click_rate=click_rate,
        parent=str(spec.parent.folder) if spec.parent else None,
        checkpoint_seconds=session.options.checkpoint_seconds,
    )


def _weighted_means(training: RowSelection, inputs: ModelInputs, seed: int) -> tuple[float, float]:
    """Returns the mean weight and the weighted click rate of a sample of the training rows."""
    sample = sample_rows(training, MAX_HOLDOUT_ROWS, seed)
    total = clicks = 0.0
    for batch in host_batches(sample, inputs, WEIGHT_BATCH_ROWS, EpochPartition()):
        assert batch.weights is not None
        total += float(batch.weights.sum(dtype="float64"))
        clicks += float((batch.weights * batch.labels).sum(dtype="float64"))
    if not total:
        raise DataError(
            f"The weight {inputs.schema.weight} is 0 in the training rows, so nothing could be "
            "learned.\nCorrect it, or leave it out of the schema."
        )
    mean = total / sample.row_count
    return mean, (clicks + mean) / (total + 2 * mean)


def _limit_validation(validation: RowSelection, options: TrainOptions, seed: int) -> RowSelection:
    """Returns at most --valid-rows of the validation rows."""
    row_count = options.valid_rows or validation.row_count
    if options.preset in MLPERF_PRESETS:
        return validation.between(0, row_count)
    return sample_rows(validation, row_count, seed)


def _transform_saw_validation(spec: RunSpec, refit: Refit) -> bool:
    if spec.parent:
        return spec.parent_transform_saw_validation
    if refit.fits_again:
        return False  # The new fit uses only the training rows.
    return any(day in spec.valid_days for day in refit.seen_days)
