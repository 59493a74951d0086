"""The result that `run` returns."""

from dataclasses import dataclass

from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.stats.result import StatsResult


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The outcome of `run`, with the result of each of its jobs."""

    rows: int
    """The number of rows in all days."""
    download: DownloadResult | None
    """The result of `download`, or None if no days to download were given."""
    prepare: PrepareResult | None
    """The result of `prepare`, or None if another tool wrote crit_parquet/."""
    stats: StatsResult | None
    """The result of `stats`, or None if that tool's rows cannot be described."""
    cluster: ClusterResult | DbscanResult | None
    """The result of `cluster`, or None if the schema has no numeric column."""
    report: ReportResult | None
    """The result of `report`, or None if there are no statistics."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    seconds: float
    """The wall time of all the jobs together."""
