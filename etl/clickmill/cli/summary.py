"""Prints the summary of a command's result, for people."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from clickmill.cli.job_summaries import short_path, summarize
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.decompress.result import DecompressResult
from clickmill.jobs.doctor.result import DoctorResult
from clickmill.jobs.evaluate.result import EvaluateResult
from clickmill.jobs.export.options import TRITON
from clickmill.jobs.graph_build.result import GraphBuildResult
from clickmill.jobs.graph_neighbours.result import GraphNeighboursResult
from clickmill.jobs.graph_train.result import GraphTrainResult
from clickmill.jobs.list_models.result import ListModelsResult
from clickmill.jobs.plan import Plan
from clickmill.jobs.promote.result import PromoteResult
from clickmill.jobs.publish.result import PublishResult
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.scan.result import DaysRead
from clickmill.jobs.stats.result import StatsResult
from clickmill.storage.documents import read_json
from clickmill.units import MAX_NAMES_SHOWN, format_bytes, format_count, format_names

if TYPE_CHECKING:
    from rich.console import Console

PIPE_WIDTH = 120
"""The width of tables, in characters, when the output is not a terminal."""
MODEL_PIPE_WIDTH = 200
"""The same for the tables of models, whose cells hold intervals."""
_NOTE_INDENT = " " * 23
"""This lines up a job's notes with its paths."""


