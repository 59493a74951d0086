"""`make bench` tiles real rows faithfully, and its checks and shares can be trusted."""

import gzip
import json
import sys
import zlib

import numpy as np
import polars as pl
import pytest

from benchmarks import real_rows
from benchmarks.clustering import lasting_start
from benchmarks.measure import Run, run
from benchmarks.parallelism import check_same_files, joined, serial_time
from benchmarks.real_rows import CATEGORICAL, DENSE, NAMES, read_sample, real_days, tiled
from benchmarks.speed import describe_rows, parse_options
from benchmarks.startup import install
from clickmill import KMeans

SAMPLE_ROWS = 100


@pytest.fixture
def sample_file(tmp_path):
    """Returns a file whose label is the row's number, so that each copy can be traced back.

    C1 has a value of its own in 60 rows, and common values in the others.
    """
    lines = []
    for row in range(SAMPLE_ROWS):
        dense = [1000 + row, -1, 0, *[row if row % 3 else ""] * 10]
        values = [row if row < 60 else 1000 + row % 20, *[0xFFFFFF00 + row % 4] * 24]
        last = "" if row % 5 else "000000ab"
        lines.append([row, *dense, *(f"{value:08x}" for value in values), last])
    path = tmp_path / "sample.tsv"
    path.write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
    return path


def read_text(path):
    schema = {name: pl.String if name in CATEGORICAL else pl.Int32 for name in NAMES}
    return pl.read_csv(path, separator="\t", has_header=False, schema=schema)


def tile(path, rows):
    return pl.DataFrame(tiled(read_sample([path]), rows, np.random.default_rng(0)))


def test_tiling_changes_only_dense_values_and_rare_categories(sample_file):
    copies = tile(sample_file, 20 * SAMPLE_ROWS)
    labels = copies["label"]
    originals = read_text(sample_file)[labels]
    assert np.bincount(labels).tolist() == [20] * SAMPLE_ROWS
    assert not labels[:SAMPLE_ROWS].is_sorted()
    assert copies.select(pl.all().is_null()).equals(originals.select(pl.all().is_null()))

    unchanged = [*DENSE[1:3], *CATEGORICAL[1:]]
    assert copies[unchanged].equals(originals[unchanged])
    assert 0.09 < (copies[DENSE[0]] / originals[DENSE[0]] - 1).abs().max() < 0.101
    is_replaced = copies[CATEGORICAL[0]] != originals[CATEGORICAL[0]]
    assert not is_replaced.filter(labels >= 60).any()
    assert 0 < is_replaced.filter(labels < 60).mean() < 1


def test_distinct_values_grow_with_the_share_that_occurs_once(sample_file):
    few, many = (tile(sample_file, rows)[CATEGORICAL[0]].n_unique() for rows in (3_000, 30_000))
    assert np.log10(many / few) == pytest.approx(60 / 80, abs=0.05)


def test_all_forms_hold_the_same_rows_and_are_written_once(sample_file, tmp_path, monkeypatch):
    monkeypatch.setattr(real_rows, "HUB_FILE_ROWS", 100)
    text, packed, hub = (
        real_days([sample_file], tmp_path, form, 2, 250) for form in ("text", "gzip", "parquet")
    )
    days = [(text / f"day_{day}").read_bytes() for day in range(2)]
    assert days[0] != days[1]
    assert gzip.decompress((packed / "day_1.gz").read_bytes()) == days[1]
    parts = sorted((hub / "day=2015-02-16").iterdir())
    assert len(parts) == 3
    assert pl.read_parquet(parts, hive_partitioning=False).equals(read_text(text / "day_1"))
    # Unlike gzip's, zlib's decompressor stops after the first member of an archive.
    one_day = (joined(packed, tmp_path / "joined") / "day_0.gz").read_bytes()
    assert zlib.decompressobj(wbits=31).decompress(one_day) == b"".join(days)

    (text / "day_0").write_text("kept")
    assert (real_days([sample_file], tmp_path, "text", 2, 250) / "day_0").read_text() == "kept"
    sample_file.write_bytes(days[0])
    assert real_days([sample_file], tmp_path, "text", 2, 250) != text


