"""This module counts what a server does, and reports it in Prometheus's format.

Each worker keeps plain sums and saves them to a file, so that any worker can report the totals.
prometheus_client only formats them. Its multiprocess mode takes about six times the CPU for each
batch, and an environment variable switches it on for a whole process, before the first import.
"""

import bisect
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from clickmill.arrays import Array
from clickmill.errors import ResourceError
from clickmill.serving.copies import restore_folder
from clickmill.storage.files import write_file

COUNTERS = {
    "requests": ("Inference requests.", "status"),
    "rows": ("Rows that were scored.", None),
    "unseen_values": ("Values that got the id for rare and unseen values.", "column"),
    "cache_hits": ("Embeddings that were found in the cache.", None),
    "cache_misses": ("Embeddings that were read from the store.", None),
}
"""Each counter has a help text, and may have one label besides `model`."""
HISTOGRAMS = {
    "request_latency_seconds": "Time from receiving a request's headers to having its reply.",
    "batch_size_rows": "Rows that were scored together.",
}
"""Each histogram has a help text."""
BUCKET_BOUNDS: dict[str, list[float]] = {
    "request_latency_seconds": [
        step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)
    ],
    "batch_size_rows": [2**power for power in range(15)],
}
"""These are the inclusive upper bounds of each histogram's buckets."""
NO_LABEL = ""
SUM = "sum"

Snapshot = dict[str, dict[str, float]]
"""A snapshot holds one model's sums by metric name.

A counter's sums are keyed by label value or NO_LABEL, and a histogram's by bucket index or SUM.
"""
Totals = dict[str, dict[str, Counter[str]]]
"""The totals are the snapshots of all workers added up, by model name."""


class ModelMetrics:
    """The sums that one worker keeps for one model, over all its versions."""

    def __init__(self) -> None:
        self._sums: dict[str, Counter[Any]] = {name: Counter() for name in (*HISTOGRAMS, *COUNTERS)}
        # One array for all columns makes a batch cost one addition. Versions may differ in columns.
        self._unseen_by_columns: dict[tuple[str, ...], Array] = {}
        self._lock = threading.Lock()  # Batches are scored on several threads.

    def record_request(self, status: int, seconds: float) -> None:
        """Counts an inference request. Only the event loop calls this, so it takes no lock."""
        self._sums["requests"][status] += 1
        self._observe("request_latency_seconds", seconds)

    def record_batch(self, row_count: int, columns: tuple[str, ...], unseen_counts: Array) -> None:
        """Counts a batch and each column's unseen values. A column named "" is not reported."""
        with self._lock:
            self._sums["rows"][NO_LABEL] += row_count
            earlier_counts = self._unseen_by_columns.get(columns, 0)
            self._unseen_by_columns[columns] = earlier_counts + unseen_counts
            self._observe("batch_size_rows", row_count)

    def record_cache_lookups(self, lookup_count: int, miss_count: int) -> None:
        """Counts a batch's hits and misses in the embedding cache."""
        with self._lock:
            self._sums["cache_hits"][NO_LABEL] += lookup_count - miss_count
            self._sums["cache_misses"][NO_LABEL] += miss_count

    def snapshot(self) -> Snapshot:
        """Returns the current sums in a form that JSON can hold."""
        # Each dict is copied before the loop over it, because other threads may add keys.
        snapshot: Snapshot = {
            name: {str(key): value for key, value in dict(sums).items()}
            for name, sums in self._sums.items()
        }
        unseen = snapshot["unseen_values"]
        for columns, counts in dict(self._unseen_by_columns).items():
            for column, count in zip(columns, counts.tolist(), strict=True):
                if column:
                    unseen[column] = unseen.get(column, 0) + count
        return snapshot

    def _observe(self, histogram: str, value: Any) -> None:
        sums = self._sums[histogram]
        sums[bisect.bisect_left(BUCKET_BOUNDS[histogram], value)] += 1
        sums[SUM] += value


class ServerMetrics:
    """A Prometheus collector that adds this worker's metrics to those of the other workers.

    The workers exchange their sums in `folder`, which is None if there is only one worker. The file
    of a worker that died stays there, so no counter ever goes down.
    """

    def __init__(self, folder: Path | None) -> None:
        self.models: dict[str, ModelMetrics] = defaultdict(ModelMetrics)
        self.current_versions: dict[str, int] = {}
        self._path = folder / f"{os.getpid()}.json" if folder else None

    def save(self) -> None:
        """Writes this worker's sums to its file, where the other workers read them."""
        if self._path:
            with suppress(OSError, ResourceError):
                restore_folder(self._path.parent)
                write_file(self._path, [msgspec.json.encode(self._snapshots())])

    def render(self) -> bytes:
        """Returns the body of `GET /metrics`."""
        self.save()  # After this, no other worker can report less than this one does now.
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        """Yields every metric family. prometheus_client calls this."""
        totals = self._totals()
        for name in COUNTERS:
            yield _counter_family(name, totals)
        for name in HISTOGRAMS:
            yield _histogram_family(name, totals)
        yield _unseen_share_family(totals)
        versions = GaugeMetricFamily(
            "clickmill_model_version", "The version in use.", labels=["model"]
        )
        for model, number in self.current_versions.items():
            versions.add_metric([model], number)
        yield versions

    def _snapshots(self) -> dict[str, Snapshot]:
        return {name: metrics.snapshot() for name, metrics in dict(self.models).items()}

    def _totals(self) -> Totals:
        paths = self._path.parent.glob("*.json") if self._path else []
        workers = [msgspec.json.decode(path.read_bytes()) for path in paths]
        if not workers:
            workers = [self._snapshots()]
        totals: Totals = defaultdict(lambda: defaultdict(Counter))
        for snapshots in workers:
            for model, snapshot in snapshots.items():
                for name, sums in snapshot.items():
                    totals[model][name].update(sums)
        return totals


def _counter_family(name: str, totals: Totals) -> Metric:
    help_text, label = COUNTERS[name]
    labels = ["model", label] if label else ["model"]
    family = CounterMetricFamily(f"clickmill_{name}", help_text, labels=labels)
    for model, sums in totals.items():
        if label:
            for label_value, count in sums[name].items():
                family.add_metric([model, label_value], count)
        else:
            family.add_metric([model], sums[name][NO_LABEL])
    return family


def _histogram_family(name: str, totals: Totals) -> Metric:
    family = HistogramMetricFamily(f"clickmill_{name}", HISTOGRAMS[name], labels=["model"])
    bounds = [f"{bound:g}" for bound in BUCKET_BOUNDS[name]] + ["+Inf"]
    for model, sums in totals.items():
        cumulative_counts = accumulate(sums[name][str(bucket)] for bucket in range(len(bounds)))
        buckets = list(zip(bounds, cumulative_counts, strict=True))
        family.add_metric([model], buckets, sums[name][SUM])
    return family


def _unseen_share_family(totals: Totals) -> Metric:
    family = GaugeMetricFamily(
        "clickmill_unseen_share",
        "Fraction of rows with a rare or unseen value, since the server started.",
        labels=["model", "column"],
    )
    for model, sums in totals.items():
        row_count = max(1, sums["rows"][NO_LABEL])
        for column, count in sums["unseen_values"].items():
            family.add_metric([model, column], count / row_count)
    return family
