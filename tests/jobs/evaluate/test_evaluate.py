"""`evaluate` gives scikit-learn's figures for `predict`'s scores, from every source of rows."""

import csv
import json
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import clickmill
from clickmill import DataError, UsageError, WorkspaceError
from clickmill.jobs.comparison import tasks
from clickmill.models import scoring
from tests.support.commands import clickmill_command, contents
from tests.support.learnable import DAYS, QUICK, learnable_rows, write_days
from tests.support.rows import as_table, as_text, write, write_text
from tests.support.scored_rows import expected_group_aucs, expected_metrics
from tests.support.training import in_this_process, scores_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory, client):
    """Returns a workspace with two experiments of two seeds, and a model that holds day 2 out."""
    pytest.importorskip("torch", reason="needs the train extra")
    base = tmp_path_factory.mktemp("evaluate")
    days = write_days(base / "crit_orig")
    clickmill.prepare(base_dir=base, min_count=5, part_rows=150, quiet=True)
    with in_this_process():
        clickmill.train(base_dir=base, split="2:1:1", seeds="0-1", **QUICK)
        clickmill.train(base_dir=base, split="2:1:1", seeds="0-1", exclude="C1", **QUICK)
        clickmill.train(base_dir=base, valid_days=2, name="daily", **QUICK)
    out = base / "scores.parquet"
    scores = {
        name: scores_in(
            clickmill.predict(days, base_dir=base, model=name, out=out, client=client).path
        )
        for name in ("lr/1", "lr/2", "lr/3", "lr/4", "daily/1")
    }
    return SimpleNamespace(base=base, days=days, scores=scores, rows=pd.concat(DAYS))


@pytest.fixture
def base(trained, tmp_path):
    return shutil.copytree(trained.base, tmp_path / "work")


def assert_figures(actual, labels, scores):
    expected = expected_metrics(labels, scores)
    assert {name: getattr(actual, name) for name in expected} == pytest.approx(expected, abs=1e-5)


def rows_of_part(trained, tmp_path, part):
    """Returns the indices of the rows that `export` puts in a part, by way of numbered rows."""
    base = tmp_path / "numbered"
    write_text(base / "crit_orig/day_0", trained.rows.assign(I1=range(len(trained.rows))))
    clickmill.prepare(base_dir=base, recipe="raw", quiet=True)
    options = {"format": "parquet", "split": "2:1:1", "split_seed": 0, "seed": 7}
    clickmill.export(base_dir=base, out=tmp_path / "out", quiet=True, **options)
    return pd.read_parquet(tmp_path / "out" / part)["I1"].to_numpy()


@pytest.mark.parametrize("part", ["valid", "test"])
def test_a_part_is_the_rows_that_export_gives_it(trained, mill, tmp_path, part):
    rows = rows_of_part(trained, tmp_path, part)
    result = mill.evaluate("lr/*", part=part)
    assert (result.rows, list(result.models)) == (300, ["lr/1", "lr/2", "lr/3", "lr/4"])
    for name, model in result.models.items():
        assert_figures(model, trained.rows["label"].iloc[rows], trained.scores[name][rows])
        assert model.learned_rows == 0
    assert len(result.differences) == 6
    for each in result.differences:
        assert each.auc == result.models[each.model].auc - result.models[each.baseline].auc


