"""`clickmill dask-main`: the flags of the older script dask_main.py, with their meanings."""

import os
from typing import Any

import click

import clickmill
from clickmill.cli import options
from clickmill.cli.options import option
from clickmill.cli.running import carry_out

SETTINGS: dict[str, dict[str, Any]] = {
    "KMeans": {"algorithm": "kmeans", "k": 8, "seed": 100},
    "DBSCAN": {"algorithm": "dbscan", "eps": 0.5, "min_samples": 5, "seed": 100},
}


def _truth(flag: str, text: str, default: bool | None = False) -> options.Decorator:
    """The script took any word for true, False among them."""
    return option(
        flag, text, "True|False", type=click.BOOL, is_flag=False, flag_value="True", default=default
    )


@click.command("dask-main")
@_truth("--download-criteo", "Download the days, and exit.")
@option("--number-days", "Download days 0 to N-1.", "N", type=click.IntRange(1), default=2)
@option("--source", "A mirror of day_N.gz files.  [default: the Hugging Face Hub]", "URL")
@_truth("--decompress-criteo", "Unpack crit_orig/, and exit.")
@_truth("--parquet-prepared", "False converts crit_orig/ first.  [default: True]", default=True)
@option("--gpus-per-node", "Use at most so many.  [default: all]", "N", type=click.IntRange(0))
@option(
    "--clustering-algorithm",
    "[default: KMeans]",
    type=click.Choice(list(SETTINGS), case_sensitive=False),
    default="KMeans",
)
@options.common(slurm=_truth("--slurm", "Take a role in this srun step.", default=None))
def dask_main(
    download_criteo: bool,
    number_days: int,
    source: str | None,
    decompress_criteo: bool,
    parquet_prepared: bool,
    gpus_per_node: int | None,
    clustering_algorithm: str,
    **given: Any,
) -> None:
    """Cluster crit_parquet/ as dask_main.py did: with k = 8 and seed 100, or with eps 0.5."""

    def fetch(**common: Any) -> Any:
        if download_criteo:
            return clickmill.download(range(number_days), source=source, **common)
        return clickmill.decompress(**common)

    def cluster(**common: Any) -> Any:
        from clickmill.prepared.days import has_foreign_parquet

        if not parquet_prepared and not has_foreign_parquet(common["base_dir"]):
            clickmill.prepare(**common)
        return clickmill.cluster(**SETTINGS[clustering_algorithm], **common)

    if download_criteo and decompress_criteo:
        click.echo("Warning: --download-criteo exits once it is done. Unpack afterwards.", err=True)
    if gpus_per_node is not None:
        _show_only(gpus_per_node)
    if download_criteo or decompress_criteo:
        carry_out("download", given, fetch)
    else:
        carry_out("cluster" if parquet_prepared else "run", given, cluster)


def _show_only(gpus: int) -> None:
    """Unlike --gpus, this does not insist on a GPU: old job scripts always give the flag."""
    from clickmill.backends.gpu.environment import VISIBLE, visible_ids

    granted = visible_ids()
    os.environ[VISIBLE] = ",".join(map(str, (range(gpus) if granted is None else granted[:gpus])))
