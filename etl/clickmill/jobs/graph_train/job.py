"""`graph train` plans a run on the workspace's graph, lets the trainers run it, and stores it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from clickmill.backends import GPU
from clickmill.errors import require_extra
from clickmill.graphs.settings import CLASSIFY
from clickmill.graphs.stored import VECTORS_RESULT, Graph
from clickmill.graphs.vectors import VECTORS_FILE
from clickmill.jobs.command import Invocation
from clickmill.jobs.graph_train.options import GraphTrainOptions
from clickmill.jobs.graph_train.outputs import check_outputs, stage_outputs
from clickmill.jobs.graph_train.plan import build_plan, resolve_shape
from clickmill.jobs.graph_train.result import GraphTrainResult
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.session import Session
from clickmill.jobs.trainers import checkpoints
from clickmill.jobs.trainers.options import ALL_REDUCE
from clickmill.jobs.trainers.resources import check_checkpoint_space
from clickmill.jobs.trainers.strategies import WithServers
from clickmill.runtime.backend_choice import ON_HOST_NOTE
from clickmill.runtime.members.launchers import open_launcher
from clickmill.storage import documents
from clickmill.storage.files import write_file
from clickmill.training.graphs.coordinator import GraphCoordinator
from clickmill.training.graphs.plan import (
    GRAPH_PLAN_FILE,
    HOLDOUT,
    TRAINING,
    VALIDATION,
    GraphPlan,
    vectors_file,
)
from clickmill.training.plan import read_state
from clickmill.units import format_count

JOB = "graph-train"
RUN_NAME = "_graph"
"""The runs' folders start with this. No model's name can."""
_METRICS = "log_loss", "epochs", "best_epoch", "samples_per_second", "ranks", "backend"


def execute(invocation: Invocation[GraphTrainOptions]) -> GraphTrainResult:
    """Trains GraphSAGE, or resumes doing so, and replaces the graph's vectors."""
    options = invocation.options
    runtime_settings = options.select(RuntimeOptions).runtime_settings(invocation.client)
    if not options.uses_servers:
        runtime_settings = replace(runtime_settings, workers=1)
    # A Dask client only hosts servers and trainers, so the job's own work does not use it.
    with open_session(replace(invocation, client=None)) as session:
        require_extra("train", "torch")
        check_outputs(session.workspace)
        graph = Graph(session.workspace)
        shape = resolve_shape(options, graph)
        key = documents.digest(graph.key, shape, options.valid_fraction)
        folder = checkpoints.run_folder(session.layout, RUN_NAME, key)
        with (
            session.job(JOB) as work_dir,
            open_launcher(runtime_settings, session.progress) as launcher,
        ):
            strategy = WithServers(session, launcher, GraphCoordinator)
            strategy.check_memory(shape)
            is_finished = checkpoints.has_finished(folder, session.progress)
            check_checkpoint_space(shape, folder, stops_early=True)
            plan = build_plan(options, graph, shape, folder)
            files = (vectors_file(folder, start) for start, _ in plan.vector_ranges)
            if not is_finished or not all(map(Path.exists, files)):
                session.progress.info(_describe_plan(plan, strategy))
                write_file(folder / GRAPH_PLAN_FILE, [documents.encode(plan)])
                strategy.run(folder)
            metrics: dict[str, Any] = {
                "backend": strategy.nodes[0].backend,
                **(read_state(folder).metrics or {}),
            }
            output = stage_outputs(work_dir, graph, plan, folder, metrics)
            session.workspace.commit({VECTORS_RESULT: output})
            checkpoints.delete_run(folder)
            _record_fallbacks(session, strategy)
        for other in checkpoints.list_runs(session.layout, RUN_NAME).values():
            session.progress.info(
                f"{other} holds another unfinished run. It stays until you delete it."
            )
        return GraphTrainResult(
            task=options.task,
            accuracy=metrics.get("accuracy"),
            auc=metrics.get("auc"),
            embedding_bytes=metrics.get("embedding_bytes"),
            cache_hit_rate=metrics.get("cache_hit_rate"),
            nodes=shape.node_count,
            train_examples=plan.example_counts[TRAINING],
            valid_examples=plan.example_counts[VALIDATION],
            path=graph.folder / VECTORS_FILE,
            strategy=metrics.get("strategy", ALL_REDUCE),
            servers=metrics.get("servers", 0),
            synthetic=graph.metadata.synthetic,
            fallbacks=session.fallbacks[JOB],
            reused=False,
            seconds=session.seconds[JOB],
            **{name: metrics[name] for name in _METRICS},
        )


def _describe_plan(plan: GraphPlan, strategy: WithServers) -> str:
    settings, counts = plan.shape.settings, plan.example_counts
    kind = "nodes" if settings.task == CLASSIFY else "edges"
    return (
        f"GraphSAGE: {plan.shape.table_rows:,} embedding rows for the {settings.embed}, batches of "
        f"{settings.batch_size:,}, at most {format_count(settings.epochs, 'epoch')}, "
        f"{strategy.describe()} on the {'GPU' if strategy.nodes[0].gpus else 'CPU'}\n"
        f"{counts[TRAINING]:,} {kind} train, {counts[HOLDOUT]:,} decide when to stop, and "
        f"{counts[VALIDATION]:,} validate"
    )


def _record_fallbacks(session: Session[GraphTrainOptions], strategy: WithServers) -> None:
    if strategy.nodes[0].gpus:
        session.fall_back("The host sampled the neighbours, and held the embedding table.")
    elif strategy.nodes[0].backend == GPU:
        session.fall_back(ON_HOST_NOTE)
