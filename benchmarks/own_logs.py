"""These benchmarks measure `prepare` on users' own logs, beside Polars and DuckDB."""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.inputs import DAYS
from benchmarks.log_rows import SHOP_SCHEMA, avazu_rows, log_days, shop_rows
from benchmarks.measure import (
    CLICKMILL,
    MAX_MEMORY,
    PEERS,
    Report,
    Run,
    bytes_in,
    emptied,
    run,
    side_by_side,
)

MIN_SPEEDUP = 2
SHAPES = {"avazu": (avazu_rows, "id"), "shop": (shop_rows, "request")}
"""The generator of each shape, and its id column."""
STRINGS_PER_ROW = 5
"""The log of distinct strings has this many times --rows, which is 50 million by default."""


def bench_logs(options: argparse.Namespace, report: Report) -> None:
    """Compares `prepare` with Polars and DuckDB on CSV files. All three must give equal values."""
    titles = ["clickmill", "Polars"] if options.skip_duckdb else ["clickmill", "Polars", "DuckDB"]
    report.table("prepare a log like", *titles, "ratio", "peak GB", "output MB")
    outputs = {name: options.data / f"out-{name}" for name in map(str.lower, titles)}
    schemas = {"avazu": "avazu", "shop": options.data / "shop.toml"}

    def prepare(name: str, shape: str, raw: Path, watch: bool) -> Run:
        out = emptied(outputs[name])
        command = [sys.executable, PEERS / "logs.py", name, shape, out, *sorted(raw.glob("*.csv"))]
        if name == "clickmill":
            command = [
                *CLICKMILL,
                "prepare",
                raw,
                "--schema",
                schemas[shape],
                "--base-dir",
                out,
                "--quiet",
            ]
        return run(command, watch=watch)

    for shape, (generate, id_column) in SHAPES.items():
        raw = log_days(options.data, generate, DAYS, options.rows // DAYS)
        schemas["shop"].write_text(SHOP_SCHEMA)
        contenders = {name: partial(prepare, name, shape, raw) for name in outputs}
        ours, *peers = timings = side_by_side(contenders, options.repeats).values()
        folders = [outputs["clickmill"] / "crit_parquet", *list(outputs.values())[1:]]
        for folder in folders[1:]:
            check_equal_values(folders[0], folder, id_column)
        report.row(
            shape,
            *timings,
            report.judge_speedup(min(peer.seconds for peer in peers) / ours.seconds, MIN_SPEEDUP),
            report.judge_memory(ours, *peers),
            " / ".join(f"{bytes_in(folder) / 1e6:.0f}" for folder in folders),
        )


def check_equal_values(ours: Path, theirs: Path, id_column: str) -> None:
    """Asserts that two folders hold the same rows. DuckDB's are in another order."""
    first, second = (
        pl.read_parquet(folder / "*.parquet").sort(id_column) for folder in (ours, theirs)
    )
    assert sorted(first.columns) == sorted(second.columns)
    for column in first:
        other = second[column.name]
        if column.dtype == pl.Float32:
            np.testing.assert_allclose(column, other, rtol=0, atol=1e-5, err_msg=column.name)
        else:
            assert column.equals(other.cast(column.dtype)), column.name


def distinct_rows(random: np.random.Generator, first_row: int, size: int) -> pl.DataFrame:
    """Returns rows in which no value of the column `visitor` repeats."""
    numbers = (first_row + np.arange(size, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    frame = pl.DataFrame({"clicked": random.integers(2, size=size), "visitor": numbers})
    return frame.with_columns(visitor="v-" + pl.col("visitor").cast(pl.String))


def bench_strings(options: argparse.Namespace, report: Report) -> None:
    """Measures the memory of `run` on a column of distinct strings, all of which get an id."""
    report.table("distinct strings", "run --min-count 1", "peak GB")
    schema = options.data / "distinct.toml"
    for row_count in options.rows, STRINGS_PER_ROW * options.rows:
        raw = log_days(options.data, distinct_rows, DAYS, row_count // DAYS)
        schema.write_text(
            '[columns]\nclicked = { role = "label" }\nvisitor = { role = "category" }'
        )
        out = emptied(options.data / "out-clickmill")
        flags = "--schema", schema, "--min-count", 1, "--base-dir", out, "--quiet"
        watched = run([*CLICKMILL, "run", raw, *flags], watch=True)

        # With equal counts, the ids follow the order of the strings.
        ids = pl.read_parquet(out / "crit_parquet/*.parquet")["visitor"]
        strings = pl.read_csv(raw / "*.csv")["visitor"]
        assert ids.equals(strings.rank("ordinal").cast(pl.Int32) + 2)
        peak = watched.peak_memory
        report.row(
            f"{len(ids):,}",
            f"{watched.seconds:.0f} s",
            report.judge(f"{peak / 1e9:.2f}", met=peak < MAX_MEMORY),
        )
