"""Prints results for people, or as JSON."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from clickmill.cli.tables import cluster_tables, stats_tables, table
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.decompress.result import DecompressResult
from clickmill.jobs.doctor.result import DoctorResult
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.options import NATIVE, TRITON
from clickmill.jobs.plan import Plan
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.publish.result import PublishResult
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.scan.result import DaysRead
from clickmill.jobs.stats.result import StatsResult
from clickmill.jobs.synth.result import SynthResult
from clickmill.jobs.train.result import TrainResult
from clickmill.storage.documents import read_json
from clickmill.units import MAX_NAMES_SHOWN, format_bytes, format_count, format_names

PIPE_WIDTH = 120


def show(result: Any, *, as_json: bool, quiet: bool) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(result), default=str, indent=1), flush=True)
    if quiet and getattr(result, "healthy", True):
        return
    # Names of files and days must stay text, so Rich's markup is off.
    console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    if isinstance(result, Plan):
        _show_plan(console, result)
        return
    if isinstance(result, DoctorResult):
        for name, text in _diagnosis(result):
            console.print(f"{name:<10}{text}", soft_wrap=True)
        return
    if isinstance(result, StatsResult):
        for text in result.findings:
            console.print(text, style="yellow", soft_wrap=True)
        with_bars = console.encoding.startswith("utf")
        console.print(*stats_tables(read_json(result.path), with_bars=with_bars), sep="\n")
    if isinstance(result, ClusterResult | DbscanResult):
        console.print(*cluster_tables(read_json(result.path)), end="")
    stages, overall = [result], result
    if isinstance(result, RunResult):
        stages, overall = (
            [result.download, result.prepare, result.stats, result.cluster, result.report],
            result.stats or result,
        )
    console.print(f"\n{_headline(overall)}", style="bold", soft_wrap=True)
    if isinstance(overall, DaysRead):
        for note in _reading_notes(overall):
            console.print(f"  {note}", soft_wrap=True)
    for text in result.stats.findings if isinstance(result, RunResult) and result.stats else ():
        console.print(f"  {text}", style="yellow", soft_wrap=True)
    for stage in filter(None, stages):
        name, places, notes = _describe(stage)
        took = "up to date" if stage.reused else f"{stage.seconds:.1f} s"
        console.print(f"  {name:<9}{took:>10}  {', '.join(map(_short, places))}", soft_wrap=True)
        for note in notes:
            console.print(f"{'':23}{note}", style="dim", soft_wrap=True)
    taken = (sentence for stage in stages for sentence in getattr(stage, "fallbacks", ()))
    for sentence in dict.fromkeys(taken):
        console.print(f"  {sentence}", style="yellow", soft_wrap=True)


def _headline(result: Any) -> str:
    if isinstance(result, DecompressResult):
        return f"{format_count(len(result.files), 'file')} unpacked"
    if isinstance(result, RollbackResult):
        return f"{result.name} is at version {result.version}"
    if isinstance(result, PublishResult) or getattr(result, "format", "") == TRITON:
        return format_count(result.rows, "embedding")
    kind = "synthetic row" if getattr(result, "synthetic", False) else "row"
    rows, days = format_count(result.rows, kind), getattr(result, "days", ())
    if not days or isinstance(result, Plan):
        return rows
    partial = getattr(result, "partial_days", ())
    names = format_names([f"{day}{' (partial)' * (day in partial)}" for day in days])
    return f"{rows} in {format_count(len(days), 'day')}: {names}" if result.rows else names


def _reading_notes(result: DaysRead) -> Iterator[str]:
    if result.bad_rows == "skip":
        places = ", ".join(map(_short, result.rejected_files[:MAX_NAMES_SHOWN]))
        total = format_count(result.rows + result.rejected_rows, "row")
        kept = f", kept in {places}" if places else ""
        yield f"bad-rows skip: {result.rejected_rows:,} of {total} rejected{kept}"
    if result.pad_short_rows:
        yield f"pad-short-rows: {format_count(result.padded_rows, 'row')} padded"


def _describe(stage: Any) -> tuple[str, list[Path], list[str]]:
    if isinstance(stage, DownloadResult):
        revision = f", revision {stage.revision}" if stage.revision else ""
        return "download", [stage.folder], [f"{format_bytes(stage.downloaded_bytes)}{revision}"]
    if isinstance(stage, DecompressResult):
        return "unpack", [stage.folder], [format_bytes(stage.unpacked_bytes)]
    if isinstance(stage, PrepareResult):
        places = [stage.parquet, stage.unlabelled_parquet, stage.transform]
        limits = f"min-count {stage.min_count}, " * stage.has_vocabulary
        limits += f"max-vocab {stage.max_vocab or 'none'}"
        notes = [f"recipe {stage.recipe}, {limits}, fitted on {format_names(stage.fit_days)}"]
        if stage.engine != NATIVE:
            notes.append(f"engine {stage.engine}")
        if stage.transform_source:
            notes.append(f"transform from {_short(stage.transform_source)}")
        return "prepare", list(filter(None, places)), notes
    if isinstance(stage, StatsResult):
        notes = ["no labels" if stage.clicks is None else f"{stage.clicks:,} clicks"]
        if stage.embedding_budget:
            fitting = f"--min-count {stage.fitting_min_count}" * bool(stage.fitting_min_count)
            budget = format_bytes(stage.embedding_budget)
            notes.append(f"{fitting or 'no --min-count'} fits an embedding-budget of {budget}")
        return "stats", [stage.path], notes
    if isinstance(stage, ClusterResult):
        ending = "converged" if stage.converged else "did not converge"
        notes = [
            f"k {stage.k}, seed {stage.seed}, max-iter {stage.max_iter}, tol {stage.tol:g}, "
            f"columns {','.join(stage.columns)}",
            f"{ending} in {format_count(stage.iterations, 'iteration')}, "
            f"inertia {stage.inertia:,.1f}, sizes {min(stage.sizes):,} to {max(stage.sizes):,}",
        ]
        if stage.swept_k:
            notes.append(f"k {stage.k} is chosen from {len(stage.swept_k)} tried")
        if stage.centers_source:
            notes = [f"centers from {_short(stage.centers_source)}, inertia {stage.inertia:,.1f}"]
        return "cluster", list(filter(None, [stage.path, stage.labels])), notes
    if isinstance(stage, ReportResult):
        return "report", [stage.path], []
    if isinstance(stage, DbscanResult):
        eps = f"eps {stage.eps:g}{' (chosen)' * stage.eps_was_chosen}"
        notes = [
            f"dbscan, {eps}, min-samples {stage.min_samples}, columns {','.join(stage.columns)}",
            f"{format_count(len(stage.sizes), 'cluster')}, the largest of "
            f"{format_count(max(stage.sizes, default=0), 'row')}, and {stage.noise:,} of noise",
        ]
        if stage.approximate:
            notes.append(f"approximate: from a sample of {stage.sample_rows:,}, seed {stage.seed}")
        return "cluster", list(filter(None, [stage.path, stage.labels])), notes
    if isinstance(stage, ExportResult):
        notes = [f"{stage.format}, recipe {stage.recipe}, {format_count(len(stage.files), 'file')}"]
        notes += [f"{name}: {format_count(n, 'row')}" for name, n in stage.split_rows.items()]
        return "export", [stage.folder], notes + [f"shuffled, seed {stage.seed}"] * stage.shuffle
    if isinstance(stage, TrainResult):
        auc = "undefined" if stage.auc is None else f"{stage.auc:.4f}"
        notes = [
            f"AUC {auc} and log loss {stage.log_loss:.4f} on {stage.valid_rows:,} validation rows",
            f"{stage.model} as of epoch {stage.best_epoch:.3g}, "
            f"{stage.samples_per_second:,.0f} samples/s",
        ]
        return (
            "train",
            [stage.path],
            notes + ["the Transform was fitted on those rows too"] * stage.transform_saw_validation,
        )
    if isinstance(stage, PredictResult):
        trained = ", trained on synthetic rows" * stage.synthetic_model
        return "predict", [stage.path], [f"by {_short(stage.model)}{trained}"]
    if isinstance(stage, PublishResult):
        return (
            "publish",
            list(stage.models),
            [f"{'removed from' if stage.removed else 'into'} {stage.store}"],
        )
    if isinstance(stage, RollbackResult):
        return (
            "rollback",
            [stage.path],
            [f"withdrawn: {format_names(list(map(str, stage.withdrawn))) or 'none'}"],
        )
    assert isinstance(stage, SynthResult)
    return "synth", [stage.folder], [f"format {stage.format}, seed {stage.seed}"]


def _diagnosis(result: DoctorResult) -> Iterator[tuple[str, str]]:
    yield "cores", f"{result.cores} granted"
    yield "memory", f"{format_bytes(result.memory_bytes)} granted"
    yield "disk", f"{format_bytes(result.free_disk_bytes)} free in the workspace"
    versions = result.versions.items()
    yield "versions", ", ".join(f"{name} {version}" for name, version in versions if version)
    if lacking := [name for name, version in versions if not version]:
        yield "", f"not installed: {', '.join(lacking)}"
    yield "driver", result.driver or "none in use"
    if result.gpu_problem:
        yield "GPUs", f"none can be used, so none is compared with the CPU: {result.gpu_problem}"
    for gpu in result.gpus:
        yield f"GPU {gpu.id} ", f"{gpu.model}, {format_bytes(gpu.memory_bytes)}"
        for step, difference in gpu.differences.items():
            yield "", f"{step}: {difference or 'the same as on the CPU'}"


def _show_plan(console: Console, plan: Plan) -> None:
    if plan.days:
        rows = [(day.name, f"{day.rows:,}", f"{day.parts:,}", day.work) for day in plan.days]
        console.print(table(["day", "rows", "parts", "work"], rows))
    parts = f", in {format_count(plan.parts, 'part')}" if plan.parts else ""
    console.print(f"Expected: about {_headline(plan)}{parts}", style="bold")
    console.print(f"  workers  {plan.workers}")
    for name in *["download"] * bool(plan.download_bytes), "memory", "scratch", "output":
        console.print(f"  {name:<9}{format_bytes(getattr(plan, f'{name}_bytes'))}")
    console.print("Nothing was written.")


def _short(path: Path) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}{os.sep * path.is_dir()}"
