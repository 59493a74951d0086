"""Turns a finished training run into a new version of the model in models/."""

from dataclasses import replace
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.holdout.learned_days import describe_days
from clickmill.jobs.session import Session
from clickmill.jobs.train.data import TrainingData
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.spec import RunSpec
from clickmill.jobs.trainers.checkpoints import delete_run
from clickmill.models import stored
from clickmill.models.publishing import publish_version, staged_version, write_metrics
from clickmill.models.states import list_versions, locked, read_states
from clickmill.models.stored import (
    EMBEDDINGS_FILE,
    NETWORK_FILE,
    Model,
    ModelMetadata,
    SplitDay,
    StoredSplit,
    TrainingMetrics,
)
from clickmill.models.versions import intact_active_versions
from clickmill.training.plan import TrainingState, read_plan, read_state
from clickmill.workspace.layout import MODELS


def publish_run(
    session: Session[TrainOptions],
    spec: RunSpec,
    data: TrainingData,
    run_folder: Path,
    backend: str,
) -> Path:
    """Publishes the run's best weights, deletes the run, and returns the version's folder.

    The comparison with the live version comes first, so a stop during it loses no training.
    """
    session.workspace.check_lease()
    state = read_state(run_folder)
    assert state.best
    transform = data.fitted.transform_folder, data.fitted.prepared.fit
    metrics = _metrics(session.options, spec, data, run_folder, state, backend)
    assert metrics.split
    # The model has also learned from the days of a graph whose vectors it started from.
    learned_days = [
        *(spec.vectors.file.origin.days if spec.vectors else ()),
        *metrics.split.train_days,
    ]
    raw_keys = [day.raw_key for day in learned_days if day.raw_key]
    parent = spec.parent.metadata if spec.parent else None
    metadata = ModelMetadata(
        format=stored.FORMAT if spec.excluded else 1,
        settings=spec.settings,
        transform=data.fitted.prepared.fit.fingerprint,
        suited=spec.auto_tuned,
        days=(parent.days if parent else {}) | {day.key: day.name for day in learned_days},
        raw_days=tuple(dict.fromkeys([*(parent.raw_days if parent else ()), *raw_keys])),
        synthetic=metrics.synthetic,
        files={name: state.best.files[name] for name in (NETWORK_FILE, EMBEDDINGS_FILE)},
        excluded=spec.excluded,
    )
    model_folder = session.layout.root / MODELS / spec.name
    weights_folder = state.best.folder(run_folder)
    with staged_version(model_folder, metadata, weights_folder, transform, metrics) as staged:
        version = None
        while version is None:
            version = _gate_and_publish(session, spec, staged, metrics, model_folder)
    delete_run(run_folder)
    return version


def find_published(model_folder: Path, run_key: str, experiment: str = "") -> Path | None:
    """Returns the newest intact version that the run with this key has published, if any.

    With `experiment`, the version must also belong to that.
    """
    for number in reversed(list_versions(model_folder)):
        folder = model_folder / str(number)
        try:
            metrics = stored.read_metrics(folder)
            if metrics.run == run_key and experiment in ("", metrics.experiment):
                return Model(folder).check().folder
        except (WorkspaceError, OSError):
            continue
    return None


def _gate_and_publish(
    session: Session[TrainOptions],
    spec: RunSpec,
    staged: Model,
    metrics: TrainingMetrics,
    model_folder: Path,
) -> Path | None:
    """Publishes the version, or returns None if another went live while the two were compared."""
    options = session.options
    compared = read_states(model_folder)
    is_gated = not options.makes_candidates and not options.force_live
    live = next(intact_active_versions(model_folder, compared), None) if is_gated else None
    gate = None
    if live:
        from clickmill.jobs.train.gate import judge

        gate = judge(session, spec, staged.check(), live, metrics.rows)
    write_metrics(staged.folder, replace(metrics, gate=gate))
    session.workspace.check_lease()
    with locked(model_folder) as states:
        if is_gated and states.live != compared.live:
            return None
        as_candidate = options.makes_candidates or (gate is not None and not gate.passed)
        return publish_version(staged, model_folder, states, as_candidate=as_candidate)


def _metrics(
    options: TrainOptions,
    spec: RunSpec,
    data: TrainingData,
    run_folder: Path,
    state: TrainingState,
    backend: str,
) -> TrainingMetrics:
    assert state.metrics
    return TrainingMetrics(
        **state.metrics,
        curve_rows="holdout" if spec.settings.holdout_rows else "validation",
        model=spec.settings.model,
        backend=backend,
        train_rows=read_plan(run_folder).training.row_count,
        train_days=spec.split.train_days,
        valid_days=spec.valid_days,
        valid_fraction=float(options.fractions[1]) if options.fractions else None,
        transform_saw_validation=data.transform_saw_validation,
        model_saw_validation=False,
        synthetic=spec.prepared.table.synthetic,
        split=_stored_split(spec),
        negative_rate=spec.negative_rate,
        run=data.key,
        experiment=data.experiment,
    )


def _stored_split(spec: RunSpec) -> StoredSplit:
    split = spec.split
    days = describe_days(spec.prepared, spec.prepared_days)

    def described(names: list[str]) -> list[SplitDay]:
        return [days[name] for name in names]

    return StoredSplit(
        train_days=described(split.train_days),
        valid_days=[] if split.random_split else described(spec.valid_days),
        test_days=described([day for day in split.held_out_days if day not in spec.valid_days]),
        sizes=split.random_split.sizes if split.random_split else [],
        seed=spec.split_seed,
    )
