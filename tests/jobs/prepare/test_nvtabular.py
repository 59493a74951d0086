"""The NVTabular engine agrees with the native one, in the environment that clickmill builds."""

import ast
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill.jobs.prepare.engines.nvtabular import environment, process
from tests.support import oracle
from tests.support.commands import Command, contents, last_log, wait_until, write_times
from tests.support.listeners import assert_closed_to_strangers
from tests.support.rows import as_table, make_rows, with_cell, write, write_hub, write_text

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment.built_python(tmp_path_factory.mktemp("build") / "log", print)


def assert_close(found, expected):
    assert found.schema.equals(expected.schema)
    for name in expected.column_names:
        tolerance = TOLERANCE * (name in oracle.DENSE)
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


def assert_same_workspace(found, expected):
    same = ["transform/vocab", "transform/lookup", "stats.json"]
    assert contents(found, same) == contents(expected, same)
    assert contents(found).keys() == contents(expected).keys()
    fits = [
        json.loads((base / "transform/transform.json").read_text()) for base in (found, expected)
    ]
    assert fits[0] | {"dense": None} == fits[1] | {"dense": None}
    for path in expected.glob("crit_parquet*/*"):
        theirs = found / path.relative_to(expected)
        assert_close(*(pq.ParquetFile(each).read() for each in (theirs, path)))
        assert pq.read_metadata(theirs).metadata.keys() >= pq.read_metadata(path).metadata.keys()


