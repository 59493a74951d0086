"""The options of `demo`, which are only those of the runtime."""

from clickmill.jobs.command import Command
from clickmill.jobs.options import RuntimeOptions

COMMAND = Command(
    "demo",
    RuntimeOptions,
    task_modules=(
        "clickmill.jobs.synth.tasks",
        "clickmill.jobs.scan.tasks",
        "clickmill.jobs.prepare.tasks",
        "clickmill.jobs.stats.tasks",
        "clickmill.jobs.cluster.tasks",
    ),
    starts_workers_early=True,
)
