"""Carries a command out: signals, the runtime, the printed result and the exit status."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

import clickmill
from clickmill.cli.options import SLURM_OPTIONS
from clickmill.runtime.executors.local import standing_by
from clickmill.runtime.stopping import stoppable

FAILED, BAD_USAGE, CROSSED, STOPPED = 1, 2, 3, 75
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
WITHOUT_KERNELS = (
    "download",
    "decompress",
    "doctor",
    "export",
    "plan",
    "publish",
    "rollback",
    "train",
)


def carry_out(name: str, given: dict[str, Any], job: Callable[..., Any] | None = None) -> Any:
    """`job` is the API's function of that name, unless one is given."""
    as_json, is_ranked = given.pop("json"), given.pop("slurm", None)
    is_check = given.pop("check", None)
    if given.pop("dry_run", None):
        name, given, job = "plan", given | {"job": name}, None

    def work() -> Any:
        result = _call(name, given, job, is_ranked=bool(is_ranked))
        if result is not None:
            from clickmill.cli.summary import show

            show(result, as_json=as_json, quiet=given["quiet"])
        return result

    with reporting():
        result = stoppable(work, STOP_SIGNALS)
    if is_check and (crossed := getattr(getattr(result, "stats", result), "crossed", ())):
        click.echo("\n".join(f"Limit crossed: {text}" for text in crossed), err=True)
        sys.exit(CROSSED)
    return result


def _call(
    name: str, given: dict[str, Any], job: Callable[..., Any] | None, *, is_ranked: bool
) -> Any:
    if given.get("nvtabular_python") and _was_typed("nvtabular_python"):
        given["engine"] = given["engine"] or "nvtabular"
    if is_ranked and given.get("scheduler"):
        raise clickmill.UsageError("Give either --slurm or --scheduler, not both.")
    if is_ranked and name != "plan":
        from clickmill.jobs.under_slurm import run_ranked

        return run_ranked(name, job or getattr(clickmill, name), given)
    if is_ranked:  # One rank plans, as for one node.
        from clickmill.runtime.slurm.rank_info import Place

        if Place.find().rank:
            return None
    for option in SLURM_OPTIONS:
        if given.pop(option, None) and not is_ranked and _was_typed(option):
            raise clickmill.UsageError(f"--{option.replace('_', '-')} is for --slurm. Add that.")
    is_elsewhere = given.get("scheduler") or given.get("backend") == "gpu" or given.get("gpus")
    uses_local_workers = name not in WITHOUT_KERNELS and not is_elsewhere
    with standing_by() if uses_local_workers else contextlib.nullcontext():
        return (job or getattr(clickmill, name))(**given)


def _was_typed(option: str) -> bool:
    """A site may set a variable for all jobs, also for those on one machine."""
    source = click.get_current_context().get_parameter_source(option)
    return source == click.core.ParameterSource.COMMANDLINE


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except clickmill.ClickmillError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(BAD_USAGE if isinstance(error, clickmill.UsageError) else FAILED)
    except KeyboardInterrupt:
        click.echo("Stopped. Finished work is kept, and the same command continues.", err=True)
        sys.exit(STOPPED)