@pytest.mark.extended
def test_native_engine_agrees_with_plain_nvtabular_on_real_rows(
    python, mill, base, real_data, tmp_path
):
    day, plain = real_data / "kaggle_train_head10k.tsv", Path(oracle.__file__)
    command = [python, "-I", plain.with_name("plain_nvtabular.py"), day, "3", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    theirs = pd.read_parquet(tmp_path / "rows.parquet")
    mill.prepare(day, min_count=3)
    ours, renumbered = pd.read_parquet(base / "crit_parquet"), 0
    for name in oracle.CATEGORICAL:
        kept = pd.read_parquet(tmp_path / f"categories/unique.{name}.parquet")
        ranked = kept.sort_values([f"{name}_size", name], ascending=[False, True])
        ids = theirs[name].replace(dict(zip(ranked.index, kept.index, strict=True)))
        np.testing.assert_array_equal(ours[name], ids, err_msg=name)
        renumbered += (ids != theirs[name]).sum()
    assert renumbered
    names = ["label", *oracle.DENSE]
    np.testing.assert_allclose(ours[names], theirs[names], rtol=0, atol=TOLERANCE)


@pytest.mark.extended
def test_engine_leaves_the_native_workspace_from_real_files(python, client, real_data, tmp_path):
    names = "tb_day0_head1000.gz", "kaggle_w261_a.csv", "kaggle_test_tiny_id_nolabel_crlf.csv"
    days = [real_data / name for name in (*names, "kaggle_dlrover_spreadsheet_damaged.csv")]
    options = {"client": client, "bad_rows": "skip", "part_rows": 4000, "min_count": 3}
    native, theirs = tmp_path / "native", tmp_path / "it's [a] *pattern"
    expected = clickmill.run(days, base_dir=native, **options)
    found = clickmill.run(days, base_dir=theirs, engine="nvtabular", **options)
    assert (found.prepare.engine, found.prepare.backend) == ("nvtabular", "cpu")
    assert found.cluster.inertia == pytest.approx(expected.cluster.inertia, rel=0.01)
    assert_same_workspace(theirs, native)
    assert contents(theirs, ["crit_parquet"]) != contents(native, ["crit_parquet"])
    assert not [path for path in theirs.rglob("*") if path.suffix in (".pkl", ".tmp")]
    assert clickmill.run(base_dir=theirs, client=client).prepare.reused
    for job in clickmill.run, clickmill.cluster:
        with pytest.raises(clickmill.ResourceError, match="The GPU backend was asked for"):
            job(base_dir=theirs, backend="gpu")
    clickmill.run(base_dir=theirs, client=client, engine="native")
    assert contents(theirs) == contents(native)


@pytest.mark.extended
def test_what_nvtabular_cannot_do_is_worked_round(python, mill, base, client, tmp_path):
    rows, later = make_rows(900), make_rows(200, seed=1)
    rows["C1"], rows["I1"], rows["I2"] = pd.array([None] * 900, "string"), pd.NA, 7
    rows["C2"], rows["I1"] = [f"{n:08x}" for n in range(900)], rows["I1"].astype("Int64")
    rows.loc[:299, "C3"] = pd.NA
    days = [write_hub(tmp_path / "day_0", rows, cuts=[300])]
    options = {"min_count": 2, "max_vocab": 9, "fit_days": "0"}
    mill.run(days, engine="nvtabular", nvtabular_python=python, **options)
    before = write_times(base / "crit_parquet")
    days.append(write_text(tmp_path / "day_1", later))
    mill.run(days)
    assert "NVTabular's transform" in last_log(base)
    assert "NVTabular's fit" not in last_log(base)
    assert before.items() < write_times(base / "crit_parquet").items()
    clickmill.run(days, base_dir=tmp_path / "native", client=client, **options)
    assert_same_workspace(base, tmp_path / "native")
    applied = clickmill.Transform.load(base / "transform").apply(as_table(pd.concat([rows, later])))
    assert_close(pq.read_table(base / "crit_parquet"), applied)


@pytest.mark.extended
def test_what_cannot_be_worked_round_is_refused(python, mill, base, tmp_path):
    rows = make_rows(300)
    rows["I5"] = 25304793 + np.arange(300) % 2
    with pytest.raises(clickmill.DataError, match="I5 is too nearly constant"):
        mill.prepare(write_text(tmp_path / "day_0", rows), engine="nvtabular")
    with pytest.raises(clickmill.ResourceError, match="NVTabular finds no GPU"):
        mill.prepare(tmp_path / "day_0", engine="nvtabular", backend="gpu", nvtabular_python=python)
    bad = write(tmp_path / "day_1", with_cell(rows, 250, "C7", b"zz"))
    with pytest.raises(clickmill.DataError, match="line 250, column C7"):
        mill.prepare(bad, engine="nvtabular", replace=True)
    assert not (base / "crit_parquet").exists()


@pytest.mark.extended
def test_engine_refuses_strangers_at_every_port(python, base, tmp_path):
    day, journal = (
        write_text(tmp_path / "day_0", make_rows(3000)),
        base / ".clickmill/drafts/prepare",
    )
    options = "--engine=nvtabular", "--part-rows=100", "--workers=1"
    command = Command("prepare", day, "--base-dir", base, *options)
    command.await_state(lambda: any(journal.glob("*.draft")))
    command.process.send_signal(signal.SIGSTOP)  # This keeps the job from ending during the check.
    try:
        others = [each for each in command.processes() if each.pid != command.process.pid]
        # The listeners are clickmill's worker, and NVTabular's scheduler, nanny and worker.
        assert_closed_to_strangers(others, 4)
    finally:
        command.process.send_signal(signal.SIGCONT)
    command.finish()


@pytest.mark.extended
def test_killed_engine_leaves_no_process_and_goes_on(python, base, tmp_path):
    rows = make_rows(3000)
    day, journal = write_text(tmp_path / "day_0", rows), base / ".clickmill/drafts/prepare"
    first = Command("prepare", day, "--base-dir", base, "--engine=nvtabular", "--part-rows=200")
    first.await_state(lambda: len(list(journal.glob("*.draft"))) > 5)
    first.process.send_signal(signal.SIGKILL)
    first.finish(-signal.SIGKILL)
    wait_until(lambda: not first.processes())
    second = Command("prepare", "--base-dir", base).finish()
    assert "NVTabular's fit" not in second.stderr
    assert "write:" in second.stderr
    found, expected = pd.read_parquet(base / "crit_parquet"), oracle.prepared(rows)
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("interpreter", "error", "words"),
    [
        (sys.executable, clickmill.ResourceError, "No module named 'nvtabular'"),
        ("false", clickmill.ResourceError, "ended without a word"),
        ("/no/such python", clickmill.UsageError, "cannot be run"),
    ],
)
def test_unfit_interpreter_is_refused_before_any_reading(
    mill, base, tmp_path, interpreter, error, words
):
    day = write_text(tmp_path / "day_0", make_rows(20))
    with pytest.raises(error, match=words):
        mill.prepare(day, engine="nvtabular", nvtabular_python=interpreter)
    assert "read:" not in last_log(base)


