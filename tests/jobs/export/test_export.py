"""`export` writes each format and split correctly, and a failure leaves the earlier export."""

import gzip
import json
import os
import signal
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from clickmill import DataError, ResourceError, UsageError, WorkspaceError
from clickmill.jobs.export import files, shuffle
from clickmill.jobs.prepare.engines.nvtabular import environment
from clickmill.prepared.permutation import Permutation
from clickmill.runtime.runtime import Runtime
from clickmill.storage.files import write_at
from tests.support import oracle, recipes
from tests.support.commands import Command, clickmill_command, contents, kill, last_log, write_times
from tests.support.rows import as_table, make_rows, write, write_text

ROWS = make_rows(701)
DAYS = {"day_0": ROWS[:300], "day_1": ROWS[300:500], "day_2": ROWS[500:]}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(mill, base):
    def prepared(recipe="default", days=DAYS, **options):
        for name, rows in days.items():
            write_text(base / "crit_orig" / name, rows)
        mill.prepare(recipe=recipe, **{"part_rows": 200} | options)
        return pq.read_table(base / "crit_parquet")

    return prepared


def in_order(table):
    return table.sort_by([(name, "ascending") for name in table.column_names])


def npy(out, name):
    return [np.load(out / f"{name}_{kind}.npy") for kind in ("labels", "dense", "sparse")]


def test_dlrm_files_equal_a_plain_reference(mill, prepare, out):
    prepare("dlrm")
    result = mill.export(format="dlrm", out=out)
    rows = recipes.dlrm(ROWS, ROWS).to_numpy(np.int32)
    for name, expected in ("train", rows[:500]), ("test", rows[500:601]), ("val", rows[601:]):
        assert (out / f"{name}_data.bin").read_bytes() == expected.tobytes()
        # DLRM's trainer opens these, given its script's --processed-data-file.
        assert (out / f"terabyte_processed_{name}.bin").read_bytes() == expected.tobytes()
    with np.load(out / "day_fea_count.npz") as sizes, np.load(out / "day_day_count.npz") as days:
        assert sizes["counts"].tolist() == [len(set(column)) for column in rows.T[14:]]
        assert days["total_per_file"].tolist() == [300, 200, 201]
    assert sorted(result.files) == sorted(out.iterdir())
    assert mill.export(format="dlrm", out=out).reused
    assert list(mill.export(format="csv", out=out).files) == list(out.iterdir())


def test_torchrec_shuffles_across_the_training_days_alone(mill, prepare, out):
    rows = prepare("torchrec").to_pandas().to_numpy(np.float64)
    mill.export(format="torchrec", out=out)
    assert [each.dtype for each in npy(out, "day_0")] == [np.int32, np.float32, np.int32]
    assert (np.vstack([np.hstack(npy(out, day)) for day in DAYS]) == rows).all()
    mill.export(format="torchrec", out=out, shuffle=True)
    first, second, last = (np.hstack(npy(out, day)).tolist() for day in DAYS)
    assert last == rows[500:].tolist()
    assert sorted(first + second) == sorted(rows[:500].tolist())
    assert 80 < sum(row in rows[300:500].tolist() for row in first) < 160


@pytest.mark.parametrize("recipe", ["default", "raw"])
def test_shards_are_equal_and_read_back_equal(mill, prepare, out, recipe):
    expected = prepare(recipe)
    mill.export(format="parquet", out=out, shards=3)
    assert [pq.read_metadata(path).num_rows for path in sorted(out.iterdir())] == [234, 234, 233]
    assert pq.read_table(out).equals(expected)
    assert pl.read_parquet(out).equals(pl.from_arrow(expected))
    mill.export(format="csv", out=out, shards=2)
    if recipe == "raw":
        expected = as_table(ROWS).rename_columns(oracle.NAMES)
    types = csv.ConvertOptions(column_types=expected.schema, strings_can_be_null=True)
    tables = [csv.read_csv(path, convert_options=types) for path in sorted(out.iterdir())]
    assert list(map(len, tables)) == [351, 350]
    assert pa.concat_tables(tables).to_pydict() == expected.to_pydict()


