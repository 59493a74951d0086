"""The result that `run` returns."""

from dataclasses import dataclass

from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.stats.result import StatsResult


@dataclass(frozen=True, kw_only=True)
class RunResult:
    rows: int
    download: DownloadResult | None
    prepare: PrepareResult | None
    """None where another tool wrote crit_parquet/."""
    stats: StatsResult | None
    """None where that tool's rows cannot be described."""
    cluster: ClusterResult | DbscanResult
    report: ReportResult | None
    synthetic: bool
    seconds: float
