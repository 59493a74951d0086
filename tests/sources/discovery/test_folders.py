"""A folder that a dataframe tool wrote gives the rows that were written, in the right days."""

import gzip
import json
import shutil
import zlib

import dask.dataframe as dd
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from clickmill import DataError
from clickmill.criteo import CRITEO
from clickmill.sources.discovery.finder import DayFinder
from tests.support.oracle import CATEGORICAL
from tests.support.reading import keys_of, read, read_days
from tests.support.rows import as_text, make_rows, tarred, write, write_parquet

# The first hash is made of digits, so a reader could take it for a decimal number.
ROWS = make_rows(60).assign(
    C6=pd.array(["00000123", "ad98e872", None] * 20, "string"),
    I3=pd.array([-1] * 45 + [None] * 15, "Int64"),
)
FRAME = ROWS.assign(day=[2] * 40 + [10] * 20)
TABLE = pa.Table.from_pandas(FRAME, preserve_index=False)
PLAIN = TABLE.drop_columns("day")
KEYS = keys_of(ROWS)
BY_DAY = {"day_2": sorted(KEYS[:40]), "day_10": sorted(KEYS[40:])}
SPARK_PART = "part-00000-45a0b893-67b1-4aaa-b355-e977103a6ff9.c000"


def by_dask(frame=FRAME, parts=2):
    return dd.from_pandas(frame, npartitions=parts)


def by_duckdb(folder, options):
    with duckdb.connect() as database:
        database.register("logs", TABLE)
        database.execute(f"COPY logs TO '{folder}' ({options})")


def by_hand(folder, keys, name, content):
    """Lays partitions out as Spark and Hive do, which leave the keys out of the files."""
    for values, rows in FRAME.groupby(keys, dropna=False):
        shown = ("__HIVE_DEFAULT_PARTITION__" if pd.isna(each) else each for each in values)
        below = "/".join(f"{key}={value}" for key, value in zip(keys, shown, strict=True))
        write(folder / below / name, content(rows.drop(columns=list({*keys, "day"}))))
        write(folder / below / f".{name}.crc", b"crc")
    write(folder / "_SUCCESS", b"")


def csv(rows, **options):
    return rows.to_csv(index=False, **options).encode()


def hive_text(rows):
    return zlib.compress(csv(rows, sep="\x01", header=False, na_rep=r"\N"))


WRITERS = {
    "Dask": lambda to, keys: by_dask().to_parquet(to, partition_on=keys, write_metadata_file=True),
    "pandas": lambda to, keys: FRAME.to_parquet(to, partition_cols=keys),
    "pyarrow's CSV": lambda to, keys: ds.write_dataset(
        TABLE, to, format="csv", partitioning=keys, partitioning_flavor="hive"
    ),
    "Polars": lambda to, keys: pl.from_arrow(TABLE).write_parquet(to, partition_by=keys),
    "DuckDB": lambda to, keys: by_duckdb(to, f"FORMAT parquet, PARTITION_BY ({','.join(keys)})"),
    "DuckDB's CSV": lambda to, keys: by_duckdb(
        to, f"FORMAT csv, COMPRESSION gzip, APPEND, PARTITION_BY ({','.join(keys)})"
    ),
    "Spark's CSV": lambda to, keys: by_hand(
        to, keys, f"{SPARK_PART}.csv", lambda rows: csv(rows, header=False)
    ),
    "Hive": lambda to, keys: by_hand(to, keys, "000000_0.deflate", hive_text),
}


def sorted_days(*inputs):
    return {name: sorted(rows) for name, rows in read_days(*inputs).items()}


def names_in(*inputs):
    return list(DayFinder(CRITEO).find(list(map(str, inputs))))


@pytest.mark.parametrize("writer", WRITERS)
def test_partitions_are_days_and_columns(tmp_path, writer):
    WRITERS[writer](tmp_path / "nested", ["label", "day", "C6"])
    assert sorted_days(tmp_path / "nested") == BY_DAY
    WRITERS[writer](tmp_path / "logs.parquet", ["I3"])
    assert sorted_days(tmp_path / "logs.parquet") == {"logs": sorted(KEYS)}


