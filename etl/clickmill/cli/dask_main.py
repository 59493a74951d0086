"""`clickmill dask-main` accepts the flags of the older script dask_main.py, with their meanings."""

import os
from dataclasses import dataclass, replace
from typing import Any

import click

from clickmill.cli.parameters import parse_options
from clickmill.cli.running import exiting_on_errors, parse_base_dir, run_job
from clickmill.jobs.cluster.options import COMMAND as CLUSTER
from clickmill.jobs.cluster.options import DBSCAN, KMEANS
from clickmill.jobs.command import Command, Invocation
from clickmill.jobs.declaration import option, same_as
from clickmill.jobs.decompress.options import COMMAND as DECOMPRESS
from clickmill.jobs.download.options import COMMAND as DOWNLOAD
from clickmill.jobs.download.options import DownloadOptions
from clickmill.jobs.options import RuntimeOptions, SlurmClusterOptions, SlurmOptions
from clickmill.jobs.prepare.options import COMMAND as PREPARE
from clickmill.jobs.validation import SWITCH, one_of, whole_number

# The values that the script had in its code.
SEED = 100
K = 8
EPS = 0.5
MIN_SAMPLES = 5

_TRUE_OR_FALSE = replace(
    SWITCH, metavar="True|False", command_line_type=bool, is_flag=False, bare_value="True"
)
"""A switch that may be followed by a word. The script took any word for true, even False."""
_ALGORITHM = replace(
    one_of(KMEANS, DBSCAN),
    parse=lambda value: one_of(KMEANS, DBSCAN).parse(value.lower()),
    metavar="KMeans|DBSCAN",
)


@dataclass(frozen=True, kw_only=True)
class DaskMainOptions(RuntimeOptions):
    """The script's flags."""

    download_criteo: bool = option(_TRUE_OR_FALSE, "Download the days, and exit.", default=False)
    number_days: int = option(whole_number(1), "Download days 0 to N-1.", default=2)
    source: str | None = same_as(DownloadOptions, "source")
    decompress_criteo: bool = option(_TRUE_OR_FALSE, "Unpack crit_orig/, and exit.", default=False)
    parquet_prepared: bool = option(
        _TRUE_OR_FALSE, "Pass False to prepare crit_orig/ before clustering.", default=True
    )
    gpus_per_node: int | None = option(
        whole_number(0), "Use at most this many GPUs on each node.", shown_default="all"
    )
    clustering_algorithm: str = option(
        _ALGORITHM, "Cluster the rows with this algorithm.", default=KMEANS
    )


@dataclass(frozen=True, kw_only=True)
class DaskMainSlurmOptions(SlurmClusterOptions):
    """The usual Slurm options, except that --slurm may be followed by True or False."""

    slurm: bool = option(_TRUE_OR_FALSE, SlurmOptions.declared()["slurm"].help, default=False)


def run_dask_main() -> None:
    """Runs the commands that the script's flags stand for."""
    with exiting_on_errors():
        options = parse_options(DaskMainOptions)
        slurm_options = parse_options(DaskMainSlurmOptions)
        base_dir = parse_base_dir(click.get_current_context())
    if options.download_criteo and options.decompress_criteo:
        click.echo("Warning: --download-criteo exits once it is done. Unpack afterwards.", err=True)
    if options.gpus_per_node is not None:
        _limit_visible_gpus(options.gpus_per_node)

    def call_of(command: Command[Any]) -> Invocation[Any]:
        return Invocation(command, options.select(command.options_type), base_dir)

    def cluster(invocation: Invocation[Any]) -> Any:
        if options.clustering_algorithm == KMEANS:
            call = invocation.for_command(CLUSTER, algorithm=KMEANS, seed=SEED, k=K)
        else:
            call = invocation.for_command(
                CLUSTER, algorithm=DBSCAN, seed=SEED, eps=EPS, min_samples=MIN_SAMPLES
            )
        return CLUSTER.load_execute()(call)

    def prepare_and_cluster(invocation: Invocation[Any]) -> Any:
        from clickmill.prepared.days import has_external_parquet

        if not has_external_parquet(base_dir):
            PREPARE.load_execute()(invocation)
        return cluster(invocation)

    if options.download_criteo:
        download = call_of(DOWNLOAD).for_command(DOWNLOAD, days=range(options.number_days))
        run_job(download, slurm_options)
    elif options.decompress_criteo:
        run_job(call_of(DECOMPRESS), slurm_options)
    elif options.parquet_prepared:
        run_job(call_of(CLUSTER), slurm_options, cluster)
    else:
        run_job(call_of(PREPARE), slurm_options, prepare_and_cluster)


def _limit_visible_gpus(count: int) -> None:
    """Hides all but the first `count` GPUs from this process and its children.

    Unlike --gpus, this does not insist on a GPU, because old job scripts always give the flag.
    """
    from clickmill.backends.gpu.environment import VISIBLE_DEVICES, visible_ids

    allocated = visible_ids()
    ids = range(count) if allocated is None else allocated[:count]
    os.environ[VISIBLE_DEVICES] = ",".join(map(str, ids))
