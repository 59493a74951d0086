"""`train` plans a run, lets the ranks train the model, and publishes it as a new version."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from clickmill.backends import GPU
from clickmill.errors import WorkspaceError, require_extra
from clickmill.jobs.command import Invocation
from clickmill.jobs.holdout.refit import Refit
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.session import Session
from clickmill.jobs.train import checkpoints
from clickmill.jobs.train.data import build_plan, select_data
from clickmill.jobs.train.new_version import publish_run
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.resources import check_checkpoint_space, check_memory
from clickmill.jobs.train.result import TrainResult
from clickmill.jobs.train.spec import RunSpec, resolve_spec
from clickmill.models.stored import TrainingMetrics
from clickmill.runtime.backend_choice import ON_HOST_NOTE
from clickmill.runtime.ranks.coordinator import Nodes, ProcessGroup
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.storage import documents
from clickmill.storage.files import write_file
from clickmill.training.plan import PLAN_FILE, TrainingPlan
from clickmill.units import format_count

JOB = "train"
RANK_MODULE = "clickmill.training.rank"
"""The module that each rank runs. It is named and not imported, because it imports torch."""


def execute(invocation: Invocation[TrainOptions]) -> TrainResult:
    """Trains a model, or resumes an interrupted run, and publishes a new version."""
    # The ranks form a process group, so a Dask client would go unused.
    with open_session(replace(invocation, client=None)) as session:
        require_extra("train", "torch")
        spec = resolve_spec(session)
        with session.job(JOB) as work_dir, _session_on_threads(session) as thread_session:
            group = _form_process_group(session, invocation.nodes)
            refit = Refit(
                thread_session,
                spec.prepared,
                spec.prepared_days,
                spec.split,
                spec.parent_transform,
                spec.segments,
            )
            data = select_data(thread_session, spec, refit)
            folder = checkpoints.run_folder(session.layout, spec.name, data.key)

            if not checkpoints.has_finished(folder, session.progress):
                check_memory(data.shape, group, session.options.memory_limit)
                check_checkpoint_space(data.shape, folder)
                plan = build_plan(thread_session, work_dir, spec, data, folder)
                _run_ranks(session, group, plan, folder)

            _record_fallbacks(session, group)
            version, metrics = publish_run(session, spec, data, folder, _backend(group))
            refit.keep()
            refit.clear(JOB)
        checkpoints.log_unfinished_runs(session.layout, spec.name, data.key, session.progress)
        return _result(session, spec, version, metrics)


@contextmanager
def _session_on_threads(session: Session[TrainOptions]) -> Iterator[Session[TrainOptions]]:
    """Yields a session whose tasks run in this process. --workers and --gpus are for the ranks."""
    settings = RuntimeSettings(memory_limit=session.options.memory_limit)
    with closing(Runtime(settings, session.progress)) as runtime:
        yield Session(session.workspace, runtime, session.progress, session.options)


def _form_process_group(session: Session[TrainOptions], nodes: Nodes | None) -> ProcessGroup:
    """Returns the group of ranks on the nodes of a Slurm step, or else on this machine."""
    settings = session.options.select(RuntimeOptions).runtime_settings()
    return ProcessGroup(settings, nodes or Nodes())


def _run_ranks(session: Session, group: ProcessGroup, plan: TrainingPlan, folder: Path) -> None:
    """Writes the plan to the run's folder, and waits until the ranks have completed it."""
    session.progress.info(_describe_plan(plan, group))
    write_file(folder / PLAN_FILE, [documents.encode(plan)])
    group.run(RANK_MODULE, folder, session.run_folder, session.progress, JOB)
    spans_nodes = len(group.node_resources) > 1
    if spans_nodes and not checkpoints.has_finished(folder, session.progress):
        raise WorkspaceError(
            "Several nodes wrote the weights to one file, and it does not have their checksum.\n"
            "Put the workspace on a filesystem that supports parallel writes, such as Lustre."
        )


def _describe_plan(plan: TrainingPlan, group: ProcessGroup) -> str:
    settings = plan.shape.settings
    device = "GPU" if group.node_resources[0].gpus else "CPU"
    row_uses = [f"{plan.training.row_count:,} rows train"]
    if settings.holdout_rows:
        row_uses.append(f"{settings.holdout_rows:,} decide when to stop")
    row_uses.append(f"and {plan.validation.row_count:,} validate")
    return (
        f"{settings.model}: {plan.shape.matrix_shape[0]:,} embedding rows, batches of "
        f"{settings.batch_size:,}, at most {format_count(settings.epochs or 0, 'epoch')}, "
        f"{format_count(group.world_size, 'rank')} on the {device}\n{', '.join(row_uses)}"
    )


def _backend(group: ProcessGroup) -> str:
    return group.node_resources[0].backend


def _record_fallbacks(session: Session, group: ProcessGroup) -> None:
    """Records each way in which a run on the GPU backend did not make full use of a GPU."""
    if _backend(group) != GPU:
        return
    if not group.node_resources[0].gpus:
        session.fall_back(ON_HOST_NOTE)
    if group.world_size > 1:
        session.fall_back("With several ranks, the training step ran without a CUDA graph.")


def _result(
    session: Session, spec: RunSpec, version: Path, metrics: TrainingMetrics
) -> TrainResult:
    return TrainResult(
        rows=metrics.train_rows,
        days=tuple(metrics.train_days),
        valid_rows=metrics.rows,
        model=metrics.model,
        name=spec.name,
        version=int(version.name),
        path=version,
        auc=metrics.auc,
        log_loss=metrics.log_loss,
        calibration=metrics.calibration,
        transform_saw_validation=metrics.transform_saw_validation,
        best_epoch=metrics.best_epoch,
        samples_per_second=metrics.samples_per_second,
        ranks=metrics.ranks,
        synthetic=metrics.synthetic,
        backend=metrics.backend,
        fallbacks=session.fallbacks[JOB],
        reused=False,
        seconds=session.seconds[JOB],
    )