def test_splits_by_day_and_by_halves(mill, prepare, out):
    rows = prepare("raw")
    for options, expected in [
        ({"split": "halves"}, {"train": rows[:500], "valid": rows[500:601], "test": rows[601:]}),
        ({"split": "day"}, {"train": rows[:500], "valid": rows[500:]}),
        (
            {"valid_days": 1},
            {"train": pa.concat_tables([rows[:300], rows[500:]]), "valid": rows[300:500]},
        ),
    ]:
        result = mill.export(format="parquet", out=out, **options)
        assert result.split_rows == {name: len(table) for name, table in expected.items()}
        assert {path.name: pq.read_table(path) for path in out.iterdir()} == expected


def test_shuffle_and_draw_depend_on_the_seed_alone(mill, prepare, out, base, monkeypatch):
    def exported(**options):
        mill.export(format="parquet", out=out, split="8:1:1", shards=2, **options)
        return [pq.read_table(out / name) for name in ("train", "valid", "test")]

    rows = prepare("raw")
    before = contents(base)
    drawn, shuffled = exported(seed=5), exported(seed=5, shuffle=True)
    assert list(map(len, drawn)) == [561, 70, 70]
    assert in_order(pa.concat_tables(drawn)) == in_order(rows)
    assert shuffled[1:] == drawn[1:] != exported(seed=6)[1:]
    assert shuffled[0] != drawn[0]
    assert in_order(shuffled[0]) == in_order(drawn[0])
    assert contents(base) == before
    prepare("raw", part_rows=120)
    monkeypatch.setattr(shuffle, "FAN_IN", 2)
    monkeypatch.setattr(shuffle, "SPAN_ROWS", 190)
    assert exported(seed=5, shuffle=True) == shuffled
    assert last_log(base).count("shuffle:") >= 3


@pytest.mark.parametrize("size", [1, 2, 3, 10, 4097, 100_003])
def test_permutation_is_one_to_one_in_any_batches(size):
    places = Permutation(size, (1,)).positions(0, size)
    assert sorted(places.tolist()) == list(range(size))
    assert (
        Permutation(size, (1,)).positions(size // 2, size - size // 2) == places[size // 2 :]
    ).all()


def test_permutation_mixes_evenly_even_at_full_size():
    places = Permutation(4_373_472_329, (0,)).positions(4_300_000_000, 200_000) // 437_347_233
    pairs = np.bincount(places[::2] * 10 + places[1::2], minlength=100)
    # This is a chi-squared test with 99 degrees of freedom.
    assert ((pairs - 1000) ** 2 / 1000).sum() < 150


def test_hugectr_has_its_documented_layout(mill, prepare, out, base):
    rows = prepare("nvtabular")
    mill.export(format="hugectr", out=out, split="day", shards=2)
    count, *paths = (out / "train/_file_list.txt").read_text().splitlines()
    tables, about = (
        list(map(pq.read_table, paths)),
        json.loads((out / "train/_metadata.json").read_text()),
    )
    assert (count, len(paths)) == ("2", 2)
    assert about["file_stats"] == [
        {"file_name": os.path.basename(p), "num_rows": 250} for p in paths
    ]
    for role, names, kind in [
        ("labels", ["label"], pa.float32()),
        ("conts", oracle.DENSE, pa.float32()),
        ("cats", oracle.CATEGORICAL, pa.int64()),
    ]:
        fields = [tables[0].schema.field(each["index"]) for each in about[role]]
        assert [each["col_name"] for each in about[role]] == [f.name for f in fields] == names
        assert {(field.type, field.nullable) for field in fields} == {(kind, False)}
    assert pa.concat_tables(tables).cast(rows.schema) == rows[:500]
    sizes = json.loads((out / "_slot_sizes.json").read_text())
    expected = {name: ROWS[name][:500].nunique() + 3 for name in oracle.CATEGORICAL}
    assert sizes == {"slot_size_array": list(expected.values()), "slot_sizes": expected}


MERLIN_READER = """
import json, sys
import numpy as np
from merlin.dataloader.loader_base import LoaderBase
from merlin.io import Dataset
data = Dataset(sys.argv[1], engine="parquet", cpu=True)
batches = list(LoaderBase(data, batch_size=128, shuffle=False))
print(json.dumps({
    "labels": np.concatenate([y for _, y in batches]).tolist(),
    "features": {n: np.concatenate([x[n] for x, _ in batches]).tolist() for n in batches[0][0]},
    "continuous": data.schema.select_by_tag("continuous").column_names,
    "ids": {c.name: c.int_domain.max + 1 for c in data.schema.select_by_tag("categorical")},
}))
"""


@pytest.mark.slow
def test_merlins_loader_reads_the_export_with_the_label_apart(mill, prepare, out, tmp_path):
    rows = prepare(min_count=1).to_pydict()
    mill.export(format="merlin", out=out, shards=2)
    python = environment.built_python(tmp_path / "log", print)
    found = json.loads(subprocess.check_output([python, "-I", "-c", MERLIN_READER, out]))
    assert found["labels"] == rows.pop("label")
    assert (found["features"], found["continuous"]) == (rows, oracle.DENSE)
    assert found["ids"] == {name: ROWS[name].nunique() + 3 for name in oracle.CATEGORICAL}


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:Local function is not", "ignore::ResourceWarning"
)  # These warnings come from TorchRec.
def test_torchrec_reads_the_export_and_makes_the_same_from_real_rows(
    mill, real_data, out, tmp_path, torchrec
):
    from torchrec.datasets.criteo import BinaryCriteoUtils, InMemoryBinaryCriteoIterDataPipe

    lines = gzip.decompress((real_data / "tb_day0_head1000.gz").read_bytes()).splitlines(True)
    days = [write(tmp_path / f"day_{n}", b"".join(lines[n * 500 :][:500])) for n in range(2)]
    kinds = "dense", "sparse", "labels"
    for day in days:
        BinaryCriteoUtils.tsv_to_npys(str(day), *(f"{day}_{kind}.npy" for kind in kinds))
    sparse = [f"{day}_sparse.npy" for day in days]
    BinaryCriteoUtils.sparse_to_contiguous(sparse, str(tmp_path), 0, output_file_suffix=".npy")
    mill.prepare(days, recipe="torchrec", part_rows=300)
    mill.export(format="torchrec", out=out)
    for day in days:
        for ours, theirs in zip(npy(out, day.name), npy(tmp_path, day.name), strict=True):
            np.testing.assert_array_equal(ours, theirs)
    paths = ([str(out / f"{day.name}_{kind}.npy") for day in days] for kind in kinds)
    batches = list(InMemoryBinaryCriteoIterDataPipe("train", *paths, 250, rank=0, world_size=1))
    assert [int(n) for batch in batches for n in batch.labels] == [int(line[:1]) for line in lines]
    assert (
        batches[3].sparse_features["cat_9"].values().tolist()
        == npy(out, "day_1")[2][250:, 9].tolist()
    )


