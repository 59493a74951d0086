"""The tasks that load the prepared rows into the workers for KMeans."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from clickmill.arrays import Array
from clickmill.backends import BackendSettings, backend, host
from clickmill.backends.tiles import Tiles
from clickmill.clustering.shards import Chunk, Shard, StoredChunk
from clickmill.jobs.cluster.parquet import read_columns
from clickmill.jobs.cluster.space_reader import SpaceReader
from clickmill.jobs.tasks import begin_activity
from clickmill.prepared.table import TableFile
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import Layout


def free_device_bytes(settings: BackendSettings) -> int:
    """Returns how many bytes of rows this worker's GPU can keep."""
    from clickmill.backends.gpu.backend import GpuBackend

    gpu = settings.load()
    assert isinstance(gpu, GpuBackend)
    return gpu.budget.resident_bytes


def load_shard(
    files: Sequence[TableFile], reader: SpaceReader, scratch_folder: Path | None
) -> Shard:
    """Reads the files into a shard, whose rows stay in memory unless a scratch folder is given."""
    begin_activity("cluster")
    layout = reader.space.layout
    chunks: list[Chunk | StoredChunk] = []
    for file in files:
        if scratch_folder is None:
            chunks += [Chunk(*chunk, layout) for chunk in _read_chunks(file, reader)]
        else:
            chunks += _store_chunks(file, reader, scratch_folder)
    return Shard(chunks)


def device_table(shard: Shard) -> Any:
    """Returns a copy of the shard's rows as one array on the GPU, for cuML."""
    from clickmill.backends.gpu.kmeans import as_table

    return as_table([chunk.matrix for chunk in shard.chunks], backend().load_matrix)


def _store_chunks(file: TableFile, reader: SpaceReader, scratch_folder: Path) -> list[StoredChunk]:
    """Writes a file's rows to scratch files, unless an earlier attempt already has.

    Scratch files outlive a stopped run and a lost worker, so a task journal records them.
    """
    layout = reader.space.layout
    journal = Journal(scratch_folder / f"{file.first_row}.jsonl", Layout(scratch_folder))
    if task_result := journal.finished_results([file.name]).get(file.name):
        return [StoredChunk(path, layout) for path in task_result.files]
    chunks = []
    fingerprints = {}
    for first_row, rows in _read_chunks(file, reader):
        chunk, fingerprint = StoredChunk.write(first_row, rows, scratch_folder, layout)
        chunks.append(chunk)
        fingerprints[chunk.path] = fingerprint
    journal.record(file.name, TaskResult(fingerprints))
    return chunks


def _read_chunks(file: TableFile, reader: SpaceReader) -> Iterator[tuple[int, Tiles | Array]]:
    """Yields each chunk's first row and its values, which a GPU takes as tiles unless mixed."""
    if backend() is host() or reader.space.categories:
        yield from reader.chunks(file)
    elif reader.is_plain:
        for first_row, values in read_columns(file, reader.space.columns):
            yield first_row, host().tile(values)
    else:
        for first_row, rows in reader.chunks(file):
            yield first_row, host().tile(rows.T)