def test_the_heading_counts_rows_that_two_files_share_once(sample_file, tmp_path):
    commas = tmp_path / "sample.csv"
    commas.write_text(sample_file.read_text().replace("\t", ","))
    heading = describe_rows(parse_options(["--real-rows", str(sample_file), str(commas)]))
    assert "100 distinct real rows of sample.tsv, sample.csv" in heading


@pytest.mark.parametrize("text", ["", "\t" * 38, ",".join(NAMES), "0" + "\t" * 39 + "2.8E+05"])
def test_a_file_without_labelled_rows_is_refused(tmp_path, text):
    (tmp_path / "rows").write_text(text)
    with pytest.raises(SystemExit, match="needs plain text with a label"):
        read_sample([tmp_path / "rows"])


def test_real_rows_never_head_a_table_of_synthetic_ones(sample_file, capsys):
    assert "train" in parse_options([]).only
    assert "train" not in parse_options(["--real-rows", str(sample_file)]).only
    with pytest.raises(SystemExit):
        parse_options(["--real-rows", str(sample_file), "--only", "train"])
    assert "only on synthetic rows" in capsys.readouterr().err


def test_the_serial_share_includes_start_up_and_exit(tmp_path):
    (tmp_path / "runs/only").mkdir(parents=True)
    record = {"total_seconds": 9.0, "serial_seconds": 0.5}
    (tmp_path / "runs/only/run.json").write_text(json.dumps(record))
    found = serial_time(Run(10.0, "", cpu_seconds=30.0), tmp_path, cores=4)
    assert (found.outside_job, found.within_job) == (1.0, 0.5)
    assert (found.share, found.idle_share) == (0.15, 0.25)


def test_a_run_has_the_cpu_time_of_its_own_process():
    command = [sys.executable, "-c", "import time; print(time.process_time())"]
    first = run([*command[:2], "import time\nwhile time.process_time() < 0.3: pass"])
    second = run(command)
    assert float(second.output) <= second.cpu_seconds < first.cpu_seconds


@pytest.mark.parametrize(
    ("files", "problem"),
    [({"a": "2"}, "a differs"), ({"a": "1", "b": ""}, "Only one folder has b"), ({}, "no files")],
)
def test_any_difference_between_two_outputs_is_found(tmp_path, files, problem):
    for folder, contents in {"found": files, "expected": {"a": "1"}, "same": {"a": "1"}}.items():
        (tmp_path / folder).mkdir()
        for name, text in contents.items():
            (tmp_path / folder / name).write_text(text)
    check_same_files(tmp_path / "same", tmp_path / "expected")
    with pytest.raises(AssertionError, match=problem):
        check_same_files(tmp_path / "found", tmp_path / "expected")


def installed_program(tmp_path, source):
    """Installs a checkout whose whole program is `source`, in which `cache` is its cache folder."""
    package = tmp_path / "checkout/etl/clickmill"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    start = "import os, pathlib\ncache = pathlib.Path(os.environ['NUMBA_CACHE_DIR'])\n"
    (package / "__main__.py").write_text(start + source)
    return install(tmp_path / "checkout", tmp_path / "installed")


def test_every_first_run_has_bytecode_and_an_empty_cache(tmp_path):
    source = "print(os.listdir(cache), end=''); (cache / 'kernel').touch()"
    installation = installed_program(tmp_path, source)
    assert list(installation.folder.rglob("__main__.*.pyc"))
    turns = installation.first_run, installation.warm_run, installation.first_run
    assert [turn(tmp_path, False).output for turn in turns] == ["[]", "['kernel']", "[]"]


def test_a_first_run_that_caches_nothing_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="another cache"):
        installed_program(tmp_path, "").first_run(tmp_path, False)


def test_a_warm_run_that_compiles_is_refused(tmp_path):
    installation = installed_program(tmp_path, "(cache / str(len(os.listdir(cache)))).touch()")
    installation.first_run(tmp_path, False)
    with pytest.raises(SystemExit, match="not warm"):
        installation.warm_run(tmp_path, False)


@pytest.mark.parametrize("max_iterations", [2, 500])
def test_a_benchmarked_fit_lasts_as_many_iterations_as_it_reports(max_iterations):
    rows = np.random.default_rng(0).random((2000, 3), np.float32)
    start, iterations = lasting_start(rows, 4, max_iterations)
    assert 2 <= iterations <= max_iterations
    assert KMeans(4, init=start, max_iter=1000, tol=0).fit(rows).n_iter_ > iterations
