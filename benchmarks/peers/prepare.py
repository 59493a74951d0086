"""This baseline implements the default recipe as a skilled user of Polars or DuckDB would.

usage: prepare.py {polars,duckdb} OUT_DIR FILE...

Each FILE holds a day's rows as text, gzip or Parquet from the Hugging Face Hub. In the dense
columns, missing and negative values become 0, and then log1p and a z-score are applied. Categorical
values that occur at least 15 times get ids from 3 upwards, by descending count. A missing value
gets id 1, and any other value gets id 2. Each input file gives one Parquet file.
"""

import sys
from pathlib import Path

DENSE = [f"I{i}" for i in range(1, 14)]
SPARSE = [f"C{i}" for i in range(1, 27)]
NAMES = ["label", *DENSE, *SPARSE]
MIN_COUNT = 15


def with_polars(out: Path, files: list[str]) -> None:
    """Prepares the files in memory with Polars, and keeps the rows in input order."""
    import polars as pl

    schema = {n: pl.String if n in SPARSE else pl.Int32 for n in NAMES}

    def parse(path: str) -> pl.DataFrame:
        if path.endswith(".parquet"):
            frame = pl.scan_parquet(path, hive_partitioning=False)
            frame = frame.rename(dict(zip(frame.collect_schema().names(), NAMES, strict=True)))
        else:
            frame = pl.scan_csv(
                path, separator="\t", has_header=False, schema=schema, quote_char=None
            )
        hashes = pl.col(SPARSE).str.to_integer(base=16, dtype=pl.UInt32)
        logs = pl.col(DENSE).fill_null(0).clip(0).cast(pl.Float32).log1p()
        return frame.with_columns(hashes, logs).collect(engine="streaming")

    days = [parse(f) for f in files]  # Polars is fastest with all days in memory.
    rows = pl.concat(days, rechunk=False)
    steps = [(pl.col(n) - rows[n].mean()) / rows[n].std() for n in DENSE]
    counts = pl.collect_all(
        rows.lazy()
        .select(n)
        .drop_nulls()
        .group_by(n)
        .len()
        .filter(pl.col("len") >= MIN_COUNT)
        .sort(["len", n], descending=[True, False])
        for n in SPARSE
    )

    def encode(day: pl.DataFrame, n: str, kept: pl.DataFrame) -> pl.LazyFrame:
        """Returns a column's ids. A join is faster than `replace_strict`."""
        ids = kept.lazy().select(n, found=pl.int_range(3, pl.len() + 3, dtype=pl.Int32))
        rows = day.lazy().select(n).join(ids, on=n, how="left", maintain_order="left")
        known = pl.col("found").fill_null(2)
        return rows.select(pl.when(pl.col(n).is_null()).then(1).otherwise(known).alias(n))

    for i, day in enumerate(days):
        ids = [
            encode(day, *pair).collect().to_series() for pair in zip(SPARSE, counts, strict=True)
        ]
        day.with_columns(*steps, *ids).write_parquet(out / f"day_{i}.parquet", compression="snappy")


def with_duckdb(out: Path, files: list[str]) -> None:
    """Prepares the files in an in-memory DuckDB database, with one join for each vocabulary."""
    import duckdb

    db = duckdb.connect()
    db.execute("set enable_progress_bar=false")
    types = {n: "VARCHAR" if n in SPARSE else "INTEGER" for n in NAMES}
    fields = [
        "label",
        *(f"ln(1+greatest(coalesce({n},0),0))::FLOAT {n}" for n in DENSE),
        *(f"('0x'||{n})::UINTEGER {n}" for n in SPARSE),
    ]
    for i, path in enumerate(files):
        source = (
            f"read_parquet(?, hive_partitioning=false) t({','.join(NAMES)})"
            if path.endswith(".parquet")
            else f"read_csv(?, delim='\t', header=false, auto_detect=false, quote='', columns={types})"
        )
        db.execute(f"create table d{i} as select {','.join(fields)} from {source}", [path])
    db.execute("create view a as " + " union all ".join(f"from d{i}" for i in range(len(files))))
    moments = db.execute(
        "select " + ",".join(f"avg({n}),stddev({n})" for n in DENSE) + " from a"
    ).fetchone()
    for n in SPARSE:
        db.execute(
            f"create table v{n} as select {n} k,(2+row_number() over(order by count(*) desc,{n}))::INT id "
            f"from a where {n} is not null group by 1 having count(*)>={MIN_COUNT}"
        )
    fields = [
        "label",
        *(f"(({n}-{moments[2 * j]})/{moments[2 * j + 1]})::FLOAT {n}" for j, n in enumerate(DENSE)),
        *(f"if({n} is null,1,coalesce(v{n}.id,2)) {n}" for n in SPARSE),
    ]
    joins = " ".join(f"left join v{n} on {n}=v{n}.k" for n in SPARSE)
    # The joins may reorder the rows. Allowing that works in DuckDB's favor.
    for i in range(len(files)):
        db.execute(f"copy (select {','.join(fields)} from d{i} {joins}) to '{out}/day_{i}.parquet'")


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    {"polars": with_polars, "duckdb": with_duckdb}[sys.argv[1]](folder, sys.argv[3:])
