"""The commands. Nothing heavy is imported until one of them runs."""

import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

import clickmill
from clickmill.cli import options
from clickmill.runtime.local import standing_by

FAILED, BAD_USAGE, STOPPED = 1, 2, 75
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
STOP_AGAIN_SECONDS = 4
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

    _carry_out(job, given)


@commands.command()
@options.inputs
@options.downloading
@options.preparing
@options.clustering
@options.working
@options.common()
def run(**given: Any) -> None:
    """Do whatever is not done yet of download, prepare, stats and cluster.

    INPUT is files, folders, globs or URLs of text, archives or Parquet. It adds to the days in
    crit_orig/ and those named before.
    """
    _carry_out_or_plan("run", given)


@commands.command()
@options.downloading
@options.dry_run
@options.common()
def download(**given: Any) -> None:
    """Fetch days into crit_orig/, and check them.

    It honours HF_TOKEN and HF_ENDPOINT. In --source, {day} stands for the day's number.
    """
    _carry_out_or_plan("download", given, needs_kernels=False)


@commands.command()
@options.option("--keep", "Keep each archive beside its unpacked files.", is_flag=True)
@options.common()
def decompress(**given: Any) -> None:
    """Unpack the archives in crit_orig/. Other commands can also read them as they are."""
    _carry_out(
        lambda **all_options: clickmill.decompress(**all_options), given, needs_kernels=False
    )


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
    _carry_out_or_plan("prepare", given)


@commands.command()
@options.inputs
@options.working
@options.common()
def stats(**given: Any) -> None:
    """Write and show exact statistics of the raw values."""
    _carry_out_or_plan("stats", given)


@commands.command()
@options.clustering
@options.working
@options.common()
def cluster(**given: Any) -> None:
    """Run KMeans over all prepared rows."""
    _carry_out_or_plan("cluster", given)


@commands.command()
@options.option("--days", "Day numbers.  [default: 0-1]", "DAYS")
@options.option("--rows", "Rows in each day.  [default: 1000000]", "N", type=int)
@options.option("--format", "How days are stored.  [default: text]", "text|gzip|parquet")
@options.option("--seed", "The same seed gives the same rows.  [default: 0]", "N", type=int)
@options.common()
def synth(**given: Any) -> None:
    """Write synthetic, Terabyte-shaped days to crit_orig/."""
    _carry_out(lambda **all_options: clickmill.synth(**all_options), given)


@commands.command()
@options.workspace()
@options.backend
@options.printing
def doctor(**given: Any) -> None:
    """Describe this machine, and compare its GPUs with its CPU in every step.

    The status is 1 if they differ, or if --backend gpu finds no GPU that works.
    """
    if not _carry_out(clickmill.doctor, given, needs_kernels=False).healthy:
        sys.exit(FAILED)


def _carry_out_or_plan(name: str, given: dict[str, Any], *, needs_kernels: bool = True) -> None:
    if given.pop("dry_run"):
        name, given, needs_kernels = "plan", given | {"job": name}, False
    _carry_out(
        lambda **all_options: getattr(clickmill, name)(**all_options),
        given,
        needs_kernels=needs_kernels,
    )


def _carry_out(
    job: Callable[..., Any], given: dict[str, Any], *, needs_kernels: bool = True
) -> Any:
    as_json = given.pop("json")
    try:
        _stop_on_signals()
        uses_local_workers = needs_kernels and not given["scheduler"]
        with standing_by() if uses_local_workers else contextlib.nullcontext():
            result = job(**given)
        from clickmill.cli.summary import show

        show(result, as_json=as_json, quiet=given["quiet"])
    except clickmill.ClickmillError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(BAD_USAGE if isinstance(error, clickmill.UsageError) else FAILED)
    except KeyboardInterrupt:
        signal.alarm(0)
        click.echo("Stopped. Finished work is kept, and the same command continues.", err=True)
        sys.exit(STOPPED)
    return result


def _stop_on_signals() -> None:
    def stop(*_: object) -> None:
        # Slurm and impatient people send several. Only the timer may interrupt the cleaning up,
        # or repeat an interruption that a library swallowed.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, stop)
        signal.alarm(STOP_AGAIN_SECONDS)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, stop)


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    # Dask logs tracebacks for a stop or a lost connection, which the commands explain themselves.
    logging.getLogger().addHandler(logging.NullHandler())
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        commands(prog_name="clickmill")
    finally:
        gc.freeze()  # Spares the interpreter a last walk through all that Dask imported.
