"""The commands of the `clickmill` program, and its entry point.

A command here is its name and its help. Its options and its work are in `jobs/<command>/`, and
none of that is imported until the command is used.
"""

import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import clickmill
from clickmill.cli.parameters import DeclaredCommand, parse_options

if TYPE_CHECKING:
    from clickmill.jobs.declaration import Options
    from clickmill.jobs.stats.result import StatsResult

GC_THRESHOLD = 100_000
"""This is more objects than a job's imports make, so no garbage collection has to walk them."""
BLAS_SPIN_EXPONENT = "16"
"""An idle thread of NumPy's BLAS spins for 2 to this power of cycles, and then sleeps.

At the default of 28, each takes a core for 0.1 s when NumPy is imported and after each product.
"""

_optional_inputs = click.argument("inputs", nargs=-1, metavar="[INPUT]...")

Callback = Callable[[], None]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(clickmill.__version__, prog_name="clickmill")
def commands() -> None:
    """Turn click logs into normalized Parquet, exact statistics, clusters and models.

    Start with `clickmill demo`, or with `clickmill run my_log.csv --label clicked`. A workspace
    remembers its days and data options, so an option that is left out keeps its last value. Any
    option can also come from an environment variable, such as CLICKMILL_MIN_COUNT.
    """


def _job_command(
    *,
    name: str | None = None,
    dry_run: bool = False,
    check: bool = False,
    json: bool = True,
    own_workspace: bool = False,
    group: click.Group = commands,
) -> Callable[[Callback], click.Command]:
    """Returns a decorator that adds the command in `jobs/<the function's name>/`.

    `dry_run`, `check` and `json` say whether the command has the flag of that name. With
    `own_workspace`, its default workspace is a subfolder instead of the current folder. `name` is
    what users type, if that is not the function's name, and `group` what they type before it.
    """

    def decorate(callback: Callback) -> click.Command:
        def load_options() -> list[type["Options"]]:
            from clickmill.cli import options
            from clickmill.jobs.command import load_command

            command = load_command(callback.__name__)
            classes: list[type[Options]] = [command.options_type]
            classes.append(
                options.DemoWorkspaceOptions if own_workspace else options.WorkspaceOptions
            )
            if dry_run:
                classes.append(options.DryRunOptions)
            if check:
                classes.append(options.CheckOptions)
            if json:
                classes.append(options.JsonOptions)
            if command.slurm_options_type:
                classes.append(command.slurm_options_type)
            return classes

        add = group.command(name, cls=DeclaredCommand, load_options=load_options)
        command: click.Command = add(callback)
        return command

    return decorate


def _run(name: str) -> Any:
    from clickmill.cli.running import run_command
    from clickmill.jobs.command import load_command

    return run_command(load_command(name))


def _apply_check(stats: "StatsResult | None") -> None:
    """Exits with the status for a crossed limit, if --check was given and there is one."""
    from clickmill.cli.options import CheckOptions
    from clickmill.cli.running import LIMIT_CROSSED

    # The result of a dry run has no limits.
    crossed = getattr(stats, "crossed", ())
    if crossed and parse_options(CheckOptions).check:
        click.echo("\n".join(f"Limit crossed: {finding}" for finding in crossed), err=True)
        sys.exit(LIMIT_CROSSED)


def _exit_if_held_back(result: Any) -> None:
    """Exits with the status for a crossed limit, if a comparison kept a version from going live."""
    from clickmill.cli.running import LIMIT_CROSSED

    if result is not None and result.held_back:
        version = f"{result.name}/{result.version}"
        click.echo(
            f"{version} did not go live. {result.comparison}\n"
            f"To use it anyway, run `clickmill promote --model {version}`.",
            err=True,
        )
        sys.exit(LIMIT_CROSSED)


@_job_command(own_workspace=True)
def demo() -> None:
    """Write synthetic days, and run the whole pipeline on them."""
    _run("demo")


@_job_command(dry_run=True, check=True)
@_optional_inputs
def run() -> None:
    """Do whatever is not done yet of download, prepare, stats, cluster and report.

    Each INPUT is a file, a folder, a glob or a URL, of text, archives or Parquet. The inputs add to
    the days in crit_orig/ and to those that earlier commands named.
    """
    _apply_check(getattr(_run("run"), "stats", None))


