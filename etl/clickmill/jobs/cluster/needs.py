"""Estimates the memory and the disk space that clustering a number of rows takes."""

from clickmill.clustering import lloyd
from clickmill.errors import ResourceError
from clickmill.jobs.cluster.options import DBSCAN, FLAG, ClusterSettings
from clickmill.jobs.cluster.settings import dbscan_settings
from clickmill.jobs.requirements import Needs
from clickmill.jobs.session import Session
from clickmill.runtime import sizing
from clickmill.units import format_bytes

CELL_BYTES = 4
STATE_BYTES = 8
"""The size of a row's cluster number and distance bound in memory."""
LABEL_FILE_BYTES = 1
"""The size of a row's cluster number in a compressed Parquet file."""
WORKING_BYTES = 90_000_000
"""What a KMeans worker needs besides its rows, to decode a chunk or to fit the sample."""
DBSCAN_BYTES_PER_ROW = 180
DBSCAN_BYTES_PER_CELL = 12
"""The measured memory of the fit, for each row of the sample and for each of its cells."""
DBSCAN_SCRATCH_BYTES_PER_ROW = 24
DBSCAN_SCRATCH_BYTES_PER_CELL = 13
"""The scratch space for the sample and its core points, for each row and for each cell."""


def clustering_needs(session: Session, settings: ClusterSettings, row_count: int) -> Needs:
    """Returns what the current algorithm needs to cluster this many rows."""
    if settings.algorithm == DBSCAN:
        return dbscan_needs(session, settings, row_count)
    return kmeans_needs(session, settings, row_count)


def kmeans_needs(
    session: Session, settings: ClusterSettings, row_count: int, device_bytes: int | None = None
) -> Needs:
    """Returns what KMeans needs to cluster this many rows.

    The rows that the GPUs cannot hold stay in memory if they fit. Otherwise all rows go to scratch
    files. `device_bytes` is the free memory of the GPUs, and by default they are taken to be empty.
    """
    capacity = session.runtime.capacity()
    if device_bytes is None:
        device_bytes = capacity.device_bytes
    table_bytes = row_count * _row_width(session, settings) * CELL_BYTES
    cached_rows = row_count
    if max(settings.all_k) >= lloyd.LARGE_SAMPLE_MIN_CLUSTERS:
        cached_rows += min(row_count // lloyd.MIN_STRATUM_ROWS, lloyd.LARGE_SAMPLE_ROWS)
    cached_bytes = cached_rows * (_row_width(session, settings) * CELL_BYTES + STATE_BYTES)
    host_row_bytes = max(0, cached_bytes - device_bytes)
    working_bytes = capacity.slots * min(WORKING_BYTES, capacity.slot_bytes)
    memory_bytes = _process_bytes(capacity.slots) + working_bytes
    # The profiles keep the labels in scratch files, whether or not they are written as Parquet.
    output_bytes = row_count * LABEL_FILE_BYTES * (2 if settings.labels else 1)
    free_slot_bytes = max(capacity.slot_bytes - WORKING_BYTES, sizing.SMALL_BYTES)
    if host_row_bytes <= capacity.slots * free_slot_bytes:
        return Needs(memory_bytes=memory_bytes + host_row_bytes, output_bytes=output_bytes)
    return Needs(memory_bytes=memory_bytes, scratch_bytes=table_bytes, output_bytes=output_bytes)


def dbscan_needs(session: Session, settings: ClusterSettings, row_count: int) -> Needs:
    """Returns what DBSCAN needs to cluster this many rows.

    Raises a ResourceError if the one task that fits the sample would run out of memory.
    """
    capacity = session.runtime.capacity()
    sample_rows = min(row_count, dbscan_settings(session).sample)
    sample_cells = sample_rows * _row_width(session, settings)
    fit_bytes = sample_rows * DBSCAN_BYTES_PER_ROW + sample_cells * DBSCAN_BYTES_PER_CELL
    available_bytes = capacity.slot_bytes
    if session.runtime.is_local:
        available_bytes *= capacity.slots  # The other workers are idle during the fit.
    if fit_bytes > max(available_bytes, sizing.SMALL_BYTES):
        raise ResourceError(
            f"DBSCAN on {sample_rows:,} rows would need {format_bytes(fit_bytes)} of "
            f"memory, and there is room for {format_bytes(available_bytes)}.\n"
            "Lower --sample, or raise --memory-limit."
        )
    return Needs(
        memory_bytes=_process_bytes(capacity.slots) + fit_bytes,
        scratch_bytes=(
            sample_rows * DBSCAN_SCRATCH_BYTES_PER_ROW
            + sample_cells * DBSCAN_SCRATCH_BYTES_PER_CELL
        ),
        output_bytes=row_count * LABEL_FILE_BYTES,
    )


def _row_width(session: Session, settings: ClusterSettings) -> int:
    """Returns the most values that a row can have, which is with a flag for each numeric column."""
    numbers = set(session.workspace.manifest.schema.dense).intersection(settings.columns)
    return len(settings.columns) + (len(numbers) if settings.missing == FLAG else 0)


def _process_bytes(worker_count: int) -> int:
    """Returns the memory of the client and the workers before they hold any rows."""
    return sizing.CLIENT_BYTES + sizing.workers_bytes(worker_count, 0)
