"""Runs `report`: gathers the statistics, clusters, models, settings and timings into one page."""

from collections.abc import Callable
from typing import Any

import msgspec

from clickmill import __version__
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.report.clusterings import describe_clustering
from clickmill.jobs.report.columns import describe_columns, describe_schema
from clickmill.jobs.report.days import daily_metrics, describe_days
from clickmill.jobs.report.headlines import list_headlines
from clickmill.jobs.report.models import describe_models
from clickmill.jobs.report.page import FORMAT, embedded_plotly, render
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.report.settings import workspace_settings
from clickmill.jobs.report.vocabulary import describe_vocabulary
from clickmill.jobs.session import Session
from clickmill.jobs.stats.document import Finding
from clickmill.jobs.stats.findings import KINDS, list_findings
from clickmill.jobs.stats.job import find_days_to_describe, run_stats, stats_settings
from clickmill.jobs.stats.options import StatsSettings
from clickmill.jobs.stats.result import StatsResult
from clickmill.prepared.days import dense_rows_key
from clickmill.storage.documents import digest, read_json
from clickmill.storage.files import write_file
from clickmill.workspace.clusterings import clustering_files
from clickmill.workspace.details import ClusterDetails
from clickmill.workspace.layout import MODELS, REPORT, RUNS, STATS, STATS_CACHE
from clickmill.workspace.store import StagedOutput, Workspace

JOB = "report"
"""The name of the job's work directory and of its timing."""
SHOWN_STATS = (
    "rows", "clicks", "synthetic", "normalized", "partial_days", "rejected_rows", "correlations",
    "missing_together",
)  # fmt: skip
"""The page takes these fields of stats.json as they are."""
MAX_RUNS = 8
"""The page shows the timings of this many of the latest commands."""
MIN_JOB_SECONDS = 0.05
"""A job that took no longer than this had nothing to do."""


class _StatsCache(msgspec.Struct):
    """The field of the cached statistics that stats.json leaves out."""

    frequencies: list[list[tuple[int, int]]]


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
    stored = clustering_files(workspace.manifest)
    clusterings = {name: file for name, file in stored.items() if workspace.is_intact(file)}
    cautions = _cluster_warnings(workspace, stored, clusterings)
    overview = {
        "version": __version__,
        "schema": describe_schema(workspace.manifest.schema),
        "settings": workspace_settings(workspace),
        "models": describe_models(workspace.root / MODELS, cautions.append),
        "cautions": cautions,
    }
    for caution in cautions:
        session.progress.warn(caution)
    key = _cache_key(workspace, [STATS, *clusterings.values()], overview)
    reused = workspace.current_result(REPORT, key) is not None
    with session.job(JOB) as work_dir:
        if not reused:
            page = render(_page_content(session, overview, clusterings), plotly())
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


def _is_outdated(workspace: Workspace, file: str) -> bool:
    """Returns whether a clustering was fitted on other rows than the workspace has now."""
    results = workspace.manifest.results
    details = ClusterDetails.from_result(results[file])
    # Only rows that clickmill prepared have a recorded normalization and a digest to compare.
    return bool(details.scales) and details.dense_rows != dense_rows_key(results)


def _cluster_warnings(
    workspace: Workspace, stored: dict[str, str], intact: dict[str, str]
) -> list[str]:
    """Returns a sentence for each file of clusters that is damaged or out of date."""
    warnings = []
    for name, file in stored.items():
        if name not in intact:
            warnings.append(f"{file} is missing or changed, so the report leaves it out.")
        elif _is_outdated(workspace, file):
            warnings.append(
                f"{file} describes earlier rows. `clickmill cluster --name {name}` updates it."
            )
    return warnings


def _cache_key(workspace: Workspace, files: list[str], overview: dict[str, Any]) -> str:
    """Returns a digest of what the page shows. Timings are left out, as every command adds some."""
    results = workspace.manifest.results
    return digest(FORMAT, [results[file].files[file].checksum for file in files], overview)


def _page_content(
    session: Session, overview: dict[str, Any], clusterings: dict[str, str]
) -> dict[str, Any]:
    """Returns the JSON document that the page's scripts display."""
    root = session.workspace.root
    stats = read_json(root / STATS)
    limits = stats_settings(session)
    findings = _current_findings(stats, limits)
    model_dims = [model["embedding_dim"] for model in overview["models"]]
    content = overview | {
        "name": root.name,
        "stats": {key: stats.get(key) for key in SHOWN_STATS},
        "findings": findings,
        "columns": describe_columns(stats),
        "days": describe_days(stats, limits),
        "daily": daily_metrics(stats),
        "vocabulary": describe_vocabulary(
            stats["vocabulary"], _frequencies(session.workspace), limits, model_dims
        ),
        "clusterings": [
            describe_clustering(name, read_json(root / file), list(stats["days"]))
            | {"is_outdated": _is_outdated(session.workspace, file)}
            for name, file in clusterings.items()
        ],
        "runs": _recent_runs(session),
    }
    return content | {"headlines": list_headlines(content, findings)}


def _current_findings(stats: dict[str, Any], limits: StatsSettings) -> list[Finding]:
    """Returns the findings of today's checks, since an earlier release may have written stats.json.

    Those of any other kind, which the statistics alone do not give, are taken from the file.
    """
    findings = list_findings(stats, limits)
    stored = msgspec.convert(stats["findings"], list[Finding])
    return findings + [finding for finding in stored if finding.kind not in KINDS]


def _frequencies(workspace: Workspace) -> list[list[tuple[int, int]]] | None:
    """Returns the input of the vocabulary planner, or None if its file has been deleted."""
    if not workspace.is_intact(STATS_CACHE):
        return None
    return msgspec.json.decode(
        (workspace.root / STATS_CACHE).read_bytes(), type=_StatsCache
    ).frequencies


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
