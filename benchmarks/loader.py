"""This benchmark (`make bench-loader`) measures how fast the host loads rows for `train`.

It times the data loader of each backend. It needs no GPU, because the GPU loader is timed only up
to the point at which it would upload a window of rows.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measure import CLICKMILL, Report, describe_machine, emptied, run, synthetic_days
from clickmill.models.shape import ModelInputs
from clickmill.prepared.splits import RandomSplit
from clickmill.training.device_loader import BUFFER_COUNT, _decoded_windows
from clickmill.training.loader import Epoch, EpochPartition, host_batches, words_per_row
from clickmill.training.row_selection import FileSelection, RowSelection
from clickmill.transform.metadata import read_metadata

DAYS, BATCH_ROWS, SEED = 4, 8192, (0, 0)
VALID_FRACTION = Fraction(1, 10)

Loader = Callable[[], Iterable[object]]
"""A loader is a function that starts one epoch, and returns its batches or windows."""


def all_rows(base: Path) -> RowSelection:
    """Returns a selection of all prepared rows in the workspace, in file order."""
    spans, first = [], 0
    for path in sorted((base / "crit_parquet").glob("*.parquet")):
        spans.append(FileSelection(str(path), first, 0, pq.read_metadata(path).num_rows))
        first += spans[-1].rows
    return RowSelection(spans)


def training_split(rows: RowSelection) -> RowSelection:
    """Returns the rows that --valid-fraction leaves for training."""
    draw = RandomSplit.from_fractions([1 - VALID_FRACTION, VALID_FRACTION], rows.row_count, 0)
    spans = [replace(span, rows=draw.counts(span.first_row, span.rows)[0]) for span in rows.spans]
    return RowSelection(spans, draw, 0)


def gpu_loader(rows: RowSelection, inputs: ModelInputs) -> Loader:
    """Returns the host side of the GPU loader, which decodes windows but does not upload them."""
    epoch = Epoch(rows, BATCH_ROWS, EpochPartition(), SEED, 0)
    words = words_per_row(inputs) * epoch.max_window_rows
    buffers = [np.empty(words, np.int32) for _ in range(BUFFER_COUNT)]
    return partial(_decoded_windows, epoch, inputs, buffers)


def epoch_seconds(loader: Loader) -> tuple[float, float]:
    """Runs one epoch, and returns the CPU time of all threads together and the wall-clock time."""
    processor, clock = time.process_time(), time.perf_counter()
    for _ in loader():
        pass
    return time.process_time() - processor, time.perf_counter() - clock


def format_rate(rows: int, times: Iterable[float]) -> str:
    """Formats the median and range of the rates at these times, in millions of rows per second."""
    rates = [rows / seconds / 1e6 for seconds in times]
    return f"{statistics.median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})"


def main() -> None:
    """Prepares synthetic days, times the loaders in alternating epochs, and prints their rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    options, report = parser.parse_args(), Report()
    raw = synthetic_days(options.data, "text", DAYS, options.rows // DAYS)
    base = emptied(options.data / "out-clickmill")
    run([*CLICKMILL, "prepare", raw, "--base-dir", base, "--quiet"])
    rows, inputs = all_rows(base), ModelInputs.from_transform(read_metadata(base / "transform"))
    split, cpu_loader = (
        training_split(rows),
        partial(host_batches, rows, inputs, BATCH_ROWS, EpochPartition(), SEED),
    )
    with_split = f"The same with --valid-fraction {float(VALID_FRACTION)}"
    loaders: dict[str, tuple[int, Loader]] = {
        "The GPU's loader, up to the upload": (rows.row_count, gpu_loader(rows, inputs)),
        with_split: (split.row_count, gpu_loader(split, inputs)),
        "The CPU's loader, which also shuffles and cuts": (rows.row_count, cpu_loader),
    }
    print(describe_machine(["numpy", "pyarrow"]))
    print(
        f"{rows.row_count:,} synthetic rows. Median (range) of {options.repeats} epochs, in turns."
    )
    turns = [
        {name: epoch_seconds(loader) for name, (_, loader) in loaders.items()}
        for _ in range(options.repeats)
    ]
    report.table("Million rows", "per second of one core", "per second on the clock")
    for name, (count, _) in loaders.items():
        processor, clock = zip(*(turn[name] for turn in turns), strict=True)
        report.row(name, format_rate(count, processor), format_rate(count, clock))


if __name__ == "__main__":
    main()
