"""Runs a job for the command line: its signals, its Slurm role, its summary and its exit status."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from clickmill.cli.options import DryRunOptions, JsonOptions, WorkspaceOptions
from clickmill.cli.output import show
from clickmill.cli.parameters import DeclaredCommand, parse_options, was_typed
from clickmill.errors import ClickmillError, UsageError
from clickmill.jobs.command import Command, Invocation
from clickmill.jobs.options import QuietOptions, RuntimeOptions, SlurmClusterOptions
from clickmill.runtime.allocator import keep_freed_memory
from clickmill.runtime.stopping import run_stoppable

# The exit statuses. STOPPED is EX_TEMPFAIL, which tells a batch script to try again.
FAILED = 1
BAD_USAGE = 2
LIMIT_CROSSED = 3
STOPPED = 75

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP

Job = Callable[[Invocation[Any]], Any]


def run_command(command: Command[Any]) -> Any:
    """Runs a command with the options on the command line, prints its result, and returns it."""
    with exiting_on_errors():
        invocation = parse_invocation(command)
        slurm_options = parse_options(SlurmClusterOptions)
    return run_job(invocation, slurm_options)


def parse_invocation(command: Command[Any]) -> Invocation[Any]:
    """Returns the call of the command that the command line describes."""
    context = click.get_current_context()
    options = parse_options(command.options_type)
    return Invocation(command, options, parse_base_dir(context), context.params.get("inputs", ()))


def parse_base_dir(context: click.Context) -> str:
    """Returns --base-dir, or the default that the context's command has for it."""
    assert isinstance(context.command, DeclaredCommand)
    classes = context.command.load_options()
    [options_type] = [cls for cls in classes if issubclass(cls, WorkspaceOptions)]
    return parse_options(options_type, context).base_dir


def run_job(
    invocation: Invocation[Any], slurm_options: SlurmClusterOptions, job: Job | None = None
) -> Any:
    """Runs a job until it ends or a signal stops it, prints its result, and returns it.

    The job is the command's `execute`, unless another is passed. The result is None on every Slurm
    rank but one.
    """

    keep_freed_memory()

    def run_and_show() -> Any:
        result = _dispatch(invocation, slurm_options, job)
        if result is not None:
            quiet = invocation.options.select(QuietOptions).quiet
            show(result, as_json=parse_options(JsonOptions).json, quiet=quiet)
        return result

    with exiting_on_errors():
        return run_stoppable(run_and_show, STOP_SIGNALS)


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    """Turns clickmill's errors and a stop into a message and an exit status, with no traceback."""
    try:
        yield
    except ClickmillError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(BAD_USAGE if isinstance(error, UsageError) else FAILED)
    except KeyboardInterrupt:
        click.echo("Stopped. Finished work is kept, and the same command continues.", err=True)
        sys.exit(STOPPED)


def _dispatch(
    invocation: Invocation[Any], slurm_options: SlurmClusterOptions, job: Job | None
) -> Any:
    """Runs the job as a dry run, as a Slurm rank, or from this process alone."""
    command = invocation.command
    runtime_options = invocation.options.select(RuntimeOptions)
    _check_slurm_options(slurm_options, runtime_options)

    if parse_options(DryRunOptions).dry_run:
        if slurm_options.slurm and not _is_first_rank():
            return None  # One rank plans, as it would for a single node.
        return command.load_plan()(invocation)

    def execute(call: Invocation[Any]) -> Any:
        # The job is imported only now, while the workers start, and only on a rank that runs it.
        return (job or command.load_execute())(call)

    if slurm_options.slurm:
        from clickmill.jobs.under_slurm import run_as_rank

        return run_as_rank(execute, invocation, slurm_options)

    uses_local_cpus = not runtime_options.scheduler and not runtime_options.requires_gpu
    uses_processes = runtime_options.workers or command.needs_processes
    if command.starts_workers_early and uses_local_cpus and uses_processes:
        from clickmill.runtime.local_workers import start_workers_early

        with start_workers_early(command.task_modules):
            return execute(invocation)
    return execute(invocation)


def _check_slurm_options(options: SlurmClusterOptions, runtime_options: RuntimeOptions) -> None:
    if options.slurm:
        if runtime_options.scheduler:
            raise UsageError("Give either --slurm or --scheduler, not both.")
        return
    for name, declaration in options.declared().items():
        if getattr(options, name) and was_typed(name):
            raise UsageError(f"{declaration.flag} is for --slurm. Add that, or leave it out.")


def _is_first_rank() -> bool:
    from clickmill.runtime.slurm.rank_info import RankInfo

    return RankInfo.from_environment().rank == 0
