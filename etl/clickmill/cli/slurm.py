"""`clickmill slurm script` and `clickmill slurm submit`."""

import os
import shlex
import signal
import sys

import click

from clickmill.cli.batch_script import batch_script
from clickmill.cli.parameters import parse_options
from clickmill.cli.running import STOPPED, exiting_on_errors
from clickmill.cli.slurm_options import BatchOptions, SubmitOptions
from clickmill.runtime.stopping import run_stoppable


def print_script() -> None:
    """Prints the batch script for the command line's options."""
    with exiting_on_errors():
        script = batch_script(parse_options(BatchOptions), _job_arguments())
        # As bytes, the paths in it stay right whatever the encoding of the terminal.
        click.echo(os.fsencode(script), nl=False)


def submit_job() -> None:
    """Submits the batch script. It then prints the job's id, or with --wait follows its log."""
    from clickmill.runtime.slurm import submitting

    with exiting_on_errors():
        options = parse_options(SubmitOptions)
        job = submitting.submit(batch_script(options, _job_arguments()))
        log = (submitting.describe(job) or {}).get("StdErr", "where Slurm puts it")
        destination = f" to the cluster {job.cluster}" if job.cluster else ""
        click.echo(f"Submitted job {job.id}{destination}. Its log: {log}", err=True)
        if not options.wait:
            click.echo(job.id)
            return
        if "%" in os.path.basename(log):
            click.echo("Warning: only a log whose name has no % but %j can be followed.", err=True)
        try:
            sys.exit(run_stoppable(lambda: submitting.follow(job), [signal.SIGINT]))
        except KeyboardInterrupt:
            cancel = shlex.join(job.command("scancel"))
            click.echo(f"Job {job.id} goes on. `{cancel}` stops it.", err=True)
            sys.exit(STOPPED)


def _job_arguments() -> tuple[str, ...]:
    """Returns the words after `--`, without the program's name, which the user may leave out."""
    words: tuple[str, ...] = click.get_current_context().params["command"]
    return words[1:] if words[0] == "clickmill" else words
