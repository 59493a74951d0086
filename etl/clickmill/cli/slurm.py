"""`clickmill slurm`: writes a job's batch script, and submits it."""

import glob
import itertools
import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from clickmill.cli import options
from clickmill.cli.options import option
from clickmill.cli.running import STOPPED, reporting
from clickmill.errors import UsageError
from clickmill.runtime import trust
from clickmill.runtime.stopping import stoppable

_COUNT = click.IntRange(min=1)
_PASSED_ON = *options.SLURM_OPTIONS, "ucx", "trusted_network"
"""These options of `submit` reach the job as variables."""

_batch_options = options.together(
    option("--nodes", "Nodes.  [default: 1]", "N", type=_COUNT),
    option("--gpus-per-node", "GPUs on each, such as 8 or a100:8.", "[TYPE:]N"),
    option("--cpus-per-node", "Cores on each.  [default: whole nodes]", "N", type=_COUNT),
    option("--mem", "Memory on each, such as 64G.  [default: the site's]", "SIZE"),
    option("--partition", "The partition.", "NAME"),
    option("--account", "The account to charge.", "NAME"),
    option("--time", "The time limit, such as 4:00:00.", "TIME"),
    option("--requeue", "At the time limit, queue the job again to go on.", is_flag=True),
    options.roles,
    options.ucx,
    option("--container", "Run every role in this image.", "IMAGE"),
    option(
        "--container-runtime",
        "[default: apptainer for a .sif, a folder or a URL, else pyxis]",
        type=click.Choice(["apptainer", "pyxis"]),
    ),
    option("--mount", "One more folder for the container to see.", "DIR", repeated=True),
    option(
        "--setup", "A shell line to run first, such as 'module load cuda'.", "LINE", repeated=True
    ),
    option(
        "--sbatch", "Add or replace an #SBATCH line: --sbatch=--qos=high.", "LINE", repeated=True
    ),
    option("--drop-sbatch", "Leave out an #SBATCH line, such as exclusive.", "NAME", repeated=True),
    click.argument("command", nargs=-1, required=True, metavar="-- COMMAND..."),
)
_UP_TO_COMMAND = {"allow_interspersed_args": False}


@click.group()
def slurm() -> None:
    """Run any command on the nodes of a Slurm cluster."""


@slurm.command(context_settings=_UP_TO_COMMAND)
@_batch_options
def script(**given: Any) -> None:
    """Print the batch script that `submit` would submit."""
    with reporting():
        # As bytes, the paths in it stay right whatever the encoding of the terminal.
        click.echo(os.fsencode(_script(given)), nl=False)


@slurm.command(context_settings=_UP_TO_COMMAND)
@option("--wait", "Follow the job's log, and end with its status.", is_flag=True)
@_batch_options
def submit(wait: bool | None, **given: Any) -> None:
    """Submit a command as a batch job, and print the job's id.

    For example: clickmill slurm submit --nodes 4 --gpus-per-node 8 -- run --base-dir DIR
    """
    from clickmill.runtime.slurm import submitting

    with reporting():
        job = submitting.submit(_script(given))
        log = (submitting.describe(job) or {}).get("StdErr", "where Slurm puts it")
        where = f" to the cluster {job.cluster}" if job.cluster else ""
        click.echo(f"Submitted job {job.id}{where}. Its log: {log}", err=True)
        if wait and "%" in os.path.basename(log):
            click.echo("Warning: only a log whose name has no % but %j can be followed.", err=True)
        if not wait:
            click.echo(job.id)
            return
        try:
            sys.exit(stoppable(lambda: submitting.follow(job), [signal.SIGINT]))
        except KeyboardInterrupt:
            cancel = shlex.join(job.command("scancel"))
            click.echo(f"Job {job.id} goes on. `{cancel}` stops it.", err=True)
            sys.exit(STOPPED)