@dataclass(frozen=True)
class _Printer:
    """The destination of a summary. Only tables use Rich, which is slow to import."""

    on_stderr: bool

    def line(self, text: str, **style: Any) -> None:
        """Prints a line. `style` has keywords of `click.style`, and applies only on a terminal."""
        color = False if os.environ.get("NO_COLOR") else None
        click.secho(text, sys.stderr if self.on_stderr else sys.stdout, color=color, **style)

    def console(self, pipe_width: int = PIPE_WIDTH) -> "Console":
        """Returns a Rich console to print tables on."""
        from rich.console import Console

        # Rich's markup is off, so that brackets in the name of a file or a day stay as they are.
        console = Console(stderr=self.on_stderr, markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = pipe_width
        return console


def show_summary(result: Any, *, on_stderr: bool) -> None:
    """Prints the summary of a result."""
    printer = _Printer(on_stderr)
    if isinstance(result, Plan):
        _show_plan(printer, result)
    elif isinstance(result, DoctorResult):
        for label, text in _diagnosis(result):
            printer.line(f"{label:<10}{text}")
    elif isinstance(result, ListModelsResult):
        _show_versions(printer, result)
    elif isinstance(result, GraphNeighboursResult):
        for each in result.neighbours:
            name = each.node if each.node.isprintable() else repr(each.node)
            printer.line(f"{each.similarity:7.4f}  {name}")
    else:
        if isinstance(result, EvaluateResult):
            from clickmill.cli.model_tables import evaluation_tables

            printer.console(MODEL_PIPE_WIDTH).print(*evaluation_tables(result), sep="\n")
        if isinstance(result, StatsResult | ClusterResult | DbscanResult):
            _show_tables(printer, result)
        _show_jobs(printer, result)


def _show_tables(printer: _Printer, result: StatsResult | ClusterResult | DbscanResult) -> None:
    from clickmill.cli.tables import cluster_tables, stats_tables

    console = printer.console()
    if isinstance(result, StatsResult):
        for finding in result.findings:
            printer.line(finding, fg="yellow")
        with_bars = console.encoding.startswith("utf")
        console.print(*stats_tables(read_json(result.path), with_bars=with_bars), sep="\n")
    else:
        console.print(*cluster_tables(read_json(result.path)), end="")


def _show_versions(printer: _Printer, result: ListModelsResult) -> None:
    from clickmill.cli.model_tables import version_table

    if result.models:
        printer.console(MODEL_PIPE_WIDTH).print(version_table(result))
    else:
        printer.line("There are no models. `clickmill train` makes one.")
    if result.deleted:
        freed = format_bytes(result.freed_bytes)
        printer.line(f"Deleted {format_names(result.deleted)}, which freed {freed}.")


def _show_jobs(printer: _Printer, result: Any) -> None:
    """Prints a headline, then each job's time, paths and notes, and last any GPU fallbacks."""
    jobs = [result]
    overall = result
    findings: tuple[str, ...] = ()
    if isinstance(result, RunResult):
        results = result.download, result.prepare, result.stats, result.cluster, result.report
        jobs = [job for job in results if job is not None]
        if result.stats:
            overall = result.stats
            findings = result.stats.findings

    printer.line(f"\n{_headline(overall)}", bold=True)
    if isinstance(overall, DaysRead):
        for note in _reading_notes(overall):
            printer.line(f"  {note}")
    for finding in findings:
        printer.line(f"  {finding}", fg="yellow")
    for job in jobs:
        summary = summarize(job)
        duration = "up to date" if job.reused else f"{job.seconds:.1f} s"
        paths = ", ".join(short_path(path) for path in summary.paths if path)
        printer.line(f"  {summary.name:<9}{duration:>10}  {paths}")
        for note in summary.notes:
            printer.line(f"{_NOTE_INDENT}{note}", dim=True)
    fallbacks = [sentence for job in jobs for sentence in getattr(job, "fallbacks", ())]
    for sentence in dict.fromkeys(fallbacks):
        printer.line(f"  {sentence}", fg="yellow")


def _headline(result: Any) -> str:
    if isinstance(result, DecompressResult):
        return f"{format_count(len(result.files), 'file')} unpacked"
    if isinstance(result, GraphBuildResult):
        return f"{format_count(result.nodes, 'node')} and {format_count(result.edges, 'edge')}"
    if isinstance(result, GraphTrainResult):
        return format_count(result.nodes, "vector")
    if isinstance(result, RollbackResult):
        return f"{result.name} is at version {result.version}"
    if isinstance(result, PromoteResult):
        return f"{result.name} is at version {result.live_version}"
    if isinstance(result, PublishResult) or getattr(result, "format", "") == TRITON:
        return format_count(result.rows, "embedding")
    days = getattr(result, "days", ())
    if not days:
        return _row_count(result)
    partial_days = getattr(result, "partial_days", ())
    names = format_names([f"{day} (partial)" if day in partial_days else day for day in days])
    if not result.rows:
        return names
    return f"{_row_count(result)} in {format_count(len(days), 'day')}: {names}"


def _row_count(result: Any) -> str:
    noun = "synthetic row" if getattr(result, "synthetic", False) else "row"
    return format_count(result.rows, noun)


def _reading_notes(result: DaysRead) -> Iterator[str]:
    """Yields a line for each option that lets faulty rows through, with how many it affected."""
    if result.bad_rows == "skip":
        paths = ", ".join(map(short_path, result.rejected_files[:MAX_NAMES_SHOWN]))
        total = format_count(result.rows + result.rejected_rows, "row")
        kept = f", kept in {paths}" if paths else ""
        yield f"bad-rows skip: {result.rejected_rows:,} of {total} rejected{kept}"
    if result.pad_short_rows:
        yield f"pad-short-rows: {format_count(result.padded_rows, 'row')} padded"


def _diagnosis(result: DoctorResult) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line. An empty label continues the line above."""
    yield "cores", f"{result.cores} allocated"
    yield "memory", f"{format_bytes(result.memory_bytes)} allocated"
    yield "disk", f"{format_bytes(result.free_disk_bytes)} free in the workspace"
    versions = result.versions.items()
    yield "versions", ", ".join(f"{name} {version}" for name, version in versions if version)
    if missing := [name for name, version in versions if not version]:
        yield "", f"not installed: {', '.join(missing)}"
    yield "driver", result.driver or "none in use"
    if result.gpu_problem:
        yield "GPUs", f"none can be used, so none is compared with the CPU: {result.gpu_problem}"
    for gpu in result.gpus:
        yield f"GPU {gpu.id} ", f"{gpu.model}, {format_bytes(gpu.memory_bytes)}"
        for step, difference in gpu.differences.items():
            yield "", f"{step}: {difference or 'the same as on the CPU'}"


def _show_plan(printer: _Printer, plan: Plan) -> None:
    from clickmill.cli.tables import make_table

    if plan.days:
        rows = [(day.name, f"{day.rows:,}", f"{day.parts:,}", day.work) for day in plan.days]
        printer.console().print(make_table(["day", "rows", "parts", "work"], rows))
    parts = f", in {format_count(plan.parts, 'part')}" if plan.parts else ""
    printer.line(f"Expected: about {_row_count(plan)}{parts}", bold=True)
    printer.line(f"  workers  {plan.workers}")
    if plan.download_bytes:
        printer.line(f"  download {format_bytes(plan.download_bytes)}")
    printer.line(f"  memory   {format_bytes(plan.memory_bytes)}")
    printer.line(f"  scratch  {format_bytes(plan.scratch_bytes)}")
    printer.line(f"  output   {format_bytes(plan.output_bytes)}")
    printer.line("Nothing was written.")
