"""The options of `report`, which are only those of the runtime."""

from clickmill.jobs.command import Command
from clickmill.jobs.options import ScratchOptions

COMMAND = Command(
    "report",
    ScratchOptions,
    task_modules=("clickmill.jobs.scan.tasks", "clickmill.jobs.stats.tasks"),
    starts_workers_early=True,
)