def test_days_are_the_same_however_the_files_are_named(tmp_path):
    WRITERS["Spark's CSV"](tmp_path / "logs", ["day", "label"])
    everything = sorted((tmp_path / "logs").glob("*"))
    files = sorted(tmp_path.rglob("part-*"))
    write(tmp_path / f"logs/_temporary/0/{SPARK_PART}.csv", as_text(ROWS))
    for inputs in everything, files, [tmp_path / "logs/**"], [tmp_path / "logs/*/*/part-*"]:
        assert sorted_days(*inputs) == BY_DAY
    members = {str(path.relative_to(tmp_path)): path.read_bytes() for path in files}
    assert sorted_days(write(tmp_path / "a.tgz", gzip.compress(tarred(members)))) == BY_DAY


def test_parts_keep_their_writers_order(tmp_path):
    by_dask(ROWS, 12).to_parquet(tmp_path / "dask")
    by_dask(ROWS, 12).to_csv(tmp_path / "text")
    rule = pl.PartitionBy(tmp_path / "polars", max_rows_per_file=3)
    pl.from_arrow(PLAIN).lazy().sink_parquet(rule, mkdir=True)
    assert (tmp_path / "polars/0000000a.parquet").exists()
    for name in "dask", "text", "polars":
        assert read_days(tmp_path / name) == {name: KEYS}


@pytest.mark.parametrize(
    ("path", "day"),
    [
        ("logs/part_3.parquet", "logs"),
        ("logs/0.2353c987abb9439d9282e261f23768e1.parquet", "logs"),
        ("logs/000001_0_copy_2", "logs"),
        ("logs/20150215.parquet", "20150215"),
        ("logs/partner_1.tsv", "partner_1"),
        ("logs/site=a/day_4.tsv", "day_4"),
        ("logs/day=03/any/name", "day_3"),
        ("logs/DS=2024-01-05/dt=7/a", "2024-01-05"),
        ("logs/dt=20240105/a", "20240105"),
        ("logs/date=2024-01-05 00%3A00%3A00/a", "2024-01-05"),
        ("logs/date=2024-01-05%2000%3A00%3A00.000000+00%3A00/a", "2024-01-05"),
        ("logs/date=2024-01-05%2000%3A00%3A00%2B00/a", "2024-01-05"),
        ("logs/date=2024%2F01%2F05/a", "2024-01-05"),
        ("logs/day=__HIVE_DEFAULT_PARTITION__/a", "day_null"),
        ("logs/day=2015-03-10/part-0", "day_23"),
        ("logs/day=2015-03-11/part-0", "2015-03-11"),
        ("logs/date=2015-02-15/part-0", "2015-02-15"),
    ],
)
def test_day_is_named_after_its_file_folder_or_partition(tmp_path, path, day):
    # The outer folder is above the input, so it does not count as a partition.
    write(tmp_path / "date=1999-01-01" / path, as_text(ROWS[:9]))
    assert names_in(tmp_path / "date=1999-01-01/logs") == [day]


def test_empty_parts_and_empty_partitions_are_no_rows(tmp_path):
    frame = by_dask(ROWS.assign(kept=ROWS.index // 20 != 1), 3)
    frame[frame["kept"]].to_parquet(tmp_path / "day=0")
    assert pq.read_metadata(tmp_path / "day=0/part.1.parquet").num_rows == 0
    write_parquet(tmp_path / "day=0/part.3.parquet", pa.table({"other": pa.array([], pa.int8())}))
    write_parquet(tmp_path / "day=1/part.0.parquet", PLAIN[:0])
    write(tmp_path / "day=2/000000_0", b"")
    assert read_days(tmp_path) == {"day_0": KEYS[:20] + KEYS[40:]}
    write(tmp_path / "day=3/part.0.parquet", b"")
    with pytest.raises(DataError, match="day=3 is empty"):
        read_days(tmp_path)


def test_category_partition_is_decimal_where_the_other_hashes_are_integers(tmp_path):
    rows = ROWS.assign(C6=f"{12345678:08x}")
    hashes = {name: rows[name].map(lambda cell: int(cell, 16), "ignore") for name in CATEGORICAL}
    numbers = rows.assign(**hashes, label=rows["label"] == 1)
    numbers.astype(dict.fromkeys(CATEGORICAL, "Int64")).to_parquet(
        tmp_path / "logs", partition_cols=["C6", "label"]
    )
    assert (tmp_path / "logs/C6=12345678/label=true").is_dir()
    assert sorted(read(tmp_path / "logs")) == sorted(keys_of(rows))


def test_partition_supplies_a_numbered_column(tmp_path):
    ROWS.set_axis([f"_c{n}" for n in range(40)], axis=1).to_parquet(
        tmp_path / "logs", partition_cols=["_c0"]
    )
    assert sorted(read(tmp_path / "logs")) == sorted(KEYS)


def test_year_is_no_label(tmp_path):
    write(tmp_path / "y=2015/m=02/part-0", as_text(ROWS.drop(columns="label")))
    assert read(tmp_path) == [row[1:] for row in KEYS]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["label=2"], 'column label, and "2" is not a label'),
        (["label=__HIVE_DEFAULT_PARTITION__"], 'column label, and "" is not a label'),
        (["outcome=0", "outcome=1"], "partitions outcome=0 and outcome=1 that might be one"),
    ],
)
def test_partition_that_is_no_clear_label_is_refused(tmp_path, folders, message):
    for folder in folders:
        write_parquet(tmp_path / folder / "part-0", PLAIN.drop_columns("label"))
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_header_in_the_first_part_alone_is_refused_if_the_order_is_unusual(tmp_path):
    swapped = ROWS[["label", "I2", "I1", *ROWS.columns[3:]]]
    by_dask(swapped).to_csv(tmp_path / "logs", index=False, header_first_partition_only=True)
    with pytest.raises(DataError, match=r"1\.part has no header"):
        read(tmp_path / "logs")


