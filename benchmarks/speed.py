"""This benchmark (`make bench`) compares clickmill with other libraries on the same days.

It prints Markdown tables, and exits with status 1 if a target is missed.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.clustering import bench_cluster, bench_fit
from benchmarks.describing import bench_dbscan, bench_stats
from benchmarks.exporting import bench_exports, bench_torchrec
from benchmarks.forms import bench_decompress, bench_forms
from benchmarks.gpu.options import RELEASE
from benchmarks.inputs import DAYS
from benchmarks.measure import Report, describe_machine
from benchmarks.own_logs import bench_logs, bench_strings
from benchmarks.parallelism import bench_gzip_day, bench_serial, bench_threads
from benchmarks.preparing import bench_engines, bench_prepare
from benchmarks.real_rows import read_sample
from benchmarks.segments import bench_segments
from benchmarks.startup import bench_startup
from benchmarks.training import bench_learning, bench_train

ON_ANY_ROWS = {
    "prepare": bench_prepare,
    "fit": bench_fit,
    "cluster": bench_cluster,
    "segments": bench_segments,
    "dbscan": bench_dbscan,
    "startup": bench_startup,
    "serial": bench_serial,
    "gzip-day": bench_gzip_day,
    "threads": bench_threads,
}
"""These benchmarks run on real rows if --real-rows is given."""
ON_SYNTHETIC_ROWS = {
    "stats": bench_stats,
    "logs": bench_logs,
    "strings": bench_strings,
    "engines": bench_engines,
    "torchrec": bench_torchrec,
    "exports": bench_exports,
    "train": bench_train,
    "learning": bench_learning,
    "forms": bench_forms,
    "decompress": bench_decompress,
}
BENCHMARKS = ON_ANY_ROWS | ON_SYNTHETIC_ROWS


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Returns the options, and refuses those that would fail or mislead later in the run."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=BENCHMARKS, help="Run only these benchmarks.")
    add("--rows", type=int, default=10_000_000, help="The number of rows in all days together.")
    add("--repeats", type=int, default=3, help="The number of timed runs of each command.")
    add("--data", type=Path, default=Path("bench-data"), help="The folder for inputs and outputs.")
    add(
        "--real-rows",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="Tile the rows of these labelled Criteo text files, instead of using synthetic rows.",
    )
    add("--baseline", type=Path, metavar="DIR", help=f"A checkout of {RELEASE}, for `startup`.")
    add("--skip-duckdb", action="store_true", help="Compare `prepare` with Polars only.")
    options = parser.parse_args(arguments)

    available = ON_ANY_ROWS if options.real_rows else BENCHMARKS
    options.only = options.only or list(available)
    for name in options.only:
        if name not in available:
            parser.error(f"`{name}` runs only on synthetic rows. Run it without --real-rows.")
    for path in options.real_rows:
        if not path.is_file():
            parser.error(f"--real-rows: {path} is not a file.")
    if options.baseline and not (options.baseline / "etl/clickmill").is_dir():
        parser.error(f"--baseline: {options.baseline} is not a checkout. It has no etl/clickmill.")
    return options


def describe_rows(options: argparse.Namespace) -> str:
    """Returns the sentence that says which data the report is about."""
    if not options.real_rows:
        return f"{options.rows:,} synthetic rows in {DAYS} days."
    names = ", ".join(path.name for path in options.real_rows)
    return (
        f"{options.rows:,} rows in {DAYS} days, tiled with noise from the "
        f"{len(read_sample(options.real_rows)):,} distinct real rows of {names}."
    )


def main() -> None:
    """Runs the benchmarks that --only selects, or all of them, and prints the report."""
    options, report = parse_options(), Report()
    print(describe_machine(["clickmill", "polars", "duckdb", "scikit-learn", "faiss-cpu"]))
    print(f"{describe_rows(options)} Median (range) of {options.repeats} runs.")
    for name in options.only:
        BENCHMARKS[name](options, report)
    report.finish()


if __name__ == "__main__":
    main()
