"""The options of `run`."""

from dataclasses import dataclass

from clickmill.jobs.cluster.options import ClusterOptions
from clickmill.jobs.command import Command
from clickmill.jobs.download.options import DownloadOptions
from clickmill.jobs.prepare.options import PrepareOptions, backend_use
from clickmill.jobs.stats.options import StatsOptions


@dataclass(frozen=True, kw_only=True)
class RunOptions(DownloadOptions, PrepareOptions, StatsOptions, ClusterOptions):
    """The options of all the commands that `run` combines."""


COMMAND = Command(
    "run",
    RunOptions,
    backend_use=backend_use,
    task_modules=(
        "clickmill.jobs.scan.tasks",
        "clickmill.jobs.prepare.tasks",
        "clickmill.jobs.stats.tasks",
        "clickmill.jobs.cluster.tasks",
    ),
    starts_workers_early=True,
)
