"""This baseline prepares the logs of log_rows.py as a skilled user of Polars or DuckDB would.

usage: logs.py {polars,duckdb} {avazu,shop} OUT_DIR FILE...

It follows the default recipe. Codes that are written as digits are parsed as integers, which is
faster than reading them as text. Each input file gives one Parquet file.
"""

import sys
from pathlib import Path

MIN_COUNT = 2
MAX_LENGTH = 20
HASHES = [
    *("site_id", "site_domain", "site_category", "app_id", "app_domain", "app_category"),
    *("device_id", "device_ip", "device_model"),
]
CODES = ["C1", "banner_pos", "device_type", "device_conn_type", *(f"C{n}" for n in range(14, 22))]
PARTS = ["hour_hour", "hour_weekday"]
FLOATS = ["price", "dwell", "relevance"]


def with_polars(shape: str, out: Path, files: list[str]) -> None:
    """Prepares the files in memory with Polars, and keeps the rows in input order."""
    import polars as pl

    def parse(path: str) -> pl.DataFrame:
        if shape == "avazu":
            types = dict.fromkeys(["id", "hour", *HASHES], pl.String)
            types |= dict.fromkeys(["click", *CODES], pl.Int32)
            time = (pl.col("hour") + "00").str.to_datetime("%y%m%d%H%M", time_zone="UTC")
            frame = pl.scan_csv(path, schema_overrides=types).with_columns(time)
            time = pl.col("hour").dt
            frame = frame.with_columns(hour_hour=time.hour(), hour_weekday=time.weekday() - 1)
        else:
            types = {"clicked": pl.Int32, "user": pl.String, "item": pl.Int32, "history": pl.String}
            types |= dict.fromkeys(FLOATS, pl.Float64)
            history = pl.col("history").str.split("^").list.tail(MAX_LENGTH).cast(pl.List(pl.Int32))
            logs = [pl.col(name).sign() * pl.col(name).abs().log1p() for name in FLOATS]
            frame = pl.scan_csv(path, schema_overrides=types)
            frame = frame.with_columns(history.fill_null([]), *logs)
        return frame.collect(engine="streaming")

    days = [parse(path) for path in files]  # Polars is fastest with all days in memory.
    rows = pl.concat(days, rechunk=False).lazy()
    if shape == "avazu":
        values = {name: rows.select(value=name) for name in (*HASHES, *CODES, *PARTS)}
    else:
        items = pl.concat(
            [rows.select(value="item"), rows.select(value="history").explode("value")]
        )
        values = {"user": rows.select(value="user"), "item": items}
    counts = pl.collect_all(
        (
            column.drop_nulls()
            .group_by("value")
            .len()
            .filter(pl.col("len") >= MIN_COUNT)
            .sort(["len", pl.col("value").cast(pl.String)], descending=[True, False])
            for column in values.values()
        ),
        engine="streaming",
    )
    vocabularies = dict(zip(values, counts, strict=True))

    def encoded(frame: pl.LazyFrame, name: str, vocabulary: str) -> pl.LazyFrame:
        """Replaces a column's values with ids. A join is far faster than `replace_strict` here."""
        ids = vocabularies[vocabulary].select(
            pl.col("value").alias(name), found=pl.int_range(3, pl.len() + 3, dtype=pl.Int32)
        )
        frame = frame.join(ids.lazy(), on=name, how="left", maintain_order="left")
        known = pl.col("found").fill_null(2)
        return frame.with_columns(
            pl.when(pl.col(name).is_null()).then(1).otherwise(known).alias(name)
        ).drop("found")

    def encode_history(day: pl.DataFrame) -> pl.Series:
        items = day.lazy().select("history").with_row_index().explode("history").drop_nulls()
        lists = encoded(items, "history", "item").set_sorted("index").group_by("index").all()
        numbers = day.lazy().select(index=pl.int_range(pl.len(), dtype=pl.UInt32))
        lists = numbers.join(lists, on="index", how="left", maintain_order="left")
        return lists.select(pl.col("history").fill_null([])).collect().to_series()

    steps = []
    if shape == "shop":
        for name in FLOATS:
            mean, std = rows.select(mean=pl.mean(name), std=pl.std(name)).collect().row(0)
            steps.append(((pl.col(name) - mean) / std).fill_null(0).cast(pl.Float32))
    for number, day in enumerate(days):
        columns = [
            encoded(day.lazy().select(name), name, name).collect().to_series()
            for name in vocabularies
        ]
        if shape == "shop":
            columns.append(encode_history(day))
        prepared = day.with_columns(*steps, *columns)
        prepared.write_parquet(out / f"day_{number}.parquet", compression="snappy")