def test_what_cannot_be_exported_is_refused_with_the_remedy(mill, prepare, out, base):
    with pytest.raises(WorkspaceError, match="clickmill prepare"):
        mill.export(format="csv", out=out)
    prepare("raw", {"train": ROWS[:5]})
    for kind, options, message in [
        (DataError, {"format": "dlrm"}, "prepare --recipe dlrm"),
        (DataError, {"format": "torchrec"}, "prepare --recipe torchrec"),
        (DataError, {"format": "hugectr"}, "prepare --recipe nvtabular"),
        (UsageError, {"format": "tfrecord"}, "torchrec or dlrm or merlin"),
        (UsageError, {"out": None}, "--out is needed"),
        (UsageError, {"out": base / "crit_parquet/x"}, "workspace's own"),
        (UsageError, {"out": "s3://bucket/x"}, "a local path"),
        (UsageError, {"out": base.parent}, "workspace's own"),
        (UsageError, {"split": "0.8,0.1"}, "shares such as"),
        (UsageError, {"split": "day"}, "leaves none for train"),
        (UsageError, {"split": "halves", "valid_days": "train"}, "--valid-days is for"),
        (UsageError, {"shards": 6}, "too few for --shards"),
    ]:
        with pytest.raises(kind, match=message):
            mill.export(**{"format": "csv", "out": out} | options)
    assert not out.exists()
    mine = write(out / "notes.txt", b"mine")
    with pytest.raises(WorkspaceError, match=r"notes\.txt"):
        mill.export(format="csv", out=out)
    assert list(out.iterdir()) == [mine]


