"""`prepare`, `stats` and `Transform.apply` agree with plain Python on a log with every role."""

import gzip
import json
import shutil
import statistics
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, Transform, UsageError, WorkspaceError
from clickmill.backends import host
from clickmill.counts import merging, parts, runs
from clickmill.storage.arrow import table_to_bytes, text_buffers
from clickmill.transform import text_vocabulary
from tests.support import shop
from tests.support.commands import clickmill_command, contents
from tests.support.rows import make_rows, write_text
from tests.support.shop import MIN_COUNT

DAYS = [shop.make_rows(300, seed) for seed in (1, 2, 3)]
KEPT = shop.kept([row for day in DAYS for row in day])


@pytest.fixture
def schema(tmp_path):
    return shop.write_schema(tmp_path)


@pytest.fixture
def days(tmp_path):
    """Returns three days, as CSV, as JSON lines and as Parquet."""
    return [
        shop.write_csv(tmp_path / "day_0.csv", DAYS[0]),
        shop.write_json_lines(tmp_path / "day_1.jsonl", DAYS[1]),
        shop.write_parquet(tmp_path / "day_2.parquet", DAYS[2], row_group_size=70),
    ]


def prepared(base):
    return pq.read_table(base / "crit_parquet")


def test_every_role_gives_the_oracles_values_in_every_format(jobs, base, days, schema):
    result = jobs.prepare(days, schema=schema, min_count=MIN_COUNT, part_rows=100)
    assert result.rows == len(KEPT) < 900
    table = prepared(base)
    shop.assert_columns_equal(table, shop.expected_columns(KEPT, KEPT))
    assert table["clicked"].type == table["rating"].type == table["item"].type == pa.int32()
    assert table["weight"].type == pa.float32()
    assert table["history"].type.value_type == pa.int32()

    assert not (base / "transform/vocab/history.parquet").exists()
    vocabulary = pq.read_table(base / "transform/vocab/item.parquet").to_pydict()
    counts = [item for item in shop.count_values(KEPT, "item", "history") if item[1] >= MIN_COUNT]
    assert list(zip(vocabulary["value"], vocabulary["count"], strict=True)) == counts


def test_other_readers_open_the_files(jobs, base, days, schema):
    jobs.prepare(days, schema=schema)
    expected = prepared(base).drop_columns("time").to_pydict()
    files = str(base / "crit_parquet/*.parquet")
    assert pl.read_parquet(files).drop("time").to_dict(as_series=False) == expected
    assert duckdb.read_parquet(files).to_arrow_table().drop_columns("time").to_pydict() == expected
    assert list(pd.read_parquet(base / "crit_parquet")["request"]) == expected["request"]


def test_apply_derives_the_same_from_a_moved_transform(jobs, base, days, schema, tmp_path):
    jobs.prepare(days, schema=schema, min_count=MIN_COUNT, fit_days="0-1")
    last_day = prepared(base).slice(len(KEPT) - len(shop.kept(DAYS[2])))
    (tmp_path / "items.dat").unlink()
    transform = Transform.load(shutil.move(base / "transform", tmp_path / "moved"))
    for table in pa.Table.from_pylist(DAYS[2]), pq.read_table(days[2]):
        assert transform.apply(table).equals(last_day)

    features = pa.Table.from_pylist(DAYS[2]).select(shop.FEATURE_INPUTS)
    unfiltered = transform.apply(features, filter_rows=False)
    expected = shop.expected_columns(list(map(shop.derive, DAYS[2])), shop.kept(DAYS[0] + DAYS[1]))
    for name in "request", "clicked", "rating", "weight":
        del expected[name]
    shop.assert_columns_equal(unfiltered, expected)
    assert transform.apply(features.slice(0, 0)).schema == unfiltered.schema
    with pytest.raises(DataError, match="The table has no column price"):
        transform.apply(features.drop_columns("price"))
    with pytest.raises(DataError, match='row 1, column price: "cheap" is not a number'):
        transform.apply(pa.Table.from_pylist([DAYS[2][0] | {"price": "cheap", "quantity": "1"}]))


def test_a_given_transform_brings_its_schema(jobs, base, days, schema, tmp_path):
    jobs.prepare(days, schema=schema)
    (tmp_path / "items.dat").unlink()
    clickmill.prepare(days, base_dir=tmp_path / "other", transform=base / "transform")
    assert contents(tmp_path / "other") == contents(base)


