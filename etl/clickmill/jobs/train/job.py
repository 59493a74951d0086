"""`train` plans a run, lets the ranks train the model, and publishes it as a new version."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from clickmill.backends import GPU
from clickmill.errors import require_extra
from clickmill.jobs.command import Invocation
from clickmill.jobs.holdout.refit import Refit
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.session import Session
from clickmill.jobs.train.data import TrainingData, build_plan, provide_rows, select_data
from clickmill.jobs.train.new_version import find_published, publish_run
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.result import SeedRun, TrainResult
from clickmill.jobs.train.spec import RunSpec, resolve_spec
from clickmill.jobs.trainers import checkpoints
from clickmill.jobs.trainers.resources import check_checkpoint_space
from clickmill.jobs.trainers.strategies import Strategy, open_strategy
from clickmill.models.states import read_states
from clickmill.models.stored import Model, TrainingMetrics, read_metrics
from clickmill.runtime.backend_choice import ON_HOST_NOTE
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.storage import documents
from clickmill.storage.files import write_file
from clickmill.training.plan import PLAN_FILE, TrainingPlan, read_state
from clickmill.units import format_count
from clickmill.workspace.layout import MODELS
from clickmill.workspace.work_directory import WorkDirectory

JOB = "train"


def execute(invocation: Invocation[TrainOptions]) -> TrainResult:
    """Trains a model once for each seed, or resumes doing so, and publishes the new versions."""
    # A Dask client only hosts servers and trainers, so the job's own tasks do not use it.
    with open_session(replace(invocation, client=None)) as session:
        require_extra("train", "torch")
        spec = resolve_spec(session)
        with (
            session.job(JOB) as work_dir,
            _session_on_threads(session) as thread_session,
            open_strategy(session, invocation) as strategy,
        ):
            refit = Refit(
                thread_session,
                spec.prepared,
                spec.prepared_days,
                spec.split,
                spec.parent_transform,
                spec.segments,
            )
            fitted = provide_rows(thread_session, spec, refit)
            versions = []
            for seed in session.options.seeds or [spec.settings.seed]:
                seeded = spec.with_seed(seed)
                data = select_data(session.options, seeded, refit, fitted)
                version = _find_earlier_run(session, seeded, data)
                if version is None:
                    folder = _train(session, thread_session, work_dir, strategy, seeded, data)
                    backend = strategy.nodes[0].backend
                    version = publish_run(thread_session, seeded, data, folder, backend)
                versions.append(version)
            _record_fallbacks(session, strategy)
            refit.keep()
            refit.clear(JOB)
        _tidy_other_runs(session, spec.name)
        return _result(session, versions)


def _find_earlier_run(
    session: Session[TrainOptions], spec: RunSpec, data: TrainingData
) -> Path | None:
    """Returns the version that a stopped command has already published for this run, if any.

    Without --seeds, that is so only if it was stopped just before it deleted the run's folder.
    """
    folder = checkpoints.run_folder(session.layout, spec.name, data.key)
    is_finished = bool(read_state(folder).metrics)
    if not session.options.seeds and not is_finished:
        return None
    experiment = "" if is_finished else data.experiment
    version = find_published(session.layout.root / MODELS / spec.name, data.key, experiment)
    if version:
        session.progress.info(
            f"Seed {spec.settings.seed} was trained before, as {spec.name}/{version.name}."
        )
    return version


def _tidy_other_runs(session: Session, name: str) -> None:
    """Deletes the model's runs that were published, and names those that still take up space."""
    for key, folder in checkpoints.list_runs(session.layout, name).items():
        if find_published(session.layout.root / MODELS / name, key):
            checkpoints.delete_run(folder)
        else:
            session.progress.info(
                f"{folder} holds another unfinished run. It stays until you delete it."
            )


def _train(
    session: Session[TrainOptions],
    thread_session: Session[TrainOptions],
    work_dir: WorkDirectory,
    strategy: Strategy,
    spec: RunSpec,
    data: TrainingData,
) -> Path:
    """Completes one run, and returns its folder."""
    folder = checkpoints.run_folder(session.layout, spec.name, data.key)
    if not checkpoints.has_finished(folder, session.progress):
        strategy.check_memory(data.shape)
        check_checkpoint_space(data.shape, folder, stops_early=bool(spec.settings.holdout_rows))
        _run_plan(
            session, strategy, build_plan(thread_session, work_dir, spec, data, folder), folder
        )
    return folder