def test_seeds_are_averaged_in_markdown_and_csv(base, tmp_path):
    arguments = "evaluate", "lr/1-4", "--part=test", "--base-dir", base, "--out"
    done = clickmill_command(*arguments, tmp_path / "table.md", "--json")
    models = json.loads(done.stdout)["models"]
    aucs = np.array([each["auc"] for each in models.values()]).reshape(2, 2)
    lines = (tmp_path / "table.md").read_text().splitlines()
    for line, name, of_seeds in zip(lines[2:], ["lr", "lr without C1"], aucs, strict=False):
        assert line.startswith(
            f"| {name} | 2 | {of_seeds.mean():.4f} ± {of_seeds.std(ddof=1):.4f} |"
        )
    for _ in range(2):  # It may replace its own table.
        clickmill.evaluate("lr/1-4", base_dir=base, part="test", out=tmp_path / "table.csv")
    _, ablation = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert float(ablation["auc_difference"]) == pytest.approx(aucs[1].mean() - aucs[0].mean())
    assert float(ablation["auc_difference_high"]) < -0.05
    notes = write(tmp_path / "notes.md", (tmp_path / "table.md").read_bytes() + b"My findings\n")
    with pytest.raises(WorkspaceError, match="something other than a table"):
        clickmill.evaluate("lr/1", base_dir=base, part="test", out=notes)


def test_groups_and_slices_use_raw_values_that_the_transform_merges(trained, mill):
    result = mill.evaluate(["daily", "lr/3"], days=2, group_by="c2", slice="C3")
    day = DAYS[2]
    for name, model in result.models.items():
        scores = trained.scores[name][800:]
        sizes, aucs = expected_group_aucs(day["label"], scores, day["C2"].to_numpy())
        assert result.groups == len(aucs)
        assert model.group_auc == pytest.approx(np.average(aucs, weights=sizes))
        for each in result.slices[:4]:
            rows = day["C3"].isna() if each.value is None else day["C3"] == each.value
            rows = rows.fillna(False).to_numpy(bool)
            assert_figures(each.models[name], day["label"][rows], scores[rows])
    assert len(result.slices) == day["C3"].nunique(dropna=False)


def test_slices_by_segment_are_the_clusters_that_assign_gives(trained, mill, tmp_path):
    mill.cluster(k=3, name="tiers")
    clusters = pd.read_parquet(mill.assign(trained.days[2], out=tmp_path / "c.parquet").path)
    for each in mill.evaluate("daily", days=2, slice="tiers").slices:
        rows = (clusters["cluster"] == int(each.value)).to_numpy()
        scores = trained.scores["daily/1"][800:][rows]
        assert_figures(each.models["daily/1"], DAYS[2]["label"][rows], scores)


def test_every_source_of_a_day_gives_the_same_figures(trained, base, monkeypatch, tmp_path):
    def check(**rows):
        result = clickmill.evaluate(["daily", "lr/1"], base_dir=base, quiet=True, **rows)
        for name, model in result.models.items():
            assert_figures(model, DAYS[2]["label"], trained.scores[name][800:])

    before = contents(base, ["."])
    check(days="day_2")
    check(input=trained.days[2])
    check(input=sorted(base.glob("crit_parquet/day_000002-*")))
    assert contents(base, ["."]) == before
    shutil.rmtree(base / "crit_orig")
    monkeypatch.setattr(scoring, "_has_onnx_runtime", lambda: False)
    check(days=2)
    with pytest.raises(DataError, match=r"raw files of day_2 are gone.*that C2 needs"):
        check(days=2, group_by="C2")


def test_it_says_which_rows_a_model_has_learned_from(base, tmp_path, capsys):
    def learned(**rows):
        result = clickmill.evaluate(["daily", "lr/1"], base_dir=base, **rows)
        return [model.learned_rows for model in result.models.values()]

    assert learned(days="0-2") == [800, 600]
    assert "daily/1 has learned from 67% of these rows" in capsys.readouterr().err
    assert learned(input=base / "crit_orig/day_2")[0] == 0
    copy = tmp_path / "other.parquet"
    pd.DataFrame(as_table(DAYS[1][::-1][:300]).to_pandas()).to_parquet(copy)
    assert learned(input=copy)[0] == 300
    assert learned(input=write_text(tmp_path / "new", learnable_rows(300, 9))) == [0, 0]
    elsewhere = clickmill.evaluate(base / "models/daily/1", base_dir=tmp_path / "empty", input=copy)
    assert elsewhere.models["daily/1"].learned_rows is None

    appended = base / "crit_orig/day_1"
    write(appended, appended.read_bytes() + as_text(DAYS[2][:1]))
    clickmill.prepare(base_dir=base, grow=True, drop=0, quiet=True)
    assert learned(input=base / "crit_orig/day_0")[0] is None
    assert learned(days=1)[0] is None
    assert (
        "daily/1 has learned from other or earlier files of the name day_1"
        in capsys.readouterr().err
    )