def test_an_export_is_kept_until_its_rows_or_files_change(mill, prepare, out):
    prepare()
    [file] = mill.export(format="csv", out=out).files
    written, content = write_times(out), file.read_bytes()
    assert mill.export(format="csv", out=out).reused
    assert write_times(out) == written
    # A changed file could be the user's work, or another workspace's export.
    file.write_bytes(content[:-9])
    for name in "csv", "parquet":
        with pytest.raises(WorkspaceError, match=r"000\.csv is in the way"):
            mill.export(format=name, out=out)
    file.unlink()
    file.mkdir()
    with pytest.raises(WorkspaceError, match=r"000\.csv is in the way"):
        mill.export(format="csv", out=out)
    file.rmdir()
    mill.export(format="csv", out=out)
    assert file.read_bytes() == content
    rows = prepare(min_count=2)
    mill.export(format="csv", out=out)
    assert pd.read_csv(file)["C1"].tolist() == rows["C1"].to_pylist()
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "work"]


def test_an_export_that_has_become_an_input_is_never_replaced(mill, prepare, out):
    prepare("raw", {"day_0": ROWS[:50]})
    [file] = mill.export(format="parquet", out=out).files
    mill.prepare(out, replace=True, recipe="default")
    content = file.read_bytes()
    for name in "parquet", "csv":
        with pytest.raises(UsageError, match="is an input of this workspace"):
            mill.export(format=name, out=out)
    assert file.read_bytes() == content


def test_a_refused_or_failed_export_leaves_the_earlier_one(mill, prepare, out, base, monkeypatch):
    prepare()
    mill.export(format="parquet", out=out, split="day")
    before = contents(base), contents(out, ["."])
    with pytest.raises(UsageError, match="too few for --shards"):
        mill.export(format="csv", out=out, split="day", shards=999)
    # This simulates a network filesystem that loses one node's write.
    monkeypatch.setattr(Runtime, "spans_nodes", True)
    monkeypatch.setattr(files, "write_at", overwriting_a_piece)
    with pytest.raises(WorkspaceError, match="does not read back"):
        mill.export(format="csv", out=out, split="day")
    assert (contents(base), contents(out, ["."])) == before
    monkeypatch.undo()
    mill.export(format="csv", out=out, split="day")
    found = pd.read_csv(out / "train/part-000000.csv")
    np.testing.assert_allclose(found, oracle.prepared(ROWS[:500]), atol=1e-5)


def overwriting_a_piece(path, offset, buffers, *, durable):
    file_fingerprint = write_at(path, offset, buffers, durable=durable)
    write_at(path, 1000, [bytes(10)])
    return file_fingerprint


def test_a_mount_point_takes_an_export_unless_it_is_too_small(mill, prepare, other_filesystem):
    rows = prepare()
    filler = write(other_filesystem / ".filler", bytes(100 * 2**20 - 20_000))
    with pytest.raises(ResourceError, match="is free"):
        mill.export(format="parquet", out=other_filesystem)
    filler.unlink()
    mill.export(format="parquet", out=other_filesystem)
    assert [pq.read_table(path) for path in other_filesystem.iterdir()] == [rows]


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [["dlrm"], ["parquet", "--shuffle", "--shards", 3]],
)
def test_a_killed_export_shows_nothing_and_goes_on(mill, base, out, tmp_path, options):
    mill.synth(days="0-2", rows=350_000)
    mill.prepare(recipe="dlrm", part_rows=50_000)
    export = ["export", "--base-dir", base, "--format", *options, "--out"]
    clickmill_command(*export, tmp_path / "whole", "--workers", 2)
    command = Command(*export, out, "--workers", 1)
    ledgers = lambda: tmp_path.glob(".out*/*/ledger.jsonl")  # noqa: E731
    command.await_state(lambda: any(b"write 1" in path.read_bytes() for path in ledgers()))
    # The main process is killed first, since finding the others takes a while.
    command.process.kill()
    kill(command.processes())
    command.finish(-signal.SIGKILL)
    assert not out.exists()
    with next(tmp_path.glob(".out*/*/0.draft")).open("r+b") as draft:
        draft.write(bytes(5000))  # This simulates a power cut.
    assert "steps were done before" in clickmill_command(*export, out).stderr
    assert contents(out, ["."]) == contents(tmp_path / "whole", ["."])
    assert not list(ledgers())