@_job_command(dry_run=True)
def download() -> None:
    """Download days into crit_orig/, and verify them.

    It uses HF_TOKEN and HF_ENDPOINT if they are set. In --source, {day} stands for a day's number.
    """
    _run("download")


@_job_command()
def decompress() -> None:
    """Unpack the archives in crit_orig/. Other commands can also read them as they are."""
    _run("decompress")


@_job_command(dry_run=True)
@_optional_inputs
def prepare() -> None:
    """Write normalized Parquet, and the Transform that made it.

    Each INPUT is a file, a folder, a glob or a URL, of text, archives or Parquet. The inputs add to
    the days in crit_orig/ and to those that earlier commands named.
    """
    _run("prepare")


@_job_command(name="schema", json=False)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
def infer_schema() -> None:
    """Print a schema for your own log, to edit and give to --schema.

    It is inferred from the first rows. A comment gives the evidence for each guess.
    """
    from clickmill.cli.running import exiting_on_errors, parse_invocation
    from clickmill.jobs.command import load_command

    command = load_command("infer_schema")
    with exiting_on_errors():
        result = command.load_execute()(parse_invocation(command))
    click.echo(result.text, nl=False)


@commands.command()
@click.argument("name", required=False)
def recipe(name: str | None) -> None:
    """List the built-in recipes, or print one as a file to edit and give to --recipe."""
    from clickmill.transform.recipe import built_in_description, built_in_recipes

    texts = built_in_recipes()
    if name is None:
        for recipe_name in texts:
            click.echo(f"{recipe_name:<11}{built_in_description(recipe_name)}")
    elif name in texts:
        click.echo(texts[name], nl=False)
    else:
        raise click.BadParameter(f"Choose from: {', '.join(texts)}.", param_hint="NAME")


@_job_command(dry_run=True, check=True)
@_optional_inputs
def stats() -> None:
    """Write and show exact statistics of the raw values."""
    _apply_check(_run("stats"))


@_job_command(dry_run=True)
def cluster() -> None:
    """Cluster all prepared rows, with KMeans or DBSCAN."""
    _run("cluster")


@_job_command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
def assign() -> None:
    """Give any raw rows their clusters, with a saved clustering."""
    _run("assign")


@_job_command()
def report() -> None:
    """Write the statistics and any clusters to report.html, which opens without a network."""
    _run("report")


@_job_command()
def export() -> None:
    """Write the prepared rows in another trainer's format, or write a model for Triton."""
    _run("export")


@_job_command()
def synth() -> None:
    """Write synthetic days to crit_orig/, shaped like the Criteo Terabyte logs."""
    _run("synth")


@_job_command()
def doctor() -> None:
    """Describe this machine, and compare its GPUs with its CPU in every step.

    The exit status is 1 if they differ, or if --backend gpu finds no GPU that works.
    """
    from clickmill.cli.running import FAILED

    if not _run("doctor").healthy:
        sys.exit(FAILED)


@_job_command()
def train() -> None:
    """Train a click model on the prepared days, and add a new version to models/.

    The version goes live unless it is clearly worse than the live one. It then stays a candidate,
    and the exit status is 3.
    """
    _exit_if_held_back(_run("train"))


@_job_command()
@click.argument("inputs", nargs=-1, required=True, metavar="MODEL...")
def evaluate() -> None:
    """Compare model versions on the same labelled rows, with intervals.

    Each MODEL is NAME for the live version, NAME/VERSION, NAME/FIRST-LAST, NAME/* or a folder.
    """
    _run("evaluate")


@_job_command()
def promote() -> None:
    """Make a version of a model the live one. Running servers follow."""
    _exit_if_held_back(_run("promote"))


@_job_command(name="models")
def list_models() -> None:
    """List the versions in models/ with their states and scores, and delete old ones."""
    _run("list_models")


@_job_command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
def predict() -> None:
    """Score click logs, with or without labels."""
    _run("predict")


