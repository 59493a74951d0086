"""Turns a finished training run into a new version of the model in models/."""

from pathlib import Path

from clickmill.jobs.session import Session
from clickmill.jobs.train.checkpoints import delete_run
from clickmill.jobs.train.data import TrainingData
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.spec import RunSpec
from clickmill.models import stored
from clickmill.models.publishing import publish_version
from clickmill.models.stored import EMBEDDINGS_FILE, NETWORK_FILE, ModelMetadata, TrainingMetrics
from clickmill.training.plan import read_state
from clickmill.workspace.layout import MODELS


def publish_run(
    session: Session[TrainOptions],
    spec: RunSpec,
    data: TrainingData,
    run_folder: Path,
    backend: str,
) -> tuple[Path, TrainingMetrics]:
    """Publishes the run's best weights, deletes the run, and returns the version and metrics."""
    session.workspace.check_lease()
    state = read_state(run_folder)
    assert state.best
    assert state.metrics
    transform_metadata = data.fitted.prepared.fit
    synthetic = spec.prepared.table.synthetic
    metrics = TrainingMetrics(
        **state.metrics,
        curve_rows="holdout" if spec.settings.holdout_rows else "validation",
        model=spec.settings.model,
        backend=backend,
        train_rows=data.trained_row_count,
        train_days=spec.split.train_days,
        valid_days=spec.valid_days,
        valid_fraction=session.options.valid_fraction,
        transform_saw_validation=data.transform_saw_validation,
        model_saw_validation=False,
        synthetic=synthetic,
    )
    metadata = ModelMetadata(
        format=stored.FORMAT,
        settings=spec.settings,
        transform=transform_metadata.fingerprint,
        suited=spec.auto_tuned,
        days=_trained_days_by_content(spec),
        synthetic=synthetic,
        files={name: state.best.files[name] for name in (NETWORK_FILE, EMBEDDINGS_FILE)},
    )
    version = publish_version(
        session.layout.root / MODELS / spec.name,
        metadata,
        state.best.folder(run_folder),
        (data.fitted.transform_folder, transform_metadata),
        metrics,
    )
    delete_run(run_folder)
    return version, metrics


def _trained_days_by_content(spec: RunSpec) -> dict[str, str]:
    """Returns the names of the days that the model and its ancestors trained on, by content key."""
    days = dict(spec.parent.metadata.days) if spec.parent else {}
    for name in spec.split.train_days:
        counted = spec.prepared_days.counted.get(name)
        content_key = counted.key if counted else name  # Without counts, the name has to do.
        days[content_key] = name
    return days
