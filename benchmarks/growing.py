"""This benchmark measures what adding a day costs with `prepare --grow`, early on and much later.

It adds equal synthetic days one at a time. In a third of the categorical columns, the values drift:
each day replaces a tenth of them with values that no earlier day had. Without --grow, each new day
changes the fit, so that all days are written again.
"""

import argparse
import json
import resource
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measure import CLICKMILL, Report, describe_machine, emptied, run, synthetic_days

FIELDS = [f"f{number}" for number in range(40)]
DRIFTING_FIELDS = FIELDS[14::3]
LIFETIME_DAYS = 10
"""A value of a drifting column is replaced after this many days."""
MIX = 0x9E3779B1
"""Multiples of this odd number turn a value into its successors."""
BLOCK_BYTES = 512
"""The kernel counts a process's writes in blocks of this size."""


@dataclass(frozen=True)
class Cost:
    """What one `prepare` took."""

    seconds: float
    cpu_seconds: float
    written_bytes: int
    """The bytes that the process wrote to files, including scratch files."""
    new_values: int


def drifting_days(data: Path, day_count: int, rows: int) -> list[Path]:
    """Returns the files of the days, which are generated on first use."""
    folder = data / f"drifting-{day_count}x{rows}"
    paths = [folder / f"day_{number}" for number in range(day_count)]
    if not all(path.exists() for path in paths):
        folder.mkdir(parents=True, exist_ok=True)
        source = synthetic_days(data, "text", day_count, rows)
        for number, path in enumerate(paths):
            write_drifted(source / path.name, number, path)
        shutil.rmtree(source.parent)
    return paths


def write_drifted(source: Path, day: int, path: Path) -> None:
    """Copies a synthetic day, with the values of the drifting columns as they are on that day."""
    table = pyarrow.csv.read_csv(
        source,
        pyarrow.csv.ReadOptions(column_names=FIELDS),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(FIELDS, pa.string()), strings_can_be_null=True
        ),
    )
    for name in DRIFTING_FIELDS:
        column = table[name].combine_chunks().dictionary_encode()
        values = np.array([int(text, 16) for text in column.dictionary.to_pylist()], np.int64)
        replacements = (day + values % LIFETIME_DAYS) // LIFETIME_DAYS
        drifted = (values + MIX * replacements) % 2**32
        texts = pa.array([f"{value:08x}" for value in drifted.tolist()], pa.string())
        table = table.set_column(FIELDS.index(name), name, texts.take(column.indices))
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    temporary = path.with_name(f".{path.name}")
    pyarrow.csv.write_csv(table, temporary, options)
    temporary.replace(path)


def prepare(base: Path, inputs: list[Path], *flags: object) -> Cost:
    """Runs `prepare` once."""
    blocks_before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
    done = run([*CLICKMILL, "prepare", *inputs, *flags, "--base-dir", base, "--quiet", "--json"])
    blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - blocks_before
    new_values = json.loads(done.output)["new_values"]
    return Cost(done.seconds, done.cpu_seconds, BLOCK_BYTES * blocks, new_values)


def repeated(base: Path, day: Path, repeats: int, *flags: object) -> list[Cost]:
    """Adds the day to copies of the workspace, and leaves the workspace as it is."""
    costs = []
    copy = base.with_name(f"{base.name}-copy")
    for _ in range(repeats):
        shutil.copytree(base, emptied(copy))
        prepare(copy, [], *flags)  # This verifies the copied files, whose times have changed.
        costs.append(prepare(copy, [day], *flags))
    emptied(copy)
    return costs


def show(report: Report, name: str, costs: list[Cost], vocabulary: object) -> None:
    """Prints the medians of the repeats."""
    seconds = [cost.seconds for cost in costs]
    report.row(
        name,
        f"{statistics.median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})",
        f"{statistics.median(cost.cpu_seconds for cost in costs):.2f} s",
        f"{statistics.median(cost.written_bytes for cost in costs) / 1e6:,.1f} MB",
        vocabulary,
    )


def value_count(base: Path) -> int:
    """Returns the number of values in all vocabularies of the workspace."""
    return sum(pq.read_metadata(path).num_rows for path in base.glob("transform/vocab/*"))


def main() -> None:
    """Runs the benchmark, and prints its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the rows in each day")
    parser.add_argument("--days", type=int, default=30, help="the number of days")
    parser.add_argument("--min-count", type=int, default=15, help="the value of --min-count")
    parser.add_argument("--repeats", type=int, default=3, help="the timed runs of each command")
    parser.add_argument("--data", type=Path, default=Path("bench-data"), help="the work folder")
    options = parser.parse_args()
    if options.days < 2:
        parser.error("--days must be at least 2")

    days = drifting_days(options.data, options.days, options.rows)
    min_count = "--min-count", options.min_count
    print(describe_machine(["numpy", "pyarrow"]))
    print(f"{options.rows:,} synthetic rows a day. Median (range) of {options.repeats} runs.")
    report = Report()
    report.table("Adding", "Wall time", "CPU time", "Written", "Values before + new")
    base, plain = (emptied(options.data / name) for name in ("out-growing", "out-refitting"))
    for number, day in enumerate(days, 1):
        if number in (2, options.days):
            costs = repeated(base, day, options.repeats)
            vocabulary = f"{value_count(base):,} + {costs[0].new_values:,}"
            show(report, f"Day {number} with --grow", costs, vocabulary)
            prepare(emptied(plain), days[: number - 1], *min_count)
            show(report, f"Day {number} with a new fit", repeated(plain, day, options.repeats), "")
        prepare(base, [day], "--grow", *min_count)


if __name__ == "__main__":
    main()