@_job_command(json=False)
def serve() -> None:
    """Serve every model in models/ over the Open Inference Protocol, as Triton does."""
    from clickmill.cli.running import exiting_on_errors, parse_invocation
    from clickmill.jobs.serve.options import COMMAND
    from clickmill.runtime.stopping import run_stoppable
    from clickmill.serving.settings import STOP_SIGNALS

    # A signal is how a server is meant to end, so it counts as success.
    with exiting_on_errors(), suppress(KeyboardInterrupt):
        invocation = parse_invocation(COMMAND)
        run_stoppable(lambda: COMMAND.load_execute()(invocation), STOP_SIGNALS)


@_job_command()
def publish() -> None:
    """Load a model's embeddings into Redis, for `serve --store`."""
    _run("publish")


@_job_command()
def rollback() -> None:
    """Make an earlier version of a model the live one. Running servers follow."""
    _run("rollback")


@commands.group()
def graph() -> None:
    """Learn a vector for each node of a graph, such as that of users and the items they click."""


@_job_command(name="build", group=graph)
def graph_build() -> None:
    """Store a graph in graph/, from files of edges and nodes or from two columns of the workspace.

    With --parts alone, it divides the stored graph anew.
    """
    _run("graph_build")


@_job_command(name="train", group=graph)
def graph_train() -> None:
    """Train GraphSAGE on the graph, and write the nodes' vectors to graph/embeddings.parquet."""
    _run("graph_train")


@_job_command(name="neighbours", group=graph)
@click.argument("inputs", nargs=-1, required=True, metavar="NODE")
def graph_neighbours() -> None:
    """List the nodes whose vectors are nearest to that of NODE.

    Write COLUMN=VALUE for a value that both columns of the graph have.
    """
    _run("graph_neighbours")


def _dask_main_options() -> list[type["Options"]]:
    from clickmill.cli.dask_main import DaskMainOptions, DaskMainSlurmOptions
    from clickmill.cli.options import JsonOptions, WorkspaceOptions

    return [DaskMainOptions, WorkspaceOptions, JsonOptions, DaskMainSlurmOptions]


@commands.command("dask-main", cls=DeclaredCommand, load_options=_dask_main_options)
def dask_main() -> None:
    """Cluster crit_parquet/ as dask_main.py did: with k = 8 and seed 100, or with eps 0.5."""
    from clickmill.cli.dask_main import run_dask_main

    run_dask_main()


@commands.group()
def slurm() -> None:
    """Run any command on the nodes of a Slurm cluster."""


def _script_options() -> list[type["Options"]]:
    from clickmill.cli.slurm_options import BatchOptions

    return [BatchOptions]


def _submit_options() -> list[type["Options"]]:
    from clickmill.cli.slurm_options import SubmitOptions

    return [SubmitOptions]


_job_argument = click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
_UP_TO_COMMAND = {"allow_interspersed_args": False}
"""Makes click leave the flags after COMMAND to that command."""


@slurm.command(cls=DeclaredCommand, load_options=_script_options, context_settings=_UP_TO_COMMAND)
@_job_argument
def script() -> None:
    """Print the batch script that `submit` would submit."""
    from clickmill.cli.slurm import print_script

    print_script()


@slurm.command(cls=DeclaredCommand, load_options=_submit_options, context_settings=_UP_TO_COMMAND)
@_job_argument
def submit() -> None:
    """Submit a command as a batch job, and print the job's id.

    For example: clickmill slurm submit --nodes 4 --gpus-per-node 8 -- run --base-dir DIR
    """
    from clickmill.cli.slurm import submit_job

    submit_job()


def main() -> None:
    """Runs the command that `sys.argv` names, and exits with its status."""
    gc.set_threshold(GC_THRESHOLD)
    # Dask logs tracebacks for a stop or a lost connection, which the commands explain themselves.
    logging.getLogger().addHandler(logging.NullHandler())
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", BLAS_SPIN_EXPONENT)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack some letters of a file's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        commands(prog_name="clickmill")
    finally:
        gc.freeze()  # This saves the interpreter a last walk through all that Dask imported.