@pytest.mark.slow
def test_results_do_not_depend_on_workers_or_parts(jobs, mill, base, days, schema, tmp_path):
    mill.run(days, schema=schema, part_rows=64, k=2)
    threads, whole = tmp_path / "threads", tmp_path / "whole"
    clickmill.run(days, schema=schema, base_dir=threads, part_rows=64, k=2)
    assert contents(threads) == contents(base)
    clickmill.run(days, schema=schema, base_dir=whole, k=2)
    names = "transform", "stats.json"
    assert contents(whole, names) == contents(base, names)
    assert prepared(whole).equals(prepared(base))
    assert jobs.run().prepare.reused


def test_stats_are_exact(jobs, base, days, schema):
    jobs.stats(days, schema=schema, part_rows=100)
    stats = json.loads((base / "stats.json").read_text())
    assert (stats["rows"], stats["clicks"]) == (len(KEPT), sum(row["clicked"] for row in KEPT))

    prices = sorted(row["price"] for row in KEPT if row["price"] is not None)
    price = stats["columns"]["price"]
    assert (price["min"], price["max"]) == (prices[0], prices[-1])
    assert (price["nulls"], price["distinct"]) == (len(KEPT) - len(prices), len(set(prices)))
    assert price["mean"] == pytest.approx(statistics.fmean(prices), rel=1e-12)
    assert price["std"] == pytest.approx(statistics.stdev(prices), rel=1e-12)
    assert price["quantiles"]["0.5"] == statistics.median_low(prices)
    assert price["negative_share"] == sum(each < 0 for each in prices) / len(prices)
    assert sum(entry["rows"] for entry in price["histogram"]) == len(prices)
    logs = [[shop.signed_log(row[name] or 0) for row in KEPT] for name in ("price", "unit_price")]
    assert stats["correlations"]["matrix"][0][1] == pytest.approx(np.corrcoef(logs)[0, 1], abs=2e-5)
    assert stats["missing_together"][0]["columns"] == ["price", "unit_price"]

    for name in "country", "history", "where_when":
        counts = shop.count_values(KEPT, name)
        column = stats["columns"][name]
        assert [(top["value"], top["count"]) for top in column["top"]] == counts[:20]
        assert column["distinct"] == len(counts)
        assert column["nulls"] == sum(not row[name] for row in KEPT)
        clicks = dict(shop.count_values([row for row in KEPT if row["clicked"]], name))
        assert all(top["clicks"] == clicks.get(top["value"], 0) for top in column["top"])
    assert stats["columns"]["history"]["max_length"] == 4

    earlier = {row["where_when"] for row in shop.kept(DAYS[0])}
    unseen = [row["where_when"] not in earlier for row in shop.kept(DAYS[1])]
    assert stats["daily"]["day_1"]["columns"]["where_when"]["unseen"] == np.mean(unseen)


def colliding_texts():
    """Returns groups of different strings with the same key, of at most and of over 8 bytes."""
    groups = []
    for prefix in "", "a longer text ":
        texts = pa.array([f"{prefix}{number}" for number in range(400_000)], pa.large_string())
        keys = host().hash_texts(text_buffers(texts))
        distinct, counts = np.unique(keys, return_counts=True)
        groups += [texts.filter(keys == key).to_pylist() for key in distinct[counts > 1][:5]]
    assert len(groups) == 10
    return groups


@pytest.mark.parametrize("sorts_on_disk", [False, True])
def test_strings_with_one_hash_never_share_an_id(jobs, base, tmp_path, monkeypatch, sorts_on_disk):
    # With batches this small, equal keys also fall on both sides of a batch's end.
    monkeypatch.setattr(text_vocabulary, "BATCH_ENTRIES", 3)
    monkeypatch.setattr(runs, "MERGE_ENTRIES", 8)
    monkeypatch.setattr(runs, "MIN_ENTRIES_PER_RUN", 1)
    monkeypatch.setattr(merging, "PARTITION_ENTRIES", 16)
    monkeypatch.setattr(merging, "PARTITION_ENTRIES_PER_PART", 1)
    if sorts_on_disk:
        monkeypatch.setattr(text_vocabulary, "MAX_IN_MEMORY_BYTES", 0)
    groups = colliding_texts()
    unseen = groups[0].pop()
    texts = [text for group in groups for text in group]
    cells = np.random.default_rng(0).permutation(np.repeat(texts, np.arange(len(texts)) % 4 + 1))
    rows = [{"word": str(cell)} for cell in cells]
    paths = [shop.write_csv(tmp_path / f"day_{day}.csv", rows[day::2]) for day in (0, 1)]
    (tmp_path / "schema.toml").write_text('[columns]\nword = { role = "category" }')
    jobs.run(paths, schema=tmp_path / "schema.toml", min_count=1, part_rows=7)

    counts = shop.count_values(rows, "word")
    ids = {text: number for number, (text, _) in enumerate(counts, 3)}
    assert prepared(base)["word"].to_pylist() == [
        ids[row["word"]] for row in rows[::2] + rows[1::2]
    ]
    stats = json.loads((base / "stats.json").read_text())["columns"]["word"]
    assert [(top["value"], top["count"]) for top in stats["top"]] == counts[:20]
    applied = Transform.load(base / "transform").apply(pa.table({"word": [unseen, *ids]}))
    assert applied["word"].to_pylist() == [2, *ids.values()]


