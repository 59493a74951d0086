"""Runs `demo`: writes synthetic days, and runs the whole pipeline on them."""

from clickmill.jobs.command import Invocation
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.run import job as run_job
from clickmill.jobs.run.options import COMMAND as RUN
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.synth import job as synth_job
from clickmill.jobs.synth.options import COMMAND as SYNTH

DAYS = "0-2"
ROWS_PER_DAY = 300_000


def execute(invocation: Invocation[RuntimeOptions]) -> RunResult:
    """Runs `synth` and then `run`."""
    synth_job.execute(invocation.for_command(SYNTH, days=DAYS, rows=ROWS_PER_DAY))
    return run_job.execute(invocation.for_command(RUN))
