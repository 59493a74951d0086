"""What workers note of each file's clusters, for their profiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.backends import backend, host
from clickmill.clustering.parquet import RowFile, label_writer, read_columns
from clickmill.clustering.shards import Shard
from clickmill.schema import CRITEO, Array
from clickmill.sources.parquet import open_parquet
from clickmill.storage.arrow import floats_of, values_of
from clickmill.storage.files import Stamp, stamp_of

COMMON_IDS = 64
"""Ids go by falling count, so these are a column's commonest values."""


def tally(file: RowFile, labels: Array) -> list[list[int]]:
    """The clusters that occur in the file, their rows and, if it has labels, their clicks."""
    rows = np.bincount(labels + 1)  # Noise is -1.
    present = np.flatnonzero(rows)
    figures = [present - 1, rows[present]]
    with open_parquet(file.path) as parquet:
        if CRITEO.label in parquet.schema_arrow.names and file.rows:
            column = parquet.read([CRITEO.label], use_threads=False)[0].combine_chunks()
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # It holds no numbers.
                clicked = labels[floats_of(column) == 1]
                figures.append(np.bincount(clicked + 1, minlength=len(rows))[present])
    return [each.tolist() for each in figures]


def note_file(
    file: RowFile, pieces: Iterable[Array], path: Path | None
) -> tuple[list[list[int]], Stamp | None]:
    """The tally of the labels that these pieces hold. With `path`, they are written there too."""
    found = [np.empty(0, np.int32)]
    with label_writer(path) if path else nullcontext(lambda _: None) as write:
        for labels in pieces:
            write(labels)
            found.append(labels)
    return tally(file, np.concatenate(found)), stamp_of(path) if path else None


def note_shard(
    shard: Shard, files: Sequence[RowFile], centres: Array, folder: Path | None
) -> list[tuple[list[list[int]], Stamp | None]]:
    def labels(file: RowFile) -> Iterator[Array]:
        for piece in shard.pieces:
            if 0 <= piece.first_row - file.first_row < file.rows:
                yield backend().nearest(piece.held, centres)[0]

    return [note_file(file, labels(file), folder and folder / file.name) for file in files]


def nearest_centres(centres: Array, rows: Array) -> Array:
    return host().nearest(host().tile(rows.T), centres)[0]


@dataclass(frozen=True)
class Glimpse:
    """Of the first rows of a file."""

    rows: int
    ids: Array
    """Rows by cluster, column and id. All other clusters come last, and so do all other ids."""
    cells: Array
    labels: Array
    """With `cells`, for a few of the rows."""


def glimpse(
    file: RowFile,
    rows: int,
    columns: Sequence[str],
    step: int,
    label: Callable[[Array], Array],
    clusters: Array,
) -> Glimpse:
    """Of every `step`th row the cells are kept. `clusters` are those to count, rising."""
    with closing(read_columns(file, columns, rows)) as pieces:
        cells = np.stack(next(pieces)[1], axis=1)
    labels, ids = label(cells), np.empty(0, np.int32)
    if not file.is_foreign:  # Another tool's categories may be hashes.
        places = np.where(np.isin(labels, clusters), clusters.searchsorted(labels), len(clusters))
        shape = len(clusters) + 1, COMMON_IDS + 1
        with open_parquet(file.path) as parquet:
            batch = next(
                parquet.iter_batches(len(cells), columns=CRITEO.categorical, use_threads=False)
            )
        flat = (
            places * shape[1] + np.minimum(values_of(each, np.uint32), COMMON_IDS)
            for each in batch.columns
        )
        counts = [np.bincount(each, minlength=shape[0] * shape[1]).reshape(shape) for each in flat]
        ids = np.stack(counts, axis=1).astype(np.int32)
    kept = np.arange(-file.first_row % step, len(cells), step)
    return Glimpse(len(cells), ids, cells[kept], labels[kept])