def _script(given: dict[str, Any]) -> str:
    from clickmill.runtime.slurm.batch import Batch
    from clickmill.runtime.slurm.rank_info import Roles

    command = given["command"][given["command"][0] == "clickmill" :]
    job = _parsed(command, given)
    layout = {name: bool(job.get(name)) for name in ("dedicated_head", "dedicated_client")}
    given["gpus_per_node"] = given["gpus_per_node"] or str(job.get("gpus_per_node") or 0)
    names_nodes = any(re.match(r"(#SBATCH\s+)?(-N|--nodes)", line) for line in given["sbatch"])
    nodes = sum(layout.values()) + 1 if names_nodes else given["nodes"] or 1
    if nodes > 1:
        _check_trust(command[0], job)
    directives = {
        "nodes": given["nodes"] or 1,
        "exclusive": not given["cpus_per_node"],
        "cpus-per-task": given["cpus_per_node"],
        "gpus-per-node": None if given["gpus_per_node"] == "0" else given["gpus_per_node"],
        **{name: given[name] for name in ("mem", "partition", "account", "time", "requeue")},
        **({"output": "clickmill-%j.json", "error": "clickmill-%j.log"} if job["json"] else {}),
    }
    passed_on = {name: given[name] for name in _PASSED_ON if given[name]}
    program, setup = [sys.executable, "-P", "-m", "clickmill"], list(given["setup"])
    if given["container"]:
        program = [*_in_container(given, job), "clickmill"]
        made = [_absolute(job[name]) for name in ("base_dir", "scratch_dir") if job.get(name)]
        setup.append(shlex.join(["mkdir", "-p", *map(str, made)]))
    elif given["mount"] or given["container_runtime"]:
        raise UsageError("--mount and --container-runtime are for --container. Name an image.")
    return Batch(
        command=[*program, *command],
        directives=directives,
        variables={options.variable(n): str(v) for n, v in {"slurm": True, **passed_on}.items()},
        added=given["sbatch"],
        dropped=given["drop_sbatch"],
        setup=setup,
        client_rank=Roles.among(nodes, **layout).client,
    ).script()


def _parsed(command: Sequence[str], given: dict[str, Any]) -> dict[str, Any]:
    """The job's options, checked now rather than after hours in the queue."""
    from clickmill.jobs.options import OF_COMMAND, RunOptions
    from clickmill.jobs.validation import checked

    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    jobs = {name: each for name, each in root.command.commands.items() if _is_job(each)}
    if not command or command[0] not in jobs:
        raise UsageError(
            f"{shlex.join(command[:1])} is no clickmill job.\n"
            f"After --, give one of: {', '.join(jobs)}."
        )
    with jobs[command[0]].make_context(command[0], list(command[1:]), parent=root) as context:
        job = context.params
    if job.get("scheduler") or job.get("slurm") is False:
        raise UsageError(
            "A submitted job runs on its own nodes. Leave out --scheduler and --slurm."
        )
    for name in (n for n in _PASSED_ON if given[n] and n not in job):
        raise UsageError(f"{command[0]} has no use for --{name.replace('_', '-')}. Leave it out.")
    job |= {n: given[n] for n in _PASSED_ON if given[n] and not job.get(n)}
    kind = OF_COMMAND.get(command[0], RunOptions)
    known = {name: job[name] for name in job if name in kind.__optional_keys__}
    checked(known | ({"days": 0} if command[0] == "dask-main" else {}), kind)
    return job


def _check_trust(command: str, job: dict[str, Any]) -> None:
    """A job on several nodes would refuse this too, but only after its wait in the queue."""
    if command == "train":
        trust.require_trusted_network(trust.TRAINING, job["trusted_network"])
    elif job.get("solver") == "cuml" and job.get("algorithm") != "dbscan":
        trust.require_trusted_network(trust.CUML, job["trusted_network"])


def _is_job(command: click.Command) -> bool:
    return any(parameter.name == "slurm" for parameter in command.params)


def _in_container(given: dict[str, Any], job: dict[str, Any]) -> list[str]:
    from clickmill.runtime.slurm.containers import container_prefix, runtime_for

    paths = [job[name] for name in ("base_dir", "scratch_dir", "transform") if job.get(name)]
    folders = [_absolute(path) for path in (*paths, *given["mount"])]
    folders += [_absolute(job["out"]).parent] if job.get("out") else []
    for name in (
        *job.get("inputs", ()),
        *filter(None, map(job.get, ("recipe", "config", "model", "from_model"))),
    ):
        plain = Path(*itertools.takewhile(lambda p: not glob.has_magic(p), _absolute(name).parts))
        if "://" not in name and plain.exists():
            folders.append(plain if plain.is_dir() else plain.parent)
    image, gpus = given["container"], given["gpus_per_node"] != "0"
    asks_for_gpus = gpus or any("gpu" in line for line in given["sbatch"])
    runtime = given["container_runtime"] or runtime_for(image)
    folders += [folder.resolve() for folder in folders]
    return container_prefix(image, runtime, folders, gpus=asks_for_gpus)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