def test_the_hash_of_texts_is_a_stored_format():
    texts = pa.array(["", "a", "12345678", "日本 and more"], pa.large_string())
    assert host().hash_texts(text_buffers(texts)).tolist() == [
        168316246,
        3512869234,
        3283035485,
        908189722,
    ]


def test_column_names_are_only_text(jobs, base, tmp_path):
    names = ["../up", "a/b", "pairs", "x", "x codes", ".hidden", 'q"; DROP', "=1+1", "名" * 200]
    rows = [dict.fromkeys(names, f"v{number % 3}") | {"n.1": number % 7} for number in range(60)]
    entries = [f'{json.dumps(name)} = {{ role = "category" }}' for name in names]
    entries += ['"n.1" = { role = "numeric" }', """y = { role = "numeric", sql = '"n.1" + 1' }"""]
    (tmp_path / "schema.toml").write_text("\n".join(["[columns]", *entries]))
    jobs.run(shop.write_csv(tmp_path / "log.csv", rows), schema=tmp_path / "schema.toml", k=2)

    table = prepared(base)
    assert table.column_names == [*names, "n.1", "y"]
    assert all(table[name].to_pylist() == [3, 4, 5] * 20 for name in names)
    assert len(list((base / "transform/vocab").glob("[!.]*.parquet"))) == len(names)
    assert {path.name for path in (base / "transform").iterdir()} == {
        "lookup",
        "transform.json",
        "vocab",
    }
    jobs.export(format="csv", out=tmp_path / "out")
    assert "'=1+1" in pd.read_csv(tmp_path / "out/part-000000.csv").columns


