"""`report`: one page with the statistics, clusters, models, settings and timings."""

import contextlib
from dataclasses import asdict
from typing import Any

import msgspec

from clickmill import __version__
from clickmill.errors import WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.report.page import FORMAT, render
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.session import Session
from clickmill.jobs.stats.job import run_stats, stats_sources
from clickmill.jobs.stats.result import StatsResult
from clickmill.models import stored, versions
from clickmill.prepared.days import dense_rows_key
from clickmill.storage.documents import digest, read_json
from clickmill.storage.files import write_file
from clickmill.workspace.layout import DBSCAN, KMEANS, MODELS, REPORT, RUNS, STATS
from clickmill.workspace.store import StagedOutput

MAX_RUNS, MAX_VERSIONS = 8, 5
WORTH_SECONDS = 0.05
"""A stage that took less had nothing to do."""


def execute(invocation: Invocation[ScratchOptions]) -> ReportResult:
    """Brings the statistics up to date, and writes report.html."""
    with open_session(invocation) as session, session.transaction():
        stats = run_stats(session, stats_sources(session, []))
        return run_report(session, stats)


def run_report(session: Session, stats: StatsResult) -> ReportResult:
    workspace, results = session.workspace, session.workspace.manifest.results
    shown = {
        kind: name
        for kind, name in {"stats": STATS, "kmeans": KMEANS, "dbscan": DBSCAN}.items()
        if workspace.is_intact(name)
    }
    settings, cautions = workspace.manifest.request.options, _cautions(session, shown)
    for caution in cautions:
        session.progress.warn(caution)
    file_fingerprints: list[object] = [
        results[name].files[name].checksum for name in shown.values()
    ]
    models = _models(session)
    file_fingerprints += [digest(models)] if models else []
    key = digest(
        FORMAT,
        __version__,
        file_fingerprints,
        cautions,
        settings.get("prepare"),
        settings.get("read"),
    )
    reused = workspace.current_result(REPORT, key) is not None
    with session.job("report") as work_dir:
        if not reused:
            content = {kind: read_json(workspace.root / name) for kind, name in shown.items()}
            about = {"version": __version__, "settings": settings, "runs": _runs(session)}
            about["models"] = models
            page = render(content | about | {"name": workspace.root.name, "cautions": cautions})
            draft = work_dir.staging_dir / REPORT
            workspace.commit(
                {REPORT: StagedOutput(key, new_files={REPORT: (draft, write_file(draft, [page]))})}
            )
    return ReportResult(
        rows=stats.rows,
        path=workspace.root / REPORT,
        synthetic=stats.synthetic,
        reused=reused,
        seconds=session.seconds["report"],
    )


def _cautions(session: Session, shown: dict[str, str]) -> list[str]:
    results, found = session.workspace.manifest.results, []
    for name in sorted({KMEANS, DBSCAN} & results.keys()):
        details = results[name].details
        if name not in shown.values():
            found.append(f"{name} is missing or changed, so the report leaves it out.")
        elif details["scales"] and details["dense_rows"] != dense_rows_key(results):
            found.append(f"{name} is of earlier rows. `clickmill cluster` renews it.")
    return found


def _models(session: Session) -> list[dict[str, Any]]:
    """The metrics of each model's latest versions."""
    folder, found = session.layout.root / MODELS, []
    for name in versions.list_models(folder):
        for version in versions.list_versions(folder / name)[-MAX_VERSIONS:]:
            path = folder / name / str(version)
            try:
                metrics = stored.read_metrics(path)
                is_withdrawn = version in versions.rolled_back_versions(folder / name)
            except (OSError, WorkspaceError):
                session.progress.warn(
                    f"{path / stored.METRICS_FILE} cannot be read, and is left out."
                )
                continue
            about = {"name": f"{name}/{version}", "withdrawn": is_withdrawn}
            found.append(asdict(metrics) | about)
    return found


def _runs(session: Session) -> list[dict[str, Any]]:
    """The latest that did any work, oldest first."""
    records = []
    for path in sorted((session.layout.root / RUNS).glob("*/run.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError, KeyError, TypeError):
            record = read_json(path)
            records.append((path.parent.name, record["seconds"], record.get("backend")))
    records.append((session.run_folder.name, session.seconds, session.runtime.backend))
    runs = [
        {"name": name, "backend": backend, "seconds": seconds}
        for name, seconds, backend in records
        if max(seconds.values(), default=0) > WORTH_SECONDS
    ]
    return runs[-MAX_RUNS:]
