"""Runs `run`: downloads the days if asked to, then prepares, describes, clusters and reports."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from clickmill.jobs.cluster.job import clustering_job
from clickmill.jobs.cluster.settings import cluster_settings, resolve_columns, saved_centers
from clickmill.jobs.command import Invocation
from clickmill.jobs.download.job import Download
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepare.days import days_to_prepare
from clickmill.jobs.prepare.job import Preparation
from clickmill.jobs.prepare.options import FIT_OPTIONS
from clickmill.jobs.report.job import run_report
from clickmill.jobs.report.page import embedded_plotly
from clickmill.jobs.requirements import check_disk_space, new_rows_needs
from clickmill.jobs.run.needs import pipeline_needs, wants_clusters
from clickmill.jobs.run.options import RunOptions
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.scan.day_state import DayState, RawFilesGoneError
from clickmill.jobs.scan.inputs import remembered_days
from clickmill.jobs.scan.schema_choice import using_schema
from clickmill.jobs.session import Session
from clickmill.jobs.stats.job import (
    ExternalParquetError,
    check_clusters,
    inspect_days_to_describe,
    run_stats,
    stats_settings,
)
from clickmill.prepared.days import external_parquet

_PREPARE_OPTIONS = "days", "recipe", "engine", "transform", "grow", "refit", *FIT_OPTIONS
"""Giving any of these options shows that the user expects rows to be prepared."""


def execute(invocation: Invocation[RunOptions]) -> RunResult:
    """Runs the jobs in one transaction, so that a failure leaves the earlier results in place."""
    with (
        open_session(invocation) as session,
        session.transaction(),
        using_schema(session, invocation.inputs, session.options.transform),
    ):
        resolve_columns(session)  # A wrong name must not show only after a long download.
        if session.options.days is not None:
            return _download_and_run(session, invocation.inputs)
        try:
            return _run_pipeline(session, invocation.inputs)
        except ExternalParquetError as error:
            session.progress.warn(str(error).splitlines()[0])
            return _cluster_only(session)


def plan(invocation: Invocation[RunOptions]) -> Plan:
    """Returns what `run` would need, and writes nothing."""
    with (
        open_session(invocation, dry_run=True) as session,
        using_schema(session, invocation.inputs, session.options.transform),
    ):
        resolve_columns(session)
        if session.options.days is not None:
            download = Download(session, _deleted_counted_days(session))
            if download.planned_days:
                return _plan_download(session, download)
        _remember_settings(session)
        days = inspect_days_to_describe(session, days_to_prepare(session, invocation.inputs))
        needs = pipeline_needs(session, days, _preparation(session, invocation.inputs, days))
        return make_plan(session, needs, sum(day.rows for day in days), days[0].synthetic)


def _run_pipeline(
    session: Session[RunOptions], inputs: Sequence[str], downloaded: DownloadResult | None = None
) -> RunResult:
    """Runs prepare, stats, cluster and report. Each of them skips what is up to date."""
    _remember_settings(session)
    days = inspect_days_to_describe(session, days_to_prepare(session, inputs))
    prepared = None
    if preparation := _preparation(session, inputs, days):
        check_disk_space(session, "prepare", pipeline_needs(session, days, preparation)["prepare"])
        prepared = preparation.run(saved_centers(cluster_settings(session)))
    with ThreadPoolExecutor(1, "report") as thread:
        plotly: Callable[[], str] = embedded_plotly
        if prepared and not prepared.reused:  # There will be a new report.
            plotly = thread.submit(embedded_plotly).result
        is_clustered = wants_clusters(session)
        stats = run_stats(session, days, with_segments=not is_clustered)
        clusters = None
        if is_clustered:
            clusters = clustering_job(session).run()
            stats = check_clusters(session, days, stats)
        else:
            session.progress.info(
                "The schema has no numeric column, so the rows are not clustered. `clickmill "
                "cluster` can group them by any categories."
            )
        report = run_report(session, stats, plotly)
    return RunResult(
        rows=stats.rows,
        download=downloaded,
        prepare=prepared,
        stats=stats,
        cluster=clusters,
        report=report,
        synthetic=stats.synthetic,
        seconds=sum(session.seconds.values()),
    )


def _download_and_run(session: Session[RunOptions], inputs: Sequence[str]) -> RunResult:
    """Downloads the days of --days, and runs the pipeline.

    Raw files that the user deleted after they were counted are fetched again only if a job turns
    out to need them.
    """
    try:
        downloaded = _download(session, Download(session, _deleted_counted_days(session)))
        return _run_pipeline(session, inputs, downloaded)
    except RawFilesGoneError:
        downloaded = _download(session, Download(session))
        return _run_pipeline(session, inputs, downloaded)


def _cluster_only(session: Session[RunOptions]) -> RunResult:
    """Clusters another tool's Parquet that has no statistics, and therefore gets no report."""
    clusters = clustering_job(session).run()
    return RunResult(
        rows=clusters.rows,
        download=None,
        prepare=None,
        stats=None,
        cluster=clusters,
        report=None,
        synthetic=False,
        seconds=clusters.seconds,
    )


def _remember_settings(session: Session[RunOptions]) -> None:
    """Checks and records the later jobs' settings now, in case the command is killed."""
    cluster_settings(session)
    stats_settings(session)


def _preparation(
    session: Session[RunOptions], inputs: Sequence[str], days: Sequence[DayState]
) -> Preparation | None:
    """Returns the `prepare` job, or None if the rows are another tool's and stay as they are."""
    if not session.workspace.manifest.request.days:
        return None
    # If the user asks for rows to be prepared, `prepare` explains why it will not overwrite those.
    is_requested = bool(inputs or session.options.given_flags(*_PREPARE_OPTIONS))
    if not is_requested and external_parquet(session.workspace):
        return None
    return Preparation(session, days)


def _deleted_counted_days(session: Session) -> set[str]:
    """Returns the names of the days that were counted in full, and whose raw files are gone.

    Retired days are among them, since nothing would read their raw files either.
    """
    manifest = session.workspace.manifest
    deleted = {name for name, day in remembered_days(session).items() if not day.available}
    counted = {day.name for day in manifest.counted if not day.partial}
    return (deleted & counted) | set(manifest.retired)


def _download(session: Session, download: Download) -> DownloadResult:
    if download.planned_days:
        _plan_download(session, download)  # This fails now if the days could not be prepared.
    return download.run()


def _plan_download(session: Session, download: Download) -> Plan:
    """Returns the plan for downloading the days and then preparing them."""
    download.announce()
    days = download.planned_days
    needs = {"prepare": new_rows_needs(session, days)}
    row_count = sum(day.rows for day in days)
    return make_plan(
        session, needs, row_count, synthetic=False, download_bytes=download.remaining_bytes
    )
