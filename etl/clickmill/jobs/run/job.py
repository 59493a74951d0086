"""`run` does whatever is not done yet of download, prepare, stats, cluster and report."""

from collections.abc import Sequence
from dataclasses import replace

from clickmill.jobs.cluster.centers import Centers
from clickmill.jobs.cluster.dbscan import dbscan_needs
from clickmill.jobs.cluster.job import cluster_needs, clustering_job
from clickmill.jobs.cluster.options import DBSCAN, KMEANS, DbscanSettings
from clickmill.jobs.cluster.settings import cluster_settings, resolve_columns
from clickmill.jobs.command import Invocation
from clickmill.jobs.download.job import Download
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepare.job import Preparation
from clickmill.jobs.prepare.options import FIT_OPTIONS
from clickmill.jobs.report.job import run_report
from clickmill.jobs.requirements import Needs, check_room, new_rows_needs
from clickmill.jobs.run.options import RunOptions
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.scan.day_state import RawFilesGoneError
from clickmill.jobs.scan.inputs import named_days
from clickmill.jobs.session import Session
from clickmill.jobs.stats.job import UndescribableError, run_stats, stats_needs, stats_sources
from clickmill.jobs.stats.options import StatsSettings
from clickmill.prepared.days import foreign_parquet

_PREPARING = "days", "recipe", "engine", "transform", *FIT_OPTIONS


def execute(invocation: Invocation[RunOptions]) -> RunResult:
    """Runs the jobs in one transaction, so that a failure leaves the earlier results in place."""
    with open_session(invocation) as session, session.transaction():
        return run_all(session, invocation.inputs)


def plan(invocation: Invocation[RunOptions]) -> Plan:
    """Returns what `run` would need, and writes nothing."""
    with open_session(invocation, dry_run=True) as session:
        resolve_columns(session)
        if session.options.days is not None:
            download = Download(session, _counted_whole(session))
            if download.planned_days:
                return _plan_download(session, download)
        pipeline = Pipeline(session, invocation.inputs)
        needs = pipeline.needs()
        rows = sum(source.rows for source in pipeline.sources)
        return make_plan(session, needs, rows, pipeline.sources[0].synthetic)


class Pipeline:
    def __init__(self, session: Session[RunOptions], inputs: Sequence[str]) -> None:
        self._session = session
        self._cluster_settings = cluster_settings(session)
        session.settings("stats", StatsSettings)  # Remembered, should the command be killed.
        self.sources = stats_sources(session, inputs)
        has_raw_days = bool(session.workspace.manifest.request.days)
        # Where the user asks for anything of `prepare`, that says why it will not write there.
        asks = bool(inputs or session.options.given_flags(*_PREPARING))
        prepares = has_raw_days and (asks or not foreign_parquet(session.workspace))
        self._preparation = Preparation(session, self.sources) if prepares else None

    def needs(self) -> dict[str, Needs]:
        session = self._session
        if self._preparation is None:
            return {
                "stats": stats_needs(session, self.sources),
                "cluster": clustering_job(session).needs(),
            }
        first = self._preparation.needs()
        if not self._preparation.drops_days and not any("write" in d.work for d in first.days):
            return {"prepare": first, "cluster": clustering_job(session).needs()}
        rows = sum(source.rows for source in self.sources)
        if self._cluster_settings.algorithm == DBSCAN:
            columns = len(self._cluster_settings.columns)
            second = dbscan_needs(session, session.settings(DBSCAN, DbscanSettings), columns, rows)
        else:
            second = cluster_needs(session, self._cluster_settings, rows)
        if second.scratch_bytes > first.scratch_bytes - first.freed_bytes:
            # Streamed rows will lie beside the new Parquet, and that is the peak on disk.
            scratch = max(first.scratch_bytes, second.scratch_bytes)
            first = replace(
                first, scratch_bytes=scratch, freed_bytes=scratch - second.scratch_bytes
            )
        return {"prepare": first, "cluster": replace(second, scratch_bytes=0)}

    def run(self, downloaded: DownloadResult | None) -> RunResult:
        session, prepared = self._session, None
        if self._preparation:
            check_room(session, "prepare", self.needs()["prepare"])
            settings = self._cluster_settings
            saved = settings.saved if settings.algorithm == KMEANS else None
            prepared = self._preparation.run(Centers(**saved) if saved else None)
        described = run_stats(session, self.sources)
        return RunResult(
            rows=described.rows,
            download=downloaded,
            prepare=prepared,
            stats=described,
            cluster=clustering_job(session).run(),
            report=run_report(session, described),
            synthetic=described.synthetic,
            seconds=sum(session.seconds.values()),
        )


def run_all(session: Session[RunOptions], inputs: Sequence[str]) -> RunResult:
    resolve_columns(session)  # A wrong name must not show only after a long download.
    if session.options.days is None:
        try:
            return Pipeline(session, inputs).run(None)
        except UndescribableError as error:
            return _cluster_alone(session, error)
    try:
        downloaded = _download(session, Download(session, _counted_whole(session)))
        return Pipeline(session, inputs).run(downloaded)
    except RawFilesGoneError:  # Deleted raw files are fetched again only once work needs them.
        downloaded = _download(session, Download(session))
        return Pipeline(session, inputs).run(downloaded)


def _cluster_alone(session: Session[RunOptions], why: UndescribableError) -> RunResult:
    session.progress.warn(str(why).splitlines()[0])
    clustered = clustering_job(session).run()
    return RunResult(
        rows=clustered.rows,
        download=None,
        prepare=None,
        stats=None,
        cluster=clustered,
        report=None,
        synthetic=False,
        seconds=clustered.seconds,
    )


def _counted_whole(session: Session) -> set[str]:
    """Days whose results do not need their raw files, which may be gone."""
    gone = {name for name, day in named_days(session).items() if not day.available}
    return gone & {day.name for day in session.workspace.manifest.counted if not day.partial}


def _download(session: Session, download: Download) -> DownloadResult:
    if download.planned_days:
        _plan_download(session, download)
    return download.run()


def _plan_download(session: Session, download: Download) -> Plan:
    """Returns the plan for downloading the days and then preparing them."""
    download.announce()
    days = download.planned_days
    needs = {"prepare": new_rows_needs(session, days)}
    return make_plan(session, needs, sum(day.rows for day in days), False, download.size)