def test_engine_keeps_to_the_allocated_gpus(mill, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    day = write_text(tmp_path / "day_0", make_rows(20))
    with pytest.raises(clickmill.UsageError, match="grants only 0"):
        mill.prepare(day, engine="nvtabular", nvtabular_python="false", gpus="2,3")


def test_missing_old_python_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(environment, "PYTHONS", ("2.0",))
    with pytest.raises(clickmill.ResourceError, match="--nvtabular-python"):
        environment.built_python(Path(os.devnull), print)


def test_script_stands_alone():
    tree = ast.parse(process.SCRIPT.read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "nvtabular" in str(list(map(ast.unparse, imports)))
    assert "clickmill" not in str(list(map(ast.unparse, imports)))


TAOBAO_SCHEMA = """
where = "price < 1000"

[[join]]
path = "brands.csv"
on = "cate_id"

[columns]
clk = { role = "label" }
cate_id = { role = "category" }
top_brand = { role = "category" }
adgroup_id = { role = "category" }
click_sequence = { role = "category", list = "^", max_length = 3, vocabulary = "adgroup_id" }
pid_age_level = { role = "category", cross = ["pid", "age_level"] }
ending = { role = "numeric", sql = "price % 10" }
price = { role = "numeric" }
pvalue_level = { role = "numeric" }
scaled = { role = "numeric", sql = "price" }
band = { role = "numeric", sql = "len(list_filter([10, 89, 300], lambda edge: edge <= price))" }
"""
TAOBAO_RECIPE = """
[columns]
cate_id = { add = ["count", "target"] }
price.steps = [{ op = "clip", max = 500 }, { op = "log" }, { op = "standardize" }, { op = "fill" }]
pvalue_level = { steps = [{ op = "fill" }], missing_flag = true }
scaled.steps = [{ op = "min-max" }, { op = "fill" }]
ending.steps = [{ op = "fill" }]
band.steps = [{ op = "fill" }]
"""


@pytest.mark.extended
def test_own_log_agrees_with_nvtabulars_operators_on_real_rows(python, base, real_data, tmp_path):
    rows = pd.read_csv(real_data / "own/taobao_ads.csv", dtype=str)
    rows[:70].to_csv(tmp_path / "day_0.csv", index=False)
    rows[70:].to_csv(tmp_path / "day_1.csv", index=False)
    brands = rows[:50].groupby("cate_id")["brand"].first().rename("top_brand")
    brands.to_csv(tmp_path / "brands.csv")
    (tmp_path / "schema.toml").write_text(TAOBAO_SCHEMA)
    (tmp_path / "recipe.toml").write_text(TAOBAO_RECIPE)
    script = Path(oracle.__file__).with_name("plain_nvtabular_log.py")
    subprocess.run([python, "-I", "-Wignore", script, tmp_path], check=True)
    days = [pd.read_parquet(tmp_path / f"day_{day}.parquet") for day in range(2)]
    theirs = pd.concat(days, ignore_index=True).rename(
        columns={"history": "click_sequence", "pvalue_level_filled": "pvalue_level_missing"}
    )
    options = {"schema": tmp_path / "schema.toml", "recipe": tmp_path / "recipe.toml"}
    clickmill.prepare(sorted(tmp_path.glob("day_?.csv")), base_dir=base, fit_days="0", **options)
    ours = pd.read_parquet(base / "crit_parquet")
    assert 80 < len(ours) == len(theirs) < len(rows)

    assert list(map(len, ours["click_sequence"])) == list(map(len, theirs["click_sequence"]))
    vocabularies = ["cate_id"], ["top_brand"], ["pid_age_level"]
    for names in *vocabularies, ["adgroup_id", "click_sequence"]:
        ids = [
            np.hstack([cell for name in names for cell in each[name]]) for each in (ours, theirs)
        ]
        pairs = set(zip(*ids, strict=True))
        # Only the order of ties may differ, so the ids pair up, and the reserved ones are equal.
        assert len(pairs) == len(set(ids[0])) == len(set(ids[1])) > 1, names
        assert all(our_id == their_id for our_id, their_id in pairs if min(our_id, their_id) < 3)
    numbers = ["price", "pvalue_level", "pvalue_level_missing", "scaled", "band", "ending"]
    np.testing.assert_allclose(ours[numbers], theirs[numbers].astype(float), 0, TOLERANCE)
    fitted, later = slice(len(days[0])), slice(len(days[0]), None)
    np.testing.assert_array_equal(ours["cate_id_count"][fitted], theirs["cate_id_count"][fitted])
    # Within the fit, the two tools draw different folds.
    np.testing.assert_allclose(ours["cate_id_target"][later], theirs["TE_cate_id_clk"][later], 1e-5)
