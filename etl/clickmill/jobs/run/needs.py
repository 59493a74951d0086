"""Estimates the memory and the disk space that the jobs of `run` take, one after another."""

from collections.abc import Sequence
from dataclasses import replace

from clickmill.jobs.cluster.job import clustering_job
from clickmill.jobs.cluster.needs import clustering_needs
from clickmill.jobs.cluster.options import KMEANS
from clickmill.jobs.cluster.settings import cluster_settings
from clickmill.jobs.prepare.job import Preparation
from clickmill.jobs.requirements import Needs
from clickmill.jobs.run.options import RunOptions
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.jobs.stats.job import stats_needs
from clickmill.workspace.clusterings import clustering_files


def wants_clusters(session: Session[RunOptions]) -> bool:
    """Returns whether `run` clusters the rows. Without numeric columns, it does so on request."""
    manifest = session.workspace.manifest
    is_requested = session.options.given_flags(
        "columns", "k", "name"
    ) or KMEANS in clustering_files(manifest)
    return bool(manifest.schema.dense or (is_requested and manifest.schema.scalar_categorical))


def pipeline_needs(
    session: Session[RunOptions], days: Sequence[DayState], preparation: Preparation | None
) -> dict[str, Needs]:
    """Returns the needs by job name. Where `prepare` runs, it does the counting for `stats`."""
    if not wants_clusters(session):
        return {"prepare": preparation.needs()} if preparation else {}
    if preparation is None:
        return {"stats": stats_needs(session, days), "cluster": clustering_job(session).needs()}
    prepare = preparation.needs()
    rows_change = preparation.drops_days or any("write" in day.work for day in prepare.days)
    if not rows_change:
        return {"prepare": prepare, "cluster": clustering_job(session).needs()}

    # The rows to cluster do not exist yet, so the estimate goes by their number. Its scratch space
    # is counted with `prepare`, so that a lack of it shows before any work is done.
    row_count = sum(day.rows for day in days)
    cluster = clustering_needs(session, cluster_settings(session), row_count)
    if cluster.scratch_bytes > prepare.scratch_bytes - prepare.freed_bytes:
        # Disk use then peaks when the scratch files of `cluster` lie beside the new Parquet.
        scratch_bytes = max(prepare.scratch_bytes, cluster.scratch_bytes)
        freed_bytes = scratch_bytes - cluster.scratch_bytes
        prepare = replace(prepare, scratch_bytes=scratch_bytes, freed_bytes=freed_bytes)
    return {"prepare": prepare, "cluster": replace(cluster, scratch_bytes=0)}
