"""`run` and `--dry-run`: the jobs taken together."""

from collections.abc import Sequence
from dataclasses import replace

from clickmill.jobs.cluster.centers import Centers
from clickmill.jobs.cluster.dbscan import Dbscan, dbscan_needs
from clickmill.jobs.cluster.job import Clustering, cluster_needs, kmeans_settings
from clickmill.jobs.download.job import Download
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.options import DBSCAN, FIT_OPTIONS, KMEANS, ClusterSettings, DbscanSettings
from clickmill.jobs.plan import Plan
from clickmill.jobs.prepare.job import Preparation
from clickmill.jobs.report.job import run_report
from clickmill.jobs.requirements import Needs, check_room, new_rows_needs
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.scan.day_state import RawFilesGoneError, survey
from clickmill.jobs.scan.inputs import named_days, workspace_days
from clickmill.jobs.session import Session
from clickmill.jobs.stats.findings import StatsSettings
from clickmill.jobs.stats.job import UndescribableError, run_stats, stats_needs, stats_sources
from clickmill.jobs.validation import check_algorithm
from clickmill.prepared.days import foreign_parquet

_PREPARING = {"days", "recipe", "engine", "transform", *FIT_OPTIONS}


def clustering_job(session: Session) -> Clustering | Dbscan:
    return (
        Dbscan(session) if _cluster_settings(session).algorithm == DBSCAN else Clustering(session)
    )


def _cluster_settings(session: Session) -> ClusterSettings:
    settings = kmeans_settings(session)
    check_algorithm(settings.algorithm, session.options)
    if settings.algorithm == DBSCAN:  # Remembered from now on, should the command be killed.
        session.settings(DBSCAN, DbscanSettings)
    return settings


class Pipeline:
    def __init__(self, session: Session, inputs: Sequence[str]) -> None:
        self._session = session
        self._cluster_settings = _cluster_settings(session)
        session.settings("stats", StatsSettings)  # Remembered, should the command be killed.
        self.sources = stats_sources(session, inputs)
        has_raw_days = bool(session.workspace.manifest.request.days)
        # Where the user asks for anything of `prepare`, that says why it will not write there.
        asks = bool(inputs or session.options.keys() & _PREPARING)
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


def run_all(session: Session, inputs: Sequence[str]) -> RunResult:
    if "days" not in session.options:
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


def _cluster_alone(session: Session, why: UndescribableError) -> RunResult:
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


def plan_job(session: Session, job: str, inputs: Sequence[str]) -> Plan:
    if "days" in session.options or job == "download":
        download = Download(session, _counted_whole(session) if job == "run" else ())
        if download.planned_days or job == "download":
            return _plan_download(session, download, job)
    if job == "cluster":
        clustering = clustering_job(session)
        return _plan(session, {job: clustering.needs()}, clustering.rows, clustering.synthetic)
    if job == "run":
        pipeline = Pipeline(session, inputs)
        sources, needs = pipeline.sources, pipeline.needs()
    elif job == "stats":
        sources = stats_sources(session, inputs)
        needs = {job: stats_needs(session, sources)}
    else:
        sources = survey(session, workspace_days(session, inputs))
        needs = {job: Preparation(session, sources).needs()}
    return _plan(session, needs, sum(source.rows for source in sources), sources[0].synthetic)


def _counted_whole(session: Session) -> set[str]:
    """Days whose results do not need their raw files, which may be gone."""
    gone = {name for name, day in named_days(session).items() if not day.available}
    return gone & {day.name for day in session.workspace.manifest.counted if not day.partial}


def _download(session: Session, download: Download) -> DownloadResult:
    if download.planned_days:
        _plan_download(session, download, "run")
    return download.run()


def _plan_download(session: Session, download: Download, job: str) -> Plan:
    download.announce()
    days = download.planned_days
    needs = new_rows_needs(session, days) if job == "run" else Needs(days)
    return _plan(session, {"prepare": needs}, sum(day.rows for day in days), False, download.size)


def _plan(
    session: Session, needs: dict[str, Needs], rows: int, synthetic: bool, downloads: int = 0
) -> Plan:
    for job, each in needs.items():
        check_room(session, job, each, downloads)
    days = next(iter(needs.values())).days
    memory = max(each.memory_bytes for each in needs.values())
    return Plan(
        days=days,
        rows=rows,
        parts=sum(day.parts for day in days),
        workers=session.runtime.capacity().slots if memory else 0,
        download_bytes=downloads,
        memory_bytes=memory,
        scratch_bytes=max(each.scratch_bytes for each in needs.values()),
        output_bytes=sum(each.output_bytes for each in needs.values()),
        synthetic=synthetic,
    )