@pytest.mark.slow
@pytest.mark.parametrize("width", [300, pytest.param(2000, marks=pytest.mark.extended)])
def test_many_columns(jobs, base, tmp_path, width):
    values = np.random.default_rng(0).integers(5, size=(200, width))
    values[:, 0] %= 2
    frame = pd.DataFrame(values).add_prefix("c")
    numeric = frame.columns[1 : width // 2]
    frame[numeric] = frame[numeric] + 0.5
    frame.to_csv(tmp_path / "wide.csv", index=False)
    jobs.run(tmp_path / "wide.csv", label="c0", k=2)
    table = prepared(base)
    assert table.shape == (200, width)
    logs = np.log1p(frame["c99"])
    np.testing.assert_allclose(table["c99"], (logs - logs.mean()) / logs.std(), atol=1e-6)
    assert len(set(zip(table[width - 1].to_pylist(), frame[f"c{width - 1}"], strict=True))) == 5


def test_a_changed_schema_reads_the_days_again(jobs, base, days, schema, capsys):
    jobs.run(days, schema=schema, k=2)
    before = contents(base)
    schema.write_text(shop.SCHEMA.replace('price = { role = "numeric" }', ""))
    assert jobs.run().prepare.reused
    assert "has changed. It is read again only with --schema" in capsys.readouterr().err

    jobs.stats(schema=schema)
    with pytest.raises(WorkspaceError, match="earlier schema"):
        jobs.cluster()
    jobs.run()
    assert "price" not in prepared(base).column_names

    changed = contents(base)
    schema.write_text(
        shop.SCHEMA.replace('country = { role = "category"', 'country = { role = "numeric"')
    )
    with pytest.raises(DataError, match=r"column country: .* is not a number"):
        jobs.run(schema=schema)
    assert contents(base) == changed
    assert jobs.run().prepare.reused
    schema.write_text(shop.SCHEMA)
    (base / "clusters/kmeans.json").unlink()  # A new fit would keep the ids of this one.
    jobs.run(schema=schema)
    assert contents(base) == before


def test_a_changed_side_table_counts_once_the_schema_is_named(jobs, base, days, schema, tmp_path):
    jobs.prepare(days, schema=schema, min_count=1)
    assert jobs.prepare(schema=schema).reused
    (tmp_path / "items.dat").write_text("1::One::Noir\n")
    assert jobs.prepare().reused
    jobs.prepare(schema=schema)
    assert pq.read_table(base / "transform/vocab/genres.parquet")["value"].to_pylist() == ["Noir"]
    (tmp_path / "items.dat").write_text("1::One::Noir\n1::One::Noir\n1::One::Drama\n")
    with pytest.raises(DataError, match='different rows for the key "1": rows 1 and 3'):
        jobs.prepare(schema=schema)


def test_a_changed_side_table_is_noticed_after_the_raw_files_are_gone(
    jobs, days, schema, tmp_path, capsys
):
    jobs.prepare(days, schema=schema)
    for day in days:
        day.unlink()
    assert jobs.prepare(schema=schema).reused
    (tmp_path / "items.dat").write_text("1::One::Noir\n")
    jobs.prepare()
    assert "items.dat has changed" in capsys.readouterr().err


def test_a_renamed_label_is_pointed_out(jobs, tmp_path, capsys):
    (tmp_path / "s.toml").write_text('[columns]\ny = { role = "label" }\nc = { role = "category" }')
    (tmp_path / "day_0.csv").write_text("y,c,note\n1,a,b\n")
    (tmp_path / "day_1.csv").write_text("c,Note\na,b\n")
    (tmp_path / "day_2.csv").write_text("clicked,c,note\n1,a,b\n")
    jobs.prepare([tmp_path / "day_0.csv", tmp_path / "day_1.csv"], schema=tmp_path / "s.toml")
    assert "no column for the label" not in capsys.readouterr().err
    jobs.prepare(tmp_path / "day_2.csv")
    warning = " ".join(capsys.readouterr().err.split())
    assert "day_2 has no column for the label y" in warning
    assert "does not know its column clicked." in warning


def test_days_without_labels_are_kept_apart(jobs, base, days, schema, tmp_path):
    rows = [{name: row[name] for name in ("request", *shop.FEATURE_INPUTS)} for row in DAYS[2]]
    jobs.prepare(
        [days[0], shop.write_csv(tmp_path / "test.csv", rows)], schema=schema, min_count=MIN_COUNT
    )
    expected = shop.expected_columns(shop.kept(DAYS[2]), shop.kept(DAYS[0]))
    for name in "clicked", "rating", "weight":
        del expected[name]
    shop.assert_columns_equal(pq.read_table(base / "crit_parquet_unlabelled"), expected)


def test_partition_folders_supply_columns(jobs, base, tmp_path):
    frame = pd.DataFrame({"day": [0, 0, 1, 1], "Shop": ["a", "b", "a", "a"], "y": [0, 1, 1, 0]})
    frame.to_parquet(tmp_path / "log", partition_cols=["day", "Shop"])
    (tmp_path / "s.toml").write_text(
        '[columns]\ny = { role = "label" }\nshop = { role = "category" }'
    )
    result = jobs.prepare(tmp_path / "log", schema=tmp_path / "s.toml", min_count=1)
    assert result.days == ("day_0", "day_1")
    assert prepared(base).to_pydict() == {"y": [0, 1, 1, 0], "shop": [3, 4, 3, 3]}


def test_logs_at_urls(jobs, base, days, schema, web, tmp_path):
    for path in days:
        web.files[f"/{path.name}"] = path.read_bytes()
    jobs.prepare([f"{web.url}/{path.name}" for path in days], schema=schema, min_count=MIN_COUNT)
    shop.assert_columns_equal(prepared(base), shop.expected_columns(KEPT, KEPT))


def test_a_stopped_compressed_day_resumes_at_its_next_part(
    jobs, base, schema, tmp_path, monkeypatch
):
    from clickmill.jobs.scan import staging

    path = tmp_path / "day_0.csv.gz"
    path.write_bytes(gzip.compress(shop.write_csv(tmp_path / "plain", DAYS[0]).read_bytes()))
    count = staging.count_log_rows
    counted = []

    def count_until_full(*arguments):
        counted.append(None)
        if len(counted) == 4:
            raise MemoryError
        return count(*arguments)

    monkeypatch.setattr(staging, "count_log_rows", count_until_full)
    with pytest.raises(clickmill.ResourceError):
        jobs.prepare(path, schema=schema, part_rows=50, min_count=MIN_COUNT)
    jobs.prepare()
    assert len(counted) == 300 // 50 + 1
    rows = shop.kept(DAYS[0])
    shop.assert_columns_equal(prepared(base), shop.expected_columns(rows, rows))


def test_a_log_without_numbers_is_clustered_on_request(jobs, base, days, tmp_path):
    (tmp_path / "s.toml").write_text('[columns]\nhistory = { role = "category", list = "^" }')
    assert jobs.run(days, schema=tmp_path / "s.toml").cluster is None
    assert (base / "report.html").exists()
    with pytest.raises(DataError, match="the schema has only lists"):
        jobs.cluster()
    (tmp_path / "s.toml").write_text('[columns]\ncountry = { role = "category" }')
    assert jobs.run(schema=tmp_path / "s.toml").cluster is None
    assert jobs.cluster(k=3).columns == ("country",)
    assert jobs.run().cluster.reused


@pytest.mark.parametrize("recipe", ["hash", "bars-x4", "nvtabular"])
def test_other_built_in_recipes_apply(jobs, base, days, schema, recipe):
    jobs.prepare(days[0], schema=schema, recipe=recipe)
    applied = Transform.load(base / "transform").apply(pa.Table.from_pylist(DAYS[0]))
    assert applied.equals(prepared(base))


@pytest.mark.parametrize("recipe", ["raw", "torchrec"])
def test_recipes_for_criteos_hashes_are_refused(jobs, days, schema, recipe):
    with pytest.raises(UsageError, match=r"the values are texts|only for Criteo"):
        jobs.prepare(days[0], schema=schema, recipe=recipe)


def test_a_log_without_a_schema_gets_a_hint(base, days):
    for path in days:
        command = clickmill_command("prepare", path, "--base-dir", base, status=1)
        assert "--label" in command.stderr


def test_the_default_min_count_follows_the_schema(jobs, days, schema, tmp_path):
    criteo_day = write_text(tmp_path / "criteo.tsv", make_rows(30))
    assert jobs.prepare(criteo_day).min_count == 15
    assert jobs.prepare(days[0], schema=schema, replace=True).min_count == 2
    assert jobs.prepare(min_count=4).min_count == jobs.prepare().min_count == 4
    assert jobs.prepare(criteo_day, schema="criteo", replace=True).min_count == 15


def test_a_held_out_file_keeps_its_extension_only_beside_a_namesake(schema, tmp_path):
    paths = [shop.write_csv(tmp_path / f"log.{word}.csv", DAYS[0]) for word in ("train", "test")]
    for inputs, names in (paths, ["log", "log.test"]), (paths[1], ["log"]):
        result = clickmill.prepare(inputs, schema=schema, base_dir=tmp_path / str(len(names)))
        assert list(result.days) == names


def test_ids_of_equally_frequent_values_follow_their_bytes(jobs, base, tmp_path):
    random = np.random.default_rng(0)
    values = ["".join(random.choice(["a", "é", "prefix-8"], size)) for size in [*range(1, 6)] * 60]
    (tmp_path / "log.csv").write_text("\n".join(["c", *values]))
    (tmp_path / "s.toml").write_text('[columns]\nc = { role = "category" }')
    jobs.prepare(tmp_path / "log.csv", schema=tmp_path / "s.toml", min_count=1)
    expected = sorted(set(values), key=lambda value: (-values.count(value), value.encode()))
    assert pq.read_table(base / "transform/vocab/c.parquet")["value"].to_pylist() == expected


def test_parts_that_an_earlier_release_staged_give_the_same_files(
    jobs, base, days, schema, tmp_path, monkeypatch
):
    def in_one_stream(carried, _):
        yield parts.CARRIED_GROUP, [table_to_bytes(pa.table(carried))]

    clickmill.prepare(days[0], schema=schema, base_dir=tmp_path / "current")
    monkeypatch.setattr(parts, "_carried_groups", in_one_stream)
    jobs.prepare(days[0], schema=schema)
    assert contents(base) == contents(tmp_path / "current")


@pytest.mark.slow
def test_prepare_does_not_import_pandas(tmp_path):
    (tmp_path / "log.csv").write_text("id,y,x,t,h\na,1,,2026-03-01,1^2\nb,0,2.5,2026-03-02,1\n")
    (tmp_path / "s.toml").write_text(
        '[columns]\nid = { role = "id" }\ny = { role = "label" }\nx = { role = "numeric" }\n'
        't = { role = "time", parts = ["day"] }\nh = { role = "category", list = "^" }'
    )
    script = (
        "import clickmill, sys; clickmill.prepare('log.csv', schema='s.toml', base_dir='work'); "
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