@contextmanager
def _session_on_threads(session: Session[TrainOptions]) -> Iterator[Session[TrainOptions]]:
    """Yields a session whose tasks run in this process. --workers and --gpus are for the ranks."""
    settings = RuntimeSettings(memory_limit=session.options.memory_limit)
    with closing(Runtime(settings, session.progress)) as runtime:
        yield Session(session.workspace, runtime, session.progress, session.options)


def _run_plan(session: Session, strategy: Strategy, plan: TrainingPlan, folder: Path) -> None:
    """Writes the plan to the run's folder, and waits until it has been completed."""
    session.progress.info(_describe_plan(plan, strategy))
    write_file(folder / PLAN_FILE, [documents.encode(plan)])
    strategy.run(folder)


def _describe_plan(plan: TrainingPlan, strategy: Strategy) -> str:
    settings = plan.shape.settings
    device = "GPU" if strategy.nodes[0].gpus else "CPU"
    row_uses = [f"{plan.training.row_count:,} rows train"]
    if settings.holdout_rows:
        row_uses.append(f"{settings.holdout_rows:,} decide when to stop")
    row_uses.append(f"and {plan.validation.row_count:,} validate")
    return (
        f"{settings.model}: {plan.shape.matrix_shape[0]:,} embedding rows, batches of "
        f"{settings.batch_size:,}, at most {format_count(settings.epochs or 0, 'epoch')}, "
        f"{strategy.describe()} on the {device}\n{', '.join(row_uses)}"
    )


def _record_fallbacks(session: Session[TrainOptions], strategy: Strategy) -> None:
    """Records each way in which a run on the GPU backend did not make full use of a GPU."""
    first_node = strategy.nodes[0]
    if first_node.backend != GPU:
        return
    if not first_node.gpus:
        session.fall_back(ON_HOST_NOTE)
    if session.options.uses_servers:
        session.fall_back("With servers, the host made the batches, and no CUDA graph was used.")
    elif sum(node.rank_count for node in strategy.nodes) > 1:
        session.fall_back("With several ranks, the training step ran without a CUDA graph.")


def _result(session: Session[TrainOptions], versions: Sequence[Path]) -> TrainResult:
    """Describes the last version, and lists the metrics of all."""
    version = versions[-1]
    metrics = read_metrics(version)
    return TrainResult(
        rows=metrics.train_rows,
        days=tuple(metrics.train_days),
        valid_rows=metrics.rows,
        test_rows=_count_test_rows(metrics),
        model=metrics.model,
        name=version.parent.name,
        version=int(version.name),
        path=version,
        state=read_states(version.parent).state_of(int(version.name)),
        held_back=bool(metrics.gate and not metrics.gate.passed and not session.options.seeds),
        comparison=metrics.gate.summary if metrics.gate else None,
        runs=tuple(map(_describe_run, versions)),
        auc=metrics.auc,
        log_loss=metrics.log_loss,
        calibration=metrics.calibration,
        transform_saw_validation=metrics.transform_saw_validation,
        best_epoch=metrics.best_epoch,
        samples_per_second=metrics.samples_per_second,
        ranks=metrics.ranks,
        strategy=metrics.strategy,
        servers=metrics.servers,
        embedding_bytes=metrics.embedding_bytes,
        cache_hit_rate=metrics.cache_hit_rate,
        synthetic=metrics.synthetic,
        backend=metrics.backend,
        fallbacks=session.fallbacks[JOB],
        reused=False,
        seconds=session.seconds[JOB],
    )


def _count_test_rows(metrics: TrainingMetrics) -> int:
    assert metrics.split
    return sum(metrics.split.sizes[2:]) + sum(day.rows for day in metrics.split.test_days)


def _describe_run(version: Path) -> SeedRun:
    metrics = read_metrics(version)
    return SeedRun(
        seed=Model(version).metadata.settings.seed,
        version=int(version.name),
        path=version,
        auc=metrics.auc,
        log_loss=metrics.log_loss,
    )
