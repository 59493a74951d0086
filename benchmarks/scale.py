"""This benchmark (`make bench-scale`) measures how memory and time grow with the number of rows.

It runs `prepare` on a tenth of --rows and on all of them. Peak memory must stay under a fixed
limit, and the time must grow linearly.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import (
    CLICKMILL,
    Report,
    Run,
    bytes_in,
    describe_machine,
    emptied,
    run,
    side_by_side,
    synthetic_days,
)

LIMIT = 2_000_000_000
"""Every job gets this many bytes as --memory-limit, and its peak memory must stay below it."""
DAYS = 2
MAX_SLOWDOWN = 1.2
"""The time per row may grow by this factor when there are ten times as many rows."""
MAX_SCRATCH_PER_OUTPUT = 2
"""Peak scratch space must stay below this multiple of the size of crit_parquet/."""
MAX_RERUN_SECONDS = 2
DISTINCT_COLUMNS = 1, 10, 20, 21, 22
"""These categorical columns get a different value in every row, to maximize the vocabularies."""


def job(name: str, base: Path, *arguments: object, watch: bool = True) -> Run:
    """Runs a clickmill command under the memory limit, and asserts that scratch ends up empty."""
    scratch = base.with_name("scratch")
    common = ["--base-dir", base, "--scratch-dir", scratch, "--memory-limit", LIMIT, "--quiet"]
    found = run([*CLICKMILL, name, *arguments, *common], watch=watch, scratch=scratch)
    assert not bytes_in(scratch), "scratch was left behind"
    return found


def show(report: Report, title: str, rows: int, base: Path, watched: Run, seconds: float) -> None:
    """Prints a job's table row, and checks its peak memory and scratch space against targets."""
    output, peak = bytes_in(base / "crit_parquet"), watched.peak_memory
    scratch = watched.peak_scratch / output
    report.row(
        title,
        f"{rows:,}",
        f"{seconds:.1f} s",
        report.judge(f"{peak / 1e9:.2f} GB", met=peak < LIMIT),
        report.judge(f"{scratch:.2f}x", met=scratch < MAX_SCRATCH_PER_OUTPUT),
    )


def with_distinct_columns(raw: Path, folder: Path) -> Path:
    """Copies Parquet days to `folder`, changing five columns so that they never repeat a value.

    Returns the folder. Files that an earlier run has written are reused.
    """
    first = 0
    for path in sorted(raw.glob("*/part-*")):
        target = folder / path.relative_to(raw)
        rows = pq.read_metadata(path).num_rows
        if not target.exists():
            table = pq.ParquetFile(path).read()
            for column in DISTINCT_COLUMNS:
                # Multiplying by an odd number maps distinct 32-bit numbers to distinct ones.
                numbers = np.arange(first, first + rows, dtype=np.uint32)
                keys = (numbers * np.uint32(2654435761 + 2 * column)).astype(">u4")
                text = pa.array(np.frombuffer(keys.tobytes().hex().encode(), "S8"), pa.string())
                name = f"categorical_feature_{column}"
                table = table.set_column(table.column_names.index(name), name, text)
            target.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, target.with_name(".unfinished"))
            target.with_name(".unfinished").rename(target)
        first += rows
    return folder


def main() -> None:
    """Runs the benchmark, and exits with status 1 if a target is missed.

    Besides `prepare` at both sizes, it measures `stats`, `cluster`, a rerun that has nothing to do,
    and a `prepare` in which five columns have only distinct values.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--format", choices=["gzip", "parquet"], default="gzip")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    options, report = parser.parse_args(), Report()
    data, large, small = options.data, options.rows, options.rows // 10
    base = data / "out-clickmill"
    print(describe_machine(["clickmill"]))
    print(f"Synthetic rows as {options.format}, in {DAYS} days, with --memory-limit 2GB.")

    def prepare(rows: int, watch: bool) -> Run:
        raw = synthetic_days(data, options.format, DAYS, rows // DAYS)
        return job("prepare", emptied(data / f"out-{rows}"), raw, watch=watch)

    report.table("job", "rows", "time", "peak memory", "peak scratch, to crit_parquet/")
    timings = side_by_side({str(n): partial(prepare, n) for n in (small, large)}, options.repeats)
    for rows, timing in zip((small, large), timings.values(), strict=True):
        show(report, "prepare", rows, data / f"out-{rows}", timing.watched, timing.seconds)
    finished = data / f"out-{large}"
    for name in "stats", "cluster":
        found = job(name, finished)
        show(report, name, large, finished, found, found.seconds)
    rerun = job("run", finished, watch=False).seconds
    folders = "crit_parquet", ".clickmill/counts", "transform"
    sizes = ", ".join(f"{name} {bytes_in(finished / name) / large:.1f}" for name in folders)
    iterations = json.loads((finished / "clusters/kmeans.json").read_text())["iterations"]
    emptied(finished), emptied(data / f"out-{small}")

    rows = large // 5
    raw = synthetic_days(data, "parquet", DAYS, rows // DAYS)
    distinct = with_distinct_columns(raw, data / f"distinct-{rows}")
    found = job("prepare", emptied(base), distinct, "--min-count", 1)
    ids = json.loads((base / "transform/transform.json").read_text())["categorical"]["C1"]["ids"]
    assert ids == rows + 3
    show(report, "prepare, 5 columns all distinct, --min-count 1", rows, base, found, found.seconds)

    per_row = timings[str(large)].seconds / large / (timings[str(small)].seconds / small)
    print(f"\nTime per row, to that at {small:,} rows:", end=" ")
    print(report.judge(f"{per_row:.2f}x", met=per_row <= MAX_SLOWDOWN))
    print(
        "A rerun with nothing to do:",
        report.judge(f"{rerun:.1f} s", met=rerun < MAX_RERUN_SECONDS),
    )
    print(f"Bytes a row: {sizes}. KMeans iterations: {iterations}.")
    report.finish()


if __name__ == "__main__":
    main()