def test_a_stopped_evaluation_resumes(base, monkeypatch, capsys):
    expected = asdict(clickmill.evaluate("daily", base_dir=base, days="0-2"))
    score_source = tasks.score_source

    def stop_at_day_2(task, path):
        if "day_2" in str(task.source.split.file):
            raise KeyboardInterrupt
        return score_source(task, path)

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "score_source", stop_at_day_2)
        with pytest.raises(KeyboardInterrupt):
            clickmill.evaluate("daily", base_dir=base, days="0-2")
    resumed = asdict(clickmill.evaluate("daily", base_dir=base, days="0-2"))
    assert "steps were done before" in capsys.readouterr().err
    assert resumed["models"] == expected["models"]
    assert not list(base.glob(".clickmill/*evaluations*"))


def test_mistakes_get_messages_that_name_them(base, tmp_path):
    unlabelled = write_text(tmp_path / "unlabelled", DAYS[0].drop(columns="label"))
    bad = write(tmp_path / "bad", (base / "crit_orig/day_2").read_bytes() + b"1\tbroken\n")
    for error, message, models, options in [
        (UsageError, "one of --days, --input and --part", "daily", {}),
        (UsageError, "daily/1 has no test part", "daily", {"part": "test"}),
        (UsageError, "other rows for lr/1 than for daily/1", ["daily", "lr/1"], {"part": "valid"}),
        (UsageError, "The versions of lr are: 1, 2, 3, 4", "lr/9", {"days": 2}),
        (UsageError, "neither a column nor a clustering", "daily", {"days": 2, "slice": "C99"}),
        (DataError, "has no labels", "daily", {"input": unlabelled}),
        (DataError, "line 401", "daily", {"input": bad}),
    ]:
        with pytest.raises(error, match=message):
            clickmill.evaluate(models, base_dir=base, **options)
    skipped = clickmill.evaluate("daily", base_dir=base, input=bad, bad_rows="skip")
    assert (skipped.rows, skipped.rejected_rows) == (400, 1)
    clickmill.prepare(base_dir=base, drop=0, quiet=True)
    with pytest.raises(DataError, match="needs day_0, which is no longer prepared"):
        clickmill.evaluate("lr/1", base_dir=base, part="test")


def test_predict_keeps_columns_of_raw_rows_and_labels_of_prepared_ones(
    trained, mill, base, tmp_path
):
    rows = DAYS[2].assign(Id=range(400))
    rows[["Id", *DAYS[2]]].to_csv(tmp_path / "with_ids.csv", index=False)
    out = mill.predict(
        tmp_path / "with_ids.csv", model="daily", keep="c2,Id,label", out=tmp_path / "out.csv"
    ).path
    found = pd.read_csv(out)
    assert list(found) == ["C2", "Id", "label", "score"]
    assert found.iloc[:, :3].to_dict("list") == rows[["C2", "Id", "label"]].to_dict("list")
    np.testing.assert_allclose(found["score"], trained.scores["daily/1"][800:], atol=1e-6)
    for folder in "crit_parquet", ".clickmill/refit":
        files = sorted((base / folder).glob("*.parquet"))
        out = mill.predict(files, model="daily", keep="label", out=tmp_path / "out.parquet").path
        assert pd.read_parquet(out)["label"].tolist() == trained.rows["label"].tolist()
    with pytest.raises(UsageError, match="lacks the raw values of C2"):
        mill.predict(base / "crit_parquet", model="daily", keep="C2", out=tmp_path / "other.csv")
