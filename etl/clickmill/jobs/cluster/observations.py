"""What workers note of each file's clusters, for their profiles."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.clustering.shards import Shard
from clickmill.jobs.cluster.parquet import label_writer, take_cells
from clickmill.prepared.table import RowFile
from clickmill.sources.readers.parquet import open_parquet
from clickmill.storage.arrow import arrow_to_float32
from clickmill.storage.files import FileFingerprint, fingerprint_file

COMMON_IDS = 64
"""Ids go by falling count, so these are a column's commonest values."""


Tally = list[list[int]]
"""The clusters that occur in a file, their rows and, if the file has labels, their clicks."""


def note_file(
    file: RowFile, pieces: Iterable[Array], path: Path | None
) -> tuple[Tally, FileFingerprint | None]:
    """The tally of the labels that these pieces hold. With `path`, they are written there too."""
    found = [np.empty(0, np.int32)]
    with label_writer(path) if path else nullcontext(lambda _: None) as write:
        for labels in pieces:
            write(labels)
            found.append(labels)
    shifted, clicked = np.concatenate(found) + 1, _clicked(file)  # Noise is -1.
    rows = np.bincount(shifted)
    clicks = None if clicked is None else np.bincount(shifted[clicked], minlength=len(rows))
    return _tally(rows, clicks, first_cluster=-1), fingerprint_file(path) if path else None


def note_shard(
    shard: Shard, files: Sequence[RowFile], centers: Array, folder: Path | None
) -> list[tuple[Tally, FileFingerprint | None]]:
    """Does what `note_file` does for KMeans. Labels leave their backend only to be written."""
    return [_note_pieces(shard, file, centers, folder and folder / file.name) for file in files]


def _note_pieces(
    shard: Shard, file: RowFile, centers: Array, path: Path | None
) -> tuple[Tally, FileFingerprint | None]:
    clicked, (rows, clicks) = _clicked(file), np.zeros((2, len(centers)), np.int64)
    with label_writer(path) if path else nullcontext() as write:
        for piece in shard.chunks:
            if not 0 <= (first := piece.first_row - file.first_row) < file.rows:
                continue
            nearest = piece.nearest(centers)
            rows += nearest.sizes()
            if clicked is not None:
                clicks += nearest.sizes(clicked[first : first + piece.size])
            if write:
                write(nearest.labels())
    return _tally(rows, None if clicked is None else clicks), fingerprint_file(
        path
    ) if path else None


def _clicked(file: RowFile) -> Array | None:
    """Marks the rows that were clicked, if the file has labels."""
    with open_parquet(file.path) as parquet:
        if file.schema.label in parquet.schema_arrow.names and file.rows:
            column = parquet.read([file.schema.label], use_threads=False)[0].combine_chunks()
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # It holds no numbers.
                return np.asarray(arrow_to_float32(column) == 1)
    return None


def _tally(rows: Array, clicks: Array | None, first_cluster: int = 0) -> Tally:
    present = np.flatnonzero(rows)
    tally = [(present + first_cluster).tolist(), rows[present].tolist()]
    return tally if clicks is None else [*tally, clicks[present].tolist()]


def nearest_centers(centers: Array, rows: Array) -> Array:
    return backend().load_matrix(host().matrix(host().tile(rows.T))).nearest(centers).labels()


def count_ids(file: RowFile, numbers: Array, places: Array, clusters: int) -> Array:
    """Counts the rows with these rising numbers by cluster, categorical column and id.

    `places` has each row's cluster, below `clusters`. All ids but the common ones count as one.
    """
    counts = np.zeros((clusters, len(file.schema.categorical), COMMON_IDS + 1), np.int64)
    ids = take_cells(file, file.schema.categorical, numbers, np.uint32)
    for column, cells in enumerate(np.minimum(ids, COMMON_IDS).T):
        np.add.at(counts[:, column], (places, cells), 1)
    return counts
