"""The tasks that load the prepared rows into the workers for clustering."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clickmill.backends import BackendSettings, backend
from clickmill.clustering.shards import Shard, StoredChunk
from clickmill.jobs.cluster import parquet as clustering
from clickmill.jobs.tasks import begin_activity
from clickmill.prepared.table import RowFile
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import Layout


def room_for_rows(settings: BackendSettings) -> int:
    """Returns the bytes of this worker's GPU in which rows may wait."""
    from clickmill.backends.gpu.backend import GpuBackend

    gpu = settings.load()
    assert isinstance(gpu, GpuBackend)
    return gpu.budget.held_bytes


def load_shard(files: Sequence[RowFile], columns: Sequence[str], scratch: Path | None) -> Shard:
    begin_activity("cluster")
    if scratch is None:
        return clustering.load_shard(files, columns)
    # Scratch files outlive a stopped run and a lost worker, so each has a receipt.
    pieces: list[StoredChunk] = []
    for file in files:
        journal = Journal(scratch / f"{file.first_row}.jsonl", Layout(scratch))
        if task_result := journal.finished_results([file.name]).get(file.name):
            pieces += map(StoredChunk, task_result.files)
        else:
            stored = list(clustering.store_pieces(file, columns, scratch))
            journal.record(
                file.name,
                TaskResult({piece.path: file_fingerprint for piece, file_fingerprint in stored}),
            )
            pieces += [piece for piece, _ in stored]
    return Shard(pieces)


def device_table(shard: Shard) -> Any:
    from clickmill.backends.gpu.kmeans import as_table

    return as_table([piece.matrix for piece in shard.chunks], backend().load_matrix)
