"""What a server counts. Each worker leaves its figures in a file, so that any can report all."""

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
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from clickmill.arrays import Array
from clickmill.storage.files import write_file

BOUNDS: dict[str, list[float]] = {
    "request_latency_seconds": [
        step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)
    ],
    "batch_size_rows": [2**power for power in range(15)],
}
HISTOGRAMS = {
    "request_latency_seconds": "From a request's head to its reply.",
    "batch_size_rows": "Rows that were scored together.",
}
COUNTERS = {
    "requests": ("Inference requests.", "status"),
    "rows": ("Rows that were scored.", None),
    "unseen_values": ("Values that got the id for rare and unseen ones.", "column"),
    "cache_hits": ("Embeddings that the cache had.", None),
    "cache_misses": ("Embeddings that were read from the store.", None),
}

Figures = dict[str, dict[str, float]]
"""By metric, and then by label or bucket."""


class ModelFigures:
    """Plain sums: a Prometheus counter for each column would cost more than scoring a row does."""

    def __init__(self) -> None:
        self._sums: dict[str, Counter[Any]] = {name: Counter() for name in (*HISTOGRAMS, *COUNTERS)}
        self._unseen: dict[tuple[str, ...], Array] = {}
        self._lock = threading.Lock()  # Batches are scored on several threads.

    def note_request(self, status: int, seconds: float) -> None:
        self._sums["requests"][status] += 1
        self._observe("request_latency_seconds", seconds)

    def note_batch(self, rows: int, columns: tuple[str, ...], unseen: Array) -> None:
        with self._lock:
            self._sums["rows"][""] += rows
            self._unseen[columns] = self._unseen.get(columns, 0) + unseen
            self._observe("batch_size_rows", rows)

    def note_cache(self, asked: int, missed: int) -> None:
        with self._lock:
            self._sums["cache_hits"][""] += asked - missed
            self._sums["cache_misses"][""] += missed

    def figures(self) -> Figures:
        found: Figures = {
            name: {str(k): n for k, n in dict(sums).items()} for name, sums in self._sums.items()
        }
        unseen = found["unseen_values"]
        for columns, counts in dict(self._unseen).items():
            unseen |= {
                c: unseen.get(c, 0) + n for c, n in zip(columns, counts.tolist(), strict=True) if c
            }
        return found

    def _observe(self, name: str, value: Any) -> None:
        sums = self._sums[name]
        sums[bisect.bisect_left(BOUNDS[name], value)] += 1
        sums["sum"] += value


class Metrics:
    def __init__(self, folder: Path | None) -> None:
        self.models: dict[str, ModelFigures] = defaultdict(ModelFigures)
        self.versions: dict[str, int] = {}
        self._file = folder and folder / f"{os.getpid()}.json"

    def share(self) -> None:
        if self._file:
            with suppress(OSError):
                write_file(self._file, [msgspec.json.encode(self._own())])

    def text(self) -> bytes:
        self.share()  # Then no other worker can later report less than this one did.
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Any]:
        totals = self._totals()
        for name, (about, label) in COUNTERS.items():
            counter = CounterMetricFamily(
                f"clickmill_{name}", about, labels=["model", *filter(None, [label])]
            )
            for model, figures in totals.items():
                for value, count in (figures[name] or ({} if label else {"": 0})).items():
                    counter.add_metric([model, value], count)
            yield counter
        for name, about in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"clickmill_{name}", about, labels=["model"])
            bounds = [*(f"{bound:g}" for bound in BOUNDS[name]), "+Inf"]
            for model, figures in totals.items():
                counts = accumulate(figures[name][str(at)] for at in range(len(bounds)))
                histogram.add_metric(
                    [model], list(zip(bounds, counts, strict=True)), figures[name]["sum"]
                )
            yield histogram
        share = GaugeMetricFamily(
            "clickmill_unseen_share", "Since the start.", labels=["model", "column"]
        )
        for model, figures in totals.items():
            for column, count in figures["unseen_values"].items():
                share.add_metric([model, column], count / (figures["rows"][""] or 1))
        yield share
        version = GaugeMetricFamily("clickmill_model_version", "The one in use.", labels=["model"])
        for model, number in self.versions.items():
            version.add_metric([model], number)
        yield version

    def _own(self) -> dict[str, Figures]:
        return {name: each.figures() for name, each in dict(self.models).items()}

    def _totals(self) -> dict[str, dict[str, Counter[str]]]:
        files = self._file.parent.glob("*.json") if self._file else []
        workers = [msgspec.json.decode(path.read_bytes()) for path in files] or [self._own()]
        totals: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for models in workers:
            for model, figures in models.items():
                for name, values in figures.items():
                    totals[model][name].update(values)
        return totals
