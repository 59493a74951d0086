"""Describes each job's result in the few lines that the command line prints for it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch
from pathlib import Path

from clickmill.jobs.assign.result import AssignResult
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.decompress.result import DecompressResult
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.evaluate.result import EvaluateResult
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.graph_build.result import GraphBuildResult
from clickmill.jobs.graph_train.result import GraphTrainResult
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.prepare.options import NATIVE
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.promote.result import PromoteResult
from clickmill.jobs.publish.result import PublishResult
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.stats.result import StatsResult
from clickmill.jobs.synth.result import SynthResult
from clickmill.jobs.train.result import TrainResult
from clickmill.units import format_bytes, format_count, format_names

MAX_PATTERNS = 10
"""The summary names this many of the clusters that are mainly patterns of missing cells."""


@dataclass(frozen=True)
class JobSummary:
    """What the summary shows for one job."""

    name: str
    paths: Sequence[Path | None]
    """The job's outputs. None stands for an optional output that was not written."""
    notes: Sequence[str] = ()
    """The lines below the paths, with the job's main settings and metrics."""


def short_path(path: Path) -> str:
    """Returns a path relative to the current folder if possible, with a slash after a folder."""
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}{os.sep}" if path.is_dir() else str(shown)


@singledispatch
def summarize(result: object) -> JobSummary:
    """Returns the summary of a job's result. Each type of result has its own function below."""
    raise TypeError(f"There is no summary for a {type(result).__name__}.")


@summarize.register
def _download(result: DownloadResult) -> JobSummary:
    note = format_bytes(result.downloaded_bytes)
    if result.revision:
        note += f", revision {result.revision}"
    return JobSummary("download", [result.folder], [note])


@summarize.register
def _decompress(result: DecompressResult) -> JobSummary:
    return JobSummary("unpack", [result.folder], [format_bytes(result.unpacked_bytes)])


@summarize.register
def _synth(result: SynthResult) -> JobSummary:
    return JobSummary("synth", [result.folder], [f"format {result.format}, seed {result.seed}"])


@summarize.register
def _prepare(result: PrepareResult) -> JobSummary:
    limits = f"max-vocab {result.max_vocab or 'none'}"
    if result.has_vocabulary:
        limits = f"min-count {result.min_count}, {limits}"
    notes = [f"recipe {result.recipe}, {limits}, fitted on {format_names(result.fit_days)}"]
    if result.grow:
        notes.append(f"grow: {format_count(result.new_values, 'new value')}")
    if result.keep_last:
        notes.append(f"keep-last {result.keep_last}")
    if result.retired_days:
        notes.append(f"retired {format_names(result.retired_days)}")
    if result.engine != NATIVE:
        notes.append(f"engine {result.engine}")
    if result.transform_source:
        notes.append(f"transform from {short_path(result.transform_source)}")
    return JobSummary(
        "prepare", [result.parquet, result.unlabelled_parquet, result.transform], notes
    )


@summarize.register
def _stats(result: StatsResult) -> JobSummary:
    notes = ["no labels" if result.clicks is None else f"{result.clicks:,} clicks"]
    if result.embedding_budget:
        count = result.fitting_min_count
        flag = f"--min-count {count}" if count else "no --min-count"
        notes.append(f"{flag} fits an embedding-budget of {format_bytes(result.embedding_budget)}")
    return JobSummary("stats", [result.path], notes)


@summarize.register
def _kmeans(result: ClusterResult) -> JobSummary:
    paths = [result.path, result.labels]
    if result.centers_source:
        note = f"centers from {short_path(result.centers_source)}, inertia {result.inertia:,.1f}"
        return JobSummary("cluster", paths, [note, *_segment_notes(result)])
    ending = "converged" if result.converged else "did not converge"
    notes = [
        f"k {result.k}, seed {result.seed}, max-iter {result.max_iter}, tol {result.tol:g}, "
        f"columns {','.join(result.columns)}",
        f"{ending} in {format_count(result.iterations, 'iteration')}, "
        f"inertia {result.inertia:,.1f}, sizes {min(result.sizes):,} to {max(result.sizes):,}",
    ]
    if result.swept_k:
        notes.append(f"k {result.k} is chosen from {len(result.swept_k)} tried. {result.verdict}")
    return JobSummary("cluster", paths, notes + _segment_notes(result))


@summarize.register
def _dbscan(result: DbscanResult) -> JobSummary:
    eps = f"eps {result.eps:g}"
    if result.eps_was_chosen:
        eps += " (chosen)"
    notes = [
        f"dbscan, {eps}, min-samples {result.min_samples}, columns {','.join(result.columns)}",
        f"{format_count(len(result.sizes), 'cluster')}, the largest of "
        f"{format_count(max(result.sizes, default=0), 'row')}, and {result.noise:,} of noise",
    ]
    if result.approximate:
        notes.append(f"approximate: from a sample of {result.sample_rows:,}, seed {result.seed}")
    return JobSummary("cluster", [result.path, result.labels], notes + _segment_notes(result))


def _segment_notes(result: ClusterResult | DbscanResult) -> list[str]:
    """Says how missing cells were treated, and which clusters are mainly made by them."""
    notes = [f"missing {result.missing}. {result.missing_note}".strip()]
    if patterns := [str(each.cluster) for each in result.segments if each.is_missing_pattern]:
        if len(patterns) > MAX_PATTERNS:
            patterns[MAX_PATTERNS:] = [f"and {len(patterns) - MAX_PATTERNS} more"]
        notes.append(f"mainly a pattern of missing cells: cluster {', '.join(patterns)}")
    return notes