def test_side_files_are_skipped_and_a_log_with_an_underscore_is_read(tmp_path):
    side = "schema.pbtxt", "_file_list.txt", "_metadata.json", "_metadata", "a_$folder$", "a.crc"
    for name in *side, "_notes.txt":
        write(tmp_path / name, b"no rows")
    for name in "day_0", "_day_1", "_old/day_0", "parts/part-0", "parts/_part-1":
        write(tmp_path / name, as_text(ROWS))
    messages = []
    assert sorted(DayFinder(CRITEO, log=messages.append).find([str(tmp_path)])) == [
        "_day_1",
        "day_0",
        "parts",
    ]
    assert sorted(line.split()[0].removeprefix(f"{tmp_path}/") for line in messages) == [
        "_notes.txt",
        "_old",
        "parts/_part-1",
    ]


def test_part_that_dasks_summary_leaves_out_is_refused(tmp_path):
    for parts in 3, 2:
        by_dask(ROWS, parts).to_parquet(tmp_path / "logs", write_metadata_file=True)
    with pytest.raises(DataError, match=r"_metadata does not list .*part\.2\.parquet"):
        read(tmp_path / "logs")
    (tmp_path / "logs/part.2.parquet").unlink()
    assert read(tmp_path / "logs") == KEYS


def hadoop_framed(content, codec):
    blocks = [content[at : at + 4000] for at in range(0, len(content), 4000)]
    chunks = (pa.compress(block, codec, asbytes=True) for block in blocks)
    pairs = zip(blocks, chunks, strict=True)
    return b"".join(len(b).to_bytes(4) + len(chunk).to_bytes(4) + chunk for b, chunk in pairs)


@pytest.mark.parametrize("codec", ["snappy", "lz4_raw"])
def test_text_in_hadoops_framing_is_read_and_checked(tmp_path, codec):
    content = hadoop_framed(as_text(ROWS), codec)
    write(tmp_path / "logs/part-1", bytes(4))
    write(tmp_path / "logs/part-0", content)
    assert read(tmp_path / "logs") == KEYS
    with pytest.raises(DataError, match="is cut short"):
        read(write(tmp_path / "day", content[:-3]))
    with pytest.raises(DataError, match="is a corrupt Hadoop"):
        read(write(tmp_path / "day", content + (4001).to_bytes(4) + content[4:]))


def commit(table, version, *actions):
    lines = "".join(f"{json.dumps(action)}\n" for action in actions)
    write(table / f"_delta_log/{version:020}.json", lines.encode())


def add(table, name, rows, **more):
    write_parquet(table / name, rows)
    return {"add": {"path": name.replace(" ", "%20"), **more}}


def remove(name):
    return {"remove": {"path": name.replace(" ", "%20")}}