def with_duckdb(shape: str, out: Path, files: list[str]) -> None:
    """Prepares the files in an in-memory DuckDB database, with one join for each vocabulary."""
    import duckdb

    db = duckdb.connect()
    db.execute("set enable_progress_bar=false")
    if shape == "avazu":
        types = dict.fromkeys(["id", "hour", *HASHES], "VARCHAR")
        types |= dict.fromkeys(["click", *CODES], "INTEGER")
        fields = "* replace (t as hour), hour(t) hour_hour, isodow(t) - 1 hour_weekday"
        query = f"select {fields} from (select *, strptime(hour, '%y%m%d%H') t from SOURCE)"
        query = f"select * exclude (t) from ({query})"
        values = {name: f"select {name} k from a" for name in (*HASHES, *CODES, *PARTS)}
    else:
        types = {"clicked": "INTEGER", "user": "VARCHAR", "item": "INTEGER", "history": "VARCHAR"}
        logs = ", ".join(f"sign({name}) * ln(1 + abs({name})) as {name}" for name in FLOATS)
        history = f"coalesce(split(history, '^')[-{MAX_LENGTH}:]::INTEGER[], []) as history"
        query = f"select * replace ({logs}, {history}) from SOURCE"
        items = "select item k from a union all select unnest(history) from a"
        values = {"user": 'select "user" k from a', "item": items}
    for number, path in enumerate(files):
        source = f"read_csv(?, header=true, types={types})"
        db.execute(f"create table d{number} as {query.replace('SOURCE', source)}", [path])
    db.execute("create view a as " + " union all ".join(f"from d{n}" for n in range(len(files))))
    for name, cells in values.items():
        db.execute(
            f"create table v{name} as select k, "
            "(2 + row_number() over (order by count(*) desc, k::VARCHAR))::INT n "
            f"from ({cells}) where k is not null group by 1 having count(*) >= {MIN_COUNT}"
        )
    steps = [f'if("{name}" is null, 1, coalesce(v{name}.n, 2)) as "{name}"' for name in values]
    joins = " ".join(f'left join v{name} on "{name}" = v{name}.k' for name in values)
    if shape == "shop":
        for name in FLOATS:
            mean, std = db.execute(f"select avg({name}), stddev({name}) from a").fetchone()
            steps.append(f"coalesce(({name} - {mean}) / {std}, 0)::FLOAT as {name}")
        steps.append("coalesce(h.ids, []) as history")
        # Sorting each short list is faster than an ordered aggregate.
        joins += (
            " left join (select r, "
            "list_transform(list_sort(list(p * 4294967296 + coalesce(n, 2))), "
            "lambda x: (x % 4294967296)::INT) ids from (select rowid r, unnest(history) k, "
            "generate_subscripts(history, 1) p from DAY) left join vitem using (k) group by r) h "
            "on h.r = DAY.rowid"
        )
    # The joins may reorder the rows. Allowing that works in DuckDB's favor.
    for number in range(len(files)):
        query = f"select DAY.* replace ({', '.join(steps)}) from DAY {joins}"
        db.execute(f"copy ({query.replace('DAY', f'd{number}')}) to '{out}/day_{number}.parquet'")


if __name__ == "__main__":
    folder = Path(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    {"polars": with_polars, "duckdb": with_duckdb}[sys.argv[1]](sys.argv[2], folder, sys.argv[4:])
