"""Builds the Slurm batch script that runs a clickmill command."""

import glob
import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from clickmill.cli.options import JsonOptions
from clickmill.cli.parameters import DeclaredCommand, leaf_commands, parse_options
from clickmill.cli.running import parse_base_dir
from clickmill.cli.slurm_options import BatchOptions, ForwardedOptions
from clickmill.errors import UsageError
from clickmill.jobs.declaration import Mount, Options
from clickmill.jobs.options import ScratchOptions, SlurmClusterOptions
from clickmill.jobs.validation import comma_separated
from clickmill.runtime.slurm.batch import BatchScript
from clickmill.runtime.slurm.containers import container_prefix, runtime_for
from clickmill.runtime.slurm.rank_info import Roles

_NO_GPUS = "0"


@dataclass(frozen=True)
class _SubmittedCommand:
    """The validated command line of the job."""

    options: Options
    slurm_options: SlurmClusterOptions
    base_dir: str
    inputs: tuple[str, ...]
    prints_json: bool


def batch_script(batch: BatchOptions, arguments: Sequence[str]) -> str:
    """Returns the script that runs `clickmill` with these arguments on every node.

    The arguments are validated now, so that a mistake does not show after hours in the queue.
    """
    job = _parse_job(arguments, batch)
    job.options.check_workspace(job.base_dir)
    dedicated_head = job.slurm_options.dedicated_head
    dedicated_client = job.slurm_options.dedicated_client
    nodes = batch.nodes
    if any(re.match(r"(#SBATCH\s+)?(-N|--nodes)", line) for line in batch.sbatch):
        # The user's own line sets the number, so assume the fewest nodes that the roles need.
        nodes = 1 + [dedicated_head, dedicated_client].count(True)
    if nodes > 1:
        job.options.check_several_nodes()

    # A job's own --gpus-per-node also asks Slurm for those GPUs.
    gpus = batch.gpus_per_node or str(getattr(job.options, "gpus_per_node", None) or _NO_GPUS)
    directives = {
        "nodes": batch.nodes,
        "exclusive": not batch.cpus_per_node,
        "cpus-per-task": batch.cpus_per_node,
        "gpus-per-node": None if gpus == _NO_GPUS else gpus,
        "mem": batch.mem,
        "partition": batch.partition,
        "account": batch.account,
        "time": batch.time,
        "requeue": batch.requeue,
    }
    if job.prints_json:
        directives |= {"output": "clickmill-%j.json", "error": "clickmill-%j.log"}

    program = [sys.executable, "-P", "-m", "clickmill"]
    setup = list(batch.setup)
    if batch.container:
        uses_gpus = gpus != _NO_GPUS or any("gpu" in line for line in batch.sbatch)
        runtime = batch.container_runtime or runtime_for(batch.container)
        folders = _folders_to_mount(job, batch)
        program = [
            *container_prefix(batch.container, runtime, folders, gpus=uses_gpus),
            "clickmill",
        ]
        setup.append(shlex.join(["mkdir", "-p", *map(str, _folders_to_create(job))]))

    roles = Roles.assign(nodes, dedicated_head=dedicated_head, dedicated_client=dedicated_client)
    return BatchScript(
        command=[*program, *arguments],
        directives=directives,
        variables=_variables(batch),
        added=batch.sbatch,
        dropped=batch.drop_sbatch,
        setup=setup,
        client_rank=roles.client,
    ).render()


def _forwarded_values(batch: BatchOptions) -> dict[str, object]:
    """Returns the forwarded options that are set, by name."""
    values = {name: getattr(batch, name) for name in ForwardedOptions.declared()}
    return {name: value for name, value in values.items() if value}


def _variables(batch: BatchOptions) -> dict[str, str]:
    variables = {SlurmClusterOptions.declared()["slurm"].variable: "True"}
    for name, value in _forwarded_values(batch).items():
        variables[batch.declared()[name].variable] = comma_separated(value)
    return variables


def _parse_job(arguments: Sequence[str], batch: BatchOptions) -> _SubmittedCommand:
    """Parses the job's command line as the job will, with the forwarded options in effect."""
    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    commands = dict(leaf_commands(root.command))
    word_count = 2 if " ".join(arguments[:2]) in commands else 1
    name = " ".join(arguments[:word_count])
    command = commands.get(name)
    if not isinstance(command, DeclaredCommand) or not _runs_under_slurm(command):
        jobs = [job for job, other in commands.items() if _runs_under_slurm(other)]
        raise UsageError(
            f"{shlex.quote(name)} is not a clickmill job.\n"
            f"After --, give one of: {', '.join(jobs)}."
        )
    with command.make_context(name, list(arguments[word_count:]), parent=root) as context:
        if context.params.get("scheduler") or context.params["slurm"] is False:
            raise UsageError(
                "A submitted job runs on its own nodes. Leave out --scheduler and --slurm."
            )
        for option_name, value in _forwarded_values(batch).items():
            if option_name not in context.params:
                flag = batch.declared()[option_name].flag
                raise UsageError(f"{name} has no use for {flag}. Leave it out.")
            context.params[option_name] = context.params[option_name] or value
        return _SubmittedCommand(
            options=parse_options(command.load_options()[0], context),
            slurm_options=parse_options(SlurmClusterOptions, context),
            base_dir=parse_base_dir(context),
            inputs=context.params.get("inputs", ()),
            prints_json=parse_options(JsonOptions, context).json,
        )


def _runs_under_slurm(command: click.Command) -> bool:
    return isinstance(command, DeclaredCommand) and "slurm" in command.declared()


def _folders_to_create(job: _SubmittedCommand) -> list[Path]:
    """Returns the folders that the job would create, but which must exist to be mounted."""
    scratch_dir = job.options.select(ScratchOptions).scratch_dir
    return [_absolute(path) for path in (job.base_dir, scratch_dir) if path]


def _folders_to_mount(job: _SubmittedCommand, batch: BatchOptions) -> list[Path]:
    """Returns every folder that the job reads or writes, both as named and with links resolved."""
    folders = [_absolute(path) for path in (job.base_dir, *batch.mount)]
    inputs = list(job.inputs)
    declarations = job.options.declared()
    for name, value in job.options.given_values().items():
        match declarations[name].mount:
            case Mount.FOLDER:
                folders.append(_absolute(value))
            case Mount.PARENT:
                folders.append(_absolute(value).parent)
            case Mount.IF_LOCAL:
                inputs += value if isinstance(value, tuple) else [value]
    for name in inputs:
        parts = itertools.takewhile(lambda part: not glob.has_magic(part), _absolute(name).parts)
        path = Path(*parts)
        if "://" not in name and path.exists():
            folders.append(path if path.is_dir() else path.parent)
    return folders + [folder.resolve() for folder in folders]


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
