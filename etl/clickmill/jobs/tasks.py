"""What workers run. Each task reads files, writes whole files, and returns something small."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from clickmill.backends import BackendSettings, backend, host
from clickmill.clustering import parquet as clustering
from clickmill.clustering.shards import Shard, StoredPiece
from clickmill.counts.merging import KeyRange, merge_share
from clickmill.counts.parts import read_part, with_codes
from clickmill.jobs.staging import ParquetTarget, Staging
from clickmill.merlin import exchange
from clickmill.runtime.tasks import report
from clickmill.sources.synthetic.files import SyntheticFile, write_synthetic
from clickmill.statistics.columns import describe_column
from clickmill.statistics.days import DayFacts
from clickmill.storage.files import flush_to_disk, stamp_of
from clickmill.transform.encoder import Encoder
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.keys import Keying
from clickmill.transform.steps import Learned
from clickmill.transform.vocabulary import Vocabulary, build_vocabulary
from clickmill.workspace.layout import Layout
from clickmill.workspace.ledger import Ledger, Receipt

_thread = threading.local()
_loading = threading.Lock()
_encoders: dict[str, Encoder] = {}
"""For the run that is writing. Threads share it."""


def _begin(activity: str) -> None:
    """A thread keeps its memory between tasks of one activity. Another activity frees it."""
    if getattr(_thread, "activity", None) != activity:
        host().release_scratch()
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
    if staging.target:
        return staging.run(backend(), _encoder(staging.target))
    _begin("stage")
    return staging.run(backend(), None)


def held_parts(settings: BackendSettings) -> list[Path]:
    return settings.load().held_names()


def room_for_rows(settings: BackendSettings) -> int:
    """Returns the bytes of this worker's GPU in which rows may wait."""
    from clickmill.backends.gpu.backend import GpuBackend

    gpu = settings.load()
    assert isinstance(gpu, GpuBackend)
    return gpu.budget.held_bytes


def end_job(settings: BackendSettings) -> list[str]:
    """Frees what a job has left on a GPU's worker, and returns the fallbacks that it took."""
    with _loading:
        _encoders.clear()
    return settings.load().end_job()


def merge_counts(
    parts: Sequence[Path], share: Sequence[KeyRange], path: Path, starts: Sequence[int]
) -> Receipt:
    _begin("merge")
    return Receipt({path: merge_share(parts, share, path, starts)})


def for_columns(calls: Mapping[str, Callable[[], Receipt]]) -> Receipt:
    _begin("merge")
    receipts = {name: call() for name, call in calls.items()}
    files = {path: stamp for each in receipts.values() for path, stamp in each.files.items()}
    return Receipt(files, {name: receipt.details for name, receipt in receipts.items()})


def fit_column(fit: ColumnFit) -> Receipt:
    return _fitted(fit, *fit.run())


def renumber(categories: Path, fit: ColumnFit, rows: int) -> Receipt:
    """NVTabular's values and counts, with our order of ties and our cap."""
    assert fit.categorical
    ranges = list(exchange.read_categories(categories, fit.column)) if fit.nulls < rows else []
    keying = Keying(fit.categorical, None, {})
    built = build_vocabulary(ranges, fit.nulls, keying, fit.paths, fit.scratch)
    below_threshold = rows - fit.nulls - sum(int(counts.rows.sum()) for counts in ranges)
    return _fitted(fit, {}, replace(built, rare_rows=built.rare_rows + below_threshold))


def _fitted(fit: ColumnFit, learned: Learned, vocabulary: Vocabulary | None) -> Receipt:
    files = {path: stamp_of(path) for path in fit.paths if vocabulary}
    return Receipt(files, {"learned": learned, "vocabulary": vocabulary and asdict(vocabulary)})


def write_raw_part(staged: Path, path: Path) -> Receipt:
    _begin("convert")
    return Receipt({path: exchange.write_raw_part(staged, path)})


def describe(column: str, days: Sequence[DayFacts], fractional: bool) -> Receipt:
    return Receipt(details=describe_column(column, days, fractional=fractional))


def write_part(target: ParquetTarget, staged: Path, path: Path) -> Receipt:
    stamp = _encoder(target).write_part(backend(), read_part(staged), path, target.metadata)
    return Receipt({path: stamp})


def write_held_part(target: ParquetTarget, counts: Path, path: Path) -> Receipt:
    """The receipt is empty if this worker does not hold the rows, as after a restart."""
    if not (codes := backend().take_codes(counts)):
        return Receipt()
    part = with_codes(read_part(counts), codes)
    return Receipt({path: _encoder(target).write_part(backend(), part, path, target.metadata)})


def _encoder(target: ParquetTarget) -> Encoder:
    # Mapping a large vocabulary anew for each part would cost a page fault for each look-up.
    _begin(target.run)
    with _loading:
        if target.run not in _encoders:
            _encoders[target.run] = Encoder(target.description, target.transform)
        return _encoders[target.run]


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

    return as_table([piece.matrix for piece in shard.pieces], backend().load_matrix)


def synthesize(file: SyntheticFile, path: Path) -> Receipt:
    _begin("synth")
    return Receipt({path: write_synthetic(file, path, report)})
