"""The options of `demo`, which are only those of the runtime."""

from clickmill.jobs.command import Command
from clickmill.jobs.options import RuntimeOptions

COMMAND = Command("demo", RuntimeOptions, preloads_workers=True)
