"""Runs `report`: gathers the statistics, clusters, models, settings and timings into one page."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec

from clickmill import __version__
from clickmill.errors import WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.report.page import FORMAT, embedded_plotly, render
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.session import READ_SETTINGS, Session
from clickmill.jobs.stats.job import find_days_to_describe, run_stats
from clickmill.jobs.stats.result import StatsResult
from clickmill.models import stored, versions
from clickmill.prepared.days import dense_rows_key
from clickmill.storage.documents import digest, read_json
from clickmill.storage.files import write_file
from clickmill.workspace.details import ClusterDetails
from clickmill.workspace.layout import DBSCAN, KMEANS, MODELS, REPORT, RUNS, STATS
from clickmill.workspace.store import StagedOutput, Workspace

JOB = "report"
"""The name of the job's work directory and of its timing."""
SECTION_FILES = {"stats": STATS, "kmeans": KMEANS, "dbscan": DBSCAN}
"""The files that the page embeds, by the names under which its scripts look for them."""
MAX_VERSIONS = 5
"""The page shows this many of each model's latest versions."""
MAX_RUNS = 8
"""The page shows the timings of this many of the latest commands."""
MIN_JOB_SECONDS = 0.05
"""A job that took no longer than this had nothing to do."""


class _RunRecord(msgspec.Struct):
    """The fields of a run.json that the page shows."""

    seconds: dict[str, float]
    backend: str | None = None


def execute(invocation: Invocation[ScratchOptions]) -> ReportResult:
    """Brings the statistics up to date, and writes report.html."""
    with open_session(invocation) as session, session.transaction():
        stats = run_stats(session, find_days_to_describe(session, []))
        return run_report(session, stats)


def run_report(
    session: Session, stats: StatsResult, plotly: Callable[[], str] = embedded_plotly
) -> ReportResult:
    """Writes report.html from the workspace's results, unless it already shows them.

    A caller that has begun `embedded_plotly` on another thread passes the wait for it as `plotly`.
    """
    workspace = session.workspace
    sections = {name: file for name, file in SECTION_FILES.items() if workspace.is_intact(file)}
    warnings = _cluster_warnings(workspace, sections)
    for warning in warnings:
        session.progress.warn(warning)
    models = _model_metrics(session)
    key = _cache_key(workspace, sections, warnings, models)
    reused = workspace.current_result(REPORT, key) is not None
    with session.job(JOB) as work_dir:
        if not reused:
            page = render(_page_content(session, sections, warnings, models), plotly())
            staged_path = work_dir.staging_dir / REPORT
            new_files = {REPORT: (staged_path, write_file(staged_path, [page]))}
            workspace.commit({REPORT: StagedOutput(key, new_files=new_files)})
    return ReportResult(
        rows=stats.rows,
        path=workspace.root / REPORT,
        synthetic=stats.synthetic,
        reused=reused,
        seconds=session.seconds[JOB],
    )


def _cluster_warnings(workspace: Workspace, sections: dict[str, str]) -> list[str]:
    """Returns a sentence for each file of clusters that is damaged or out of date."""
    results = workspace.manifest.results
    warnings = []
    for file in sorted({KMEANS, DBSCAN} & results.keys()):
        details = ClusterDetails.from_result(results[file])
        # Only rows that clickmill prepared have a recorded normalization and a digest to compare.
        is_own_rows = bool(details.scales)
        if file not in sections.values():
            warnings.append(f"{file} is missing or changed, so the report leaves it out.")
        elif is_own_rows and details.dense_rows != dense_rows_key(results):
            warnings.append(f"{file} describes earlier rows. Run `clickmill cluster` to update it.")
    return warnings


def _model_metrics(session: Session) -> list[dict[str, Any]]:
    """Returns the metrics of each model's latest versions, as the page's scripts take them."""
    models_folder = session.layout.root / MODELS
    entries = []
    for name in versions.list_models(models_folder):
        model_folder = models_folder / name
        for version in versions.list_versions(model_folder)[-MAX_VERSIONS:]:
            version_folder = model_folder / str(version)
            try:
                metrics = stored.read_metrics(version_folder)
                is_rolled_back = version in versions.rolled_back_versions(model_folder)
            except (OSError, WorkspaceError):
                path = version_folder / stored.METRICS_FILE
                session.progress.warn(f"{path} cannot be read, so the report leaves it out.")
                continue
            identity = {"name": f"{name}/{version}", "withdrawn": is_rolled_back}
            entries.append(asdict(metrics) | identity)
    return entries


def _cache_key(
    workspace: Workspace,
    sections: dict[str, str],
    warnings: list[str],
    models: list[dict[str, Any]],
) -> str:
    """Returns a digest of what the page shows. Timings are left out, as every command adds some."""
    manifest = workspace.manifest
    checksums: list[object] = [
        manifest.results[file].files[file].checksum for file in sections.values()
    ]
    if models:
        checksums.append(digest(models))
    prepare_settings = manifest.request.options.get("prepare")
    read_settings = manifest.request.options.get(READ_SETTINGS)
    return digest(FORMAT, __version__, checksums, warnings, prepare_settings, read_settings)


def _page_content(
    session: Session, sections: dict[str, str], warnings: list[str], models: list[dict[str, Any]]
) -> dict[str, Any]:
    """Returns the JSON document that the page's scripts display."""
    workspace = session.workspace
    return {
        **{name: read_json(workspace.root / file) for name, file in sections.items()},
        "version": __version__,
        "settings": workspace.manifest.request.options,
        "runs": _recent_runs(session),
        "models": models,
        "name": workspace.root.name,
        "cautions": warnings,
    }


def _recent_runs(session: Session) -> list[dict[str, Any]]:
    """Returns the timings of the latest commands that did any work, oldest first."""
    records = []
    for path in sorted((session.layout.root / RUNS).glob("*/run.json")):
        try:
            records.append((path.parent.name, msgspec.convert(read_json(path), _RunRecord)))
        except (OSError, msgspec.DecodeError):  # A damaged record is not worth failing for.
            continue
    # This command writes its own run.json only when it ends.
    records.append((session.run_folder.name, _RunRecord(session.seconds, session.runtime.backend)))
    runs = [
        {"name": name, "backend": record.backend, "seconds": record.seconds}
        for name, record in records
        if max(record.seconds.values(), default=0) > MIN_JOB_SECONDS
    ]
    return runs[-MAX_RUNS:]
