"""The options of `doctor`, which are only those that choose the GPUs to check."""

from clickmill.jobs.command import Command
from clickmill.jobs.options import BackendOptions

COMMAND = Command("doctor", BackendOptions)
