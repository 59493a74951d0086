"""The commands. Nothing heavy is imported until one of them runs."""

import gc
import io
import logging
import os
import sys
from typing import Any

import click

import clickmill
from clickmill.cli import models, options, serving
from clickmill.cli.dask_main import dask_main
from clickmill.cli.running import FAILED, carry_out
from clickmill.cli.slurm import slurm

GC_THRESHOLD = 50_000
"""At the default of 700, collections take a tenth of the time that imports do."""

DEMO_FOLDER = "clickmill-demo"
DEMO_DAYS, DEMO_ROWS = "0-2", 300_000


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(clickmill.__version__, prog_name="clickmill")
def commands() -> None:
    """Criteo click logs to normalized Parquet, exact statistics and clusters.

    Start with `clickmill demo`. A workspace remembers its days and data options, so an option that
    is left out keeps its last value. Any option can also come from a variable, such as
    CLICKMILL_MIN_COUNT.
    """


@commands.command()
@options.common(DEMO_FOLDER)
def demo(**given: Any) -> None:
    """Make synthetic days, and run the whole job on them."""

    def job(**common: Any) -> Any:
        clickmill.synth(days=DEMO_DAYS, rows=DEMO_ROWS, **common)
        return clickmill.run(**common)

    carry_out("demo", given, job)


@commands.command()
@options.inputs
@options.downloading
@options.preparing
@options.describing
@options.clustering
@options.working
@options.common()
def run(**given: Any) -> None:
    """Do whatever is not done yet of download, prepare, stats, cluster and report.

    INPUT is files, folders, globs or URLs of text, archives or Parquet. It adds to the days in
    crit_orig/ and those named before.
    """
    carry_out("run", given)


@commands.command()
@options.downloading
@options.dry_run
@options.common()
def download(**given: Any) -> None:
    """Fetch days into crit_orig/, and check them.

    It honours HF_TOKEN and HF_ENDPOINT. In --source, {day} stands for the day's number.
    """
    carry_out("download", given)


@commands.command()
@options.option("--keep", "Keep each archive beside its unpacked files.", is_flag=True)
@options.common()
def decompress(**given: Any) -> None:
    """Unpack the archives in crit_orig/. Other commands can also read them as they are."""
    carry_out("decompress", given)


@commands.command()
@options.inputs
@options.preparing
@options.working
@options.common()
def prepare(**given: Any) -> None:
    """Write normalized Parquet, and the Transform that made it.

    INPUT is files, folders, globs or URLs of text, archives or Parquet. It adds to the days in
    crit_orig/ and those named before.
    """
    carry_out("prepare", given)


@commands.command()
@click.argument("name", required=False)
def recipe(name: str | None) -> None:
    """List the built-in recipes, or print one as a file to edit and give to --recipe."""
    from clickmill.transform.recipe import built_in_description, built_in_recipes

    texts = built_in_recipes()
    if name is None:
        for each in texts:
            click.echo(f"{each:<11}{built_in_description(each)}")
    elif name in texts:
        click.echo(texts[name], nl=False)
    else:
        raise click.BadParameter(f"Choose from: {', '.join(texts)}.", param_hint="NAME")


@commands.command()
@options.inputs
@options.describing
@options.working
@options.common()
def stats(**given: Any) -> None:
    """Write and show exact statistics of the raw values."""
    carry_out("stats", given)


@commands.command()
@options.clustering
@options.working
@options.common()
def cluster(**given: Any) -> None:
    """Cluster all prepared rows, by KMeans or DBSCAN."""
    carry_out("cluster", given)


@commands.command()
@options.scratch
@options.common()
def report(**given: Any) -> None:
    """Write report.html: the statistics and any clusters, in one file that needs no network."""
    carry_out("report", given)


@commands.command()
@options.exporting
@options.scratch
@options.common()
def export(**given: Any) -> None:
    """Write the prepared rows in the files that another trainer reads, or a model for Triton."""
    carry_out("export", given)


@commands.command()
@options.option("--days", "Day numbers.  [default: 0-1]", "DAYS")
@options.option("--rows", "Rows in each day.  [default: 1000000]", "N", type=int)
@options.option("--format", "How days are stored.  [default: text]", "text|gzip|parquet")
@options.option("--seed", "The same seed gives the same rows.  [default: 0]", "N", type=int)
@options.common()
def synth(**given: Any) -> None:
    """Write synthetic, Terabyte-shaped days to crit_orig/."""
    carry_out("synth", given)


@commands.command()
@options.workspace()
@options.backend
@options.printing
def doctor(**given: Any) -> None:
    """Describe this machine, and compare its GPUs with its CPU in every step.

    The status is 1 if they differ, or if --backend gpu finds no GPU that works.
    """
    if not carry_out("doctor", given).healthy:
        sys.exit(FAILED)


for command in slurm, dask_main, *models.COMMANDS, *serving.COMMANDS:
    commands.add_command(command)


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    # Dask logs tracebacks for a stop or a lost connection, which the commands explain themselves.
    logging.getLogger().addHandler(logging.NullHandler())
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        commands(prog_name="clickmill")
    finally:
        gc.freeze()  # Spares the interpreter a last walk through all that Dask imported.
