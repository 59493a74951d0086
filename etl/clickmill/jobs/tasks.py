"""What workers run. Each task reads files, writes whole files, and returns something small."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clickmill.backends import backend
from clickmill.clustering import parquet as clustering
from clickmill.clustering.shards import Shard, StoredPiece
from clickmill.counts.merging import KeyRange, merge_share
from clickmill.counts.runs import column_counts
from clickmill.jobs.staging import Staging
from clickmill.merlin import exchange
from clickmill.runtime.tasks import report
from clickmill.sources.synthetic.files import SyntheticFile, write_synthetic
from clickmill.statistics.columns import describe_column
from clickmill.statistics.days import DayFacts
from clickmill.storage.files import flush_to_disk, stamp_of
from clickmill.transform.dense import fit_scale
from clickmill.transform.description import Description
from clickmill.transform.fitted import Encoder
from clickmill.transform.vocabulary import build_vocabulary
from clickmill.workspace.layout import Layout
from clickmill.workspace.ledger import Ledger, Receipt

_thread = threading.local()
_loading = threading.Lock()
_encoders: dict[str, Encoder] = {}
"""For the run that is writing. Threads share it, as a GPU holds a copy of its vocabularies."""


def _begin(activity: str) -> None:
    """A thread keeps its memory between tasks of one activity. Another activity frees it."""
    if getattr(_thread, "activity", None) != activity:
        backend().release_scratch()
        _thread.activity = activity
        with _loading:
            for other in _encoders.keys() - {activity}:
                del _encoders[other]


def durably(call: Callable[[], Receipt]) -> Receipt:
    """On Lustre, a closed file may be only in its writer's memory, and be lost with that node."""
    receipt = call()
    for path in receipt.files:
        flush_to_disk(path)
    return receipt


def stage(staging: Staging) -> Receipt:
    _begin("stage")
    return staging.run()


def merge_counts(parts: Sequence[Path], share: Sequence[KeyRange], path: Path) -> Receipt:
    _begin("merge")
    return Receipt({path: merge_share(parts, share, path)})


def for_columns(calls: Mapping[str, Callable[[], Receipt]]) -> Receipt:
    _begin("merge")
    receipts = {name: call() for name, call in calls.items()}
    files = {path: stamp for each in receipts.values() for path, stamp in each.files.items()}
    return Receipt(files, {name: receipt.details for name, receipt in receipts.items()})


def fit_dense(counts: Sequence[Path], column: str, nulls: int) -> Receipt:
    return Receipt(details=asdict(fit_scale(column_counts(counts, column), nulls)))


def fit_categorical(
    counts: Sequence[Path],
    column: str,
    nulls: int,
    limits: tuple[int, int | None],
    paths: tuple[Path, Path],
    scratch: Path,
) -> Receipt:
    vocabulary = build_vocabulary(column_counts(counts, column), nulls, limits, paths, scratch)
    return Receipt({path: stamp_of(path) for path in paths}, asdict(vocabulary))


def renumber(
    categories: Path,
    column: str,
    nulls: int,
    limits: tuple[int, int | None],
    paths: tuple[Path, Path],
    scratch: Path,
    *,
    rows: int,
) -> Receipt:
    """NVTabular's values and counts, with our order of ties and our cap."""
    ranges = list(exchange.read_categories(categories, column)) if nulls < rows else []
    vocabulary = build_vocabulary(ranges, nulls, limits, paths, scratch)
    below_threshold = rows - nulls - sum(int(counts.rows.sum()) for counts in ranges)
    details = asdict(vocabulary) | {"rare_rows": vocabulary.rare_rows + below_threshold}
    return Receipt({path: stamp_of(path) for path in paths}, details)


def write_raw_part(staged: Path, path: Path) -> Receipt:
    _begin("convert")
    return Receipt({path: exchange.write_raw_part(staged, path)})


def describe(column: str, days: Sequence[DayFacts], fractional: bool) -> Receipt:
    return Receipt(details=describe_column(column, days, fractional=fractional))


def write_part(
    run: str,
    description: Description,
    folder: Path,
    metadata: Mapping[str, str],
    staged: Path,
    path: Path,
) -> Receipt:
    # Mapping a large vocabulary anew for each part would cost a page fault for each look-up.
    _begin(run)
    with _loading:
        encoder = _encoders[run] = _encoders.get(run) or Encoder(description, folder)
    return Receipt({path: encoder.write_part(staged, path, metadata)})


def load_shard(
    files: Sequence[clustering.RowFile], columns: Sequence[str], scratch: Path | None
) -> Shard:
    _begin("cluster")
    if scratch is None:
        return clustering.load_shard(files, columns)
    # Scratch files outlive a stopped run and a lost worker, so each has a receipt.
    pieces: list[StoredPiece] = []
    for file in files:
        ledger = Ledger(scratch / f"{file.first_row}.jsonl", Layout(scratch))
        if receipt := ledger.finished([file.name]).get(file.name):
            pieces += map(StoredPiece, receipt.files)
        else:
            stored = list(clustering.store_pieces(file, columns, scratch))
            ledger.record(file.name, Receipt({piece.path: stamp for piece, stamp in stored}))
            pieces += [piece for piece, _ in stored]
    return Shard(pieces)


def device_table(shard: Shard) -> Any:
    from clickmill.backends.gpu.kmeans import as_table

    return as_table([piece.held for piece in shard.pieces])


def synthesize(file: SyntheticFile, path: Path) -> Receipt:
    _begin("synth")
    return Receipt({path: write_synthetic(file, path, report)})