@pytest.fixture
def delta(tmp_path):
    """Writes a Delta table whose first two files were compacted into one."""
    table = tmp_path / "table"
    old = {"day=2/part-a b": PLAIN[:10], "day=2/part-b": PLAIN[10:40]}
    commit(table, 0, *(add(table, name, rows) for name, rows in old.items()))
    commit(table, 1, add(table, "day=10/part-c", PLAIN[40:]))
    commit(table, 2, add(table, "day=2/part-d e", PLAIN[:40]), *map(remove, old))
    write_parquet(table / "day=10/part-uncommitted", PLAIN)
    return table


def test_delta_table_gives_only_its_current_files(delta):
    for inputs in [delta], [delta / "day=*"], sorted(delta.glob("day=*/*")):
        assert sorted_days(*inputs) == BY_DAY
    files = [{"add": {"path": name}} for name in ("day=2/part-d%20e", "day=10/part-c")]
    shutil.rmtree(delta / "_delta_log")
    write_parquet(delta / f"_delta_log/{2:020}.checkpoint.parquet", pa.Table.from_pylist(files))
    commit(delta, 3, remove("day=10/part-c"))
    assert read_days(delta) == {"day_2": KEYS[:40]}


@pytest.mark.parametrize(
    ("version", "action", "message"),
    [
        (3, {"add": {"path": "day=10/part-c", "deletionVector": {"offset": 1}}}, "deletion vec"),
        (3, {"metaData": {"configuration": {"delta.columnMapping.mode": "id"}}}, "column mapping"),
        (3, {"protocol": {"readerFeatures": ["catalogManaged"]}}, "the feature catalogManaged"),
        (3, {"add": {"path": "s3://bucket/part-0"}}, "files outside its partition folders"),
        (3, {"add": {"path": "day=3/part-0"}}, "lists day=3/part-0, which is missing"),
        (3, {"add": 7}, r"3\.json is damaged"),
        (4, {}, "lacks version 3"),
    ],
)
def test_delta_table_that_cannot_be_read_whole_is_refused(delta, version, action, message):
    commit(delta, version, action)
    with pytest.raises(DataError, match=message):
        read_days(delta)


def test_streamed_folder_gives_only_the_batches_that_spark_committed(tmp_path):
    for number, rows in enumerate([PLAIN[:20], PLAIN[20:], PLAIN]):
        write_parquet(tmp_path / f"logs/part-{number}", rows)
    for number, batch in enumerate(["9.compact", "10"]):
        entry = {"path": f"s3a://bucket/logs/part-{number}", "action": "add"}
        write(tmp_path / "logs/_spark_metadata" / batch, f"v1\n{json.dumps(entry)}".encode())
    assert read(tmp_path / "logs") == KEYS


@pytest.mark.parametrize(
    ("log", "folder", "kind"),
    [
        (".hoodie/hoodie.properties", "day=1", "a Hudi table"),
        ("metadata/00001-a.metadata.json", "data", "an Iceberg table"),
        ("metadata/v1.metadata.json", "data/day=1", "an Iceberg table"),
    ],
)
def test_table_with_another_log_is_refused_by_name(tmp_path, log, folder, kind):
    write(tmp_path / log, b"")
    part = write_parquet(tmp_path / folder / "part-0", PLAIN)
    for given in tmp_path, part.parent, part:
        with pytest.raises(DataError, match=f"is {kind}"):
            names_in(given)


@pytest.mark.parametrize(("key", "values"), [("dt", "ab"), ("site", "ab"), ("shard", (0, 1))])
def test_partition_kept_in_unlabelled_parts_is_not_suspected_of_being_the_label(
    tmp_path, key, values
):
    rows = ROWS.drop(columns="label")
    frame = pl.from_pandas(rows.assign(**{key: [values[0]] * 30 + [values[1]] * 30}))
    frame.write_parquet(tmp_path / "logs", partition_by=key)
    assert [row for day in read_days(tmp_path / "logs").values() for row in day] == keys_of(rows)


def test_inputs_in_order_leave_out_side_files_and_parts_without_rows(tmp_path):
    inputs = [
        write(tmp_path / "logs/_SUCCESS", b""),
        write_parquet(tmp_path / "logs/part-2", PLAIN),
        write_parquet(tmp_path / "logs/part-1", PLAIN[:0]),
        write_parquet(tmp_path / "logs/part-0", PLAIN),
        write(tmp_path / "day_0", b""),  # This file is not a part file, so reading it is an error.
    ]
    days = DayFinder(CRITEO).find_in_order(list(map(str, inputs)))
    assert [file.name for day in days for file in day.files] == ["part-2", "part-0", "day_0"]