@summarize.register
def _assign(result: AssignResult) -> JobSummary:
    return JobSummary("assign", [result.path], [f"by {short_path(result.clusters)}"])


@summarize.register
def _report(result: ReportResult) -> JobSummary:
    return JobSummary("report", [result.path])


@summarize.register
def _export(result: ExportResult) -> JobSummary:
    notes = [f"{result.format}, recipe {result.recipe}, {format_count(len(result.files), 'file')}"]
    notes += [f"{name}: {format_count(rows, 'row')}" for name, rows in result.split_rows.items()]
    if result.shuffle:
        notes.append(f"shuffled, seed {result.seed}")
    return JobSummary("export", [result.folder], notes)


@summarize.register
def _train(result: TrainResult) -> JobSummary:
    auc = "undefined" if result.auc is None else f"{result.auc:.4f}"
    notes = [
        f"AUC {auc} and log loss {result.log_loss:.4f} on {result.valid_rows:,} validation rows",
        f"{result.model} as of epoch {result.best_epoch:.3g}, "
        f"{result.samples_per_second:,.0f} samples/s",
    ]
    if result.transform_saw_validation:
        notes.append("the Transform was fitted on those rows too")
    notes += _traffic_notes(result)
    if result.test_rows:
        notes.append(f"{result.test_rows:,} rows are kept for `clickmill evaluate --part test`")
    if len(result.runs) > 1:
        notes = [
            f"seed {run.seed}: version {run.version}, log loss {run.log_loss:.4f}"
            + ("" if run.auc is None else f", AUC {run.auc:.4f}")
            for run in result.runs
        ]
        first = min(run.version for run in result.runs)
        last = max(run.version for run in result.runs)
        part = "test" if result.test_rows else "valid"
        notes.append(f"candidates: `clickmill evaluate {result.name}/{first}-{last} --part {part}`")
        return JobSummary("train", [result.path.parent], notes)
    is_explained = result.comparison and not result.held_back  # Otherwise stderr has the reason.
    notes.append(f"{result.state}. {result.comparison}" if is_explained else result.state)
    return JobSummary("train", [result.path], notes)


def _traffic_notes(result: TrainResult | GraphTrainResult) -> list[str]:
    if result.embedding_bytes is None:
        return []
    return [
        f"{result.strategy} with {format_count(result.servers, 'server')}: "
        f"{format_bytes(result.embedding_bytes)} of embedding traffic, "
        f"{result.cache_hit_rate:.0%} cache hits"
    ]


@summarize.register
def _graph_build(result: GraphBuildResult) -> JobSummary:
    notes = [f"features: {result.features:,}, classes: {result.classes:,}"]
    if result.days:
        notes = [
            f"from the clicks on {' and '.join(result.columns)} in {format_names(result.days)}"
        ]
    if result.self_loops:
        notes.append(f"{format_count(result.self_loops, 'row')} joined a node to itself")
    if result.parts > 1:
        notes.append(
            f"{result.parts:,} parts have an edge cut of {result.edge_cut:,} "
            f"({result.edge_cut / result.edges:.1%}), and random parts one of "
            f"{result.random_edge_cut:,} ({result.random_edge_cut / result.edges:.1%})"
        )
        if result.partitioned_edges < result.edges:
            notes.append(
                f"METIS saw a sample of {result.partitioned_edges:,} edges. A higher "
                "--memory-limit gives it more."
            )
    return JobSummary("build", [result.path], notes)


@summarize.register
def _graph_train(result: GraphTrainResult) -> JobSummary:
    score = (
        f"AUC {result.auc:.4f}" if result.accuracy is None else f"accuracy {result.accuracy:.4f}"
    )
    kind = "edges" if result.accuracy is None else "nodes"
    examples = f"{result.valid_examples:,} validation {kind}"
    notes = [
        f"{score} and log loss {result.log_loss:.4f} on {examples}",
        f"GraphSAGE as of epoch {result.best_epoch:.3g}, {result.samples_per_second:,.0f} {kind}/s",
    ]
    return JobSummary("train", [result.path], notes + _traffic_notes(result))


@summarize.register
def _evaluate(result: EvaluateResult) -> JobSummary:
    note = f"{format_count(len(result.models), 'version')}, {format_count(result.clicks, 'click')}"
    if result.part:
        note += f", part {result.part}"
    if result.rejected_rows:
        note += f", {format_count(result.rejected_rows, 'bad row')} left out"
    return JobSummary("evaluate", [result.path], [note])


@summarize.register
def _promote(result: PromoteResult) -> JobSummary:
    notes = [result.comparison] if result.comparison and not result.held_back else []
    if result.previous_version not in (None, result.live_version):
        notes.append(f"`clickmill rollback` returns to version {result.previous_version}")
    return JobSummary("promote", [result.path], notes)


@summarize.register
def _predict(result: PredictResult) -> JobSummary:
    note = f"by {short_path(result.model)}"
    if result.synthetic_model:
        note += ", trained on synthetic rows"
    return JobSummary("predict", [result.path], [note])


@summarize.register
def _publish(result: PublishResult) -> JobSummary:
    direction = "removed from" if result.removed else "into"
    return JobSummary("publish", result.models, [f"{direction} {result.store}"])


@summarize.register
def _rollback(result: RollbackResult) -> JobSummary:
    versions = format_names([str(version) for version in result.withdrawn])
    return JobSummary("rollback", [result.path], [f"withdrawn: {versions or 'none'}"])
