"""A model and its transform never see the validation rows, and row samples are uniform."""

import gc
import shutil
import tempfile

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import clickmill
from clickmill import DataError, UsageError
from clickmill.models.stored import Model
from clickmill.training import loader
from clickmill.transform.recipe import built_in_recipes
from tests.support.commands import contents, last_log
from tests.support.rows import make_rows, write, write_text
from tests.support.training import metrics_of, scores_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("training")]

ROWS = make_rows(900)
ROWS.loc[600:, "C1"] = "abcdef01"
QUICK = {"model": "lr", "epochs": 1, "batch_size": 100}
LEARNED = ["network.safetensors", "embeddings.safetensors", "transform"]


@pytest.fixture
def days(mill, tmp_path):
    paths = [write_text(tmp_path / f"logs/day_{n}", ROWS[n * 300 :][:300]) for n in range(3)]
    mill.prepare(paths, min_count=2)
    return paths


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(loader, "WINDOW_ROWS", 400)
    monkeypatch.setattr(loader, "CHUNK_ROWS", 100)


def vocabulary(version):
    return pd.read_parquet(version / "transform/vocab/C1.parquet")["value"].tolist()


def test_default_fit_gives_the_model_that_fit_days_gives(mill, base, days, tmp_path):
    before = contents(base)
    result = mill.train(valid_days=2, **QUICK)
    assert "abcdef01" not in vocabulary(result.path)
    assert not result.transform_saw_validation
    assert contents(base) == before
    scores = scores_in(mill.predict(days[2], model="lr", out=tmp_path / "scores.parquet").path)
    assert result.log_loss == pytest.approx(log_loss(ROWS["label"][600:], scores), abs=1e-5)
    mill.train(valid_days=2, **QUICK)
    assert "write:" not in last_log(base)  # The copy is kept.
    mill.prepare(transform=base / ".clickmill/refit/transform")
    assert contents(base / ".clickmill/refit", ["transform"])  # An input is never removed.
    mill.prepare(fit_days="0-1")
    expected = mill.train(valid_days=2, **QUICK)
    assert contents(result.path, LEARNED) == contents(expected.path, LEARNED)
    assert result.log_loss == expected.log_loss
    mill.prepare(fit_days="all")
    assert not contents(base / ".clickmill", ["refit"])
    shutil.rmtree(days[0].parent)
    without_raw_files = mill.train(valid_days=2, **QUICK)
    assert (
        Model(without_raw_files.path).transform_metadata == Model(expected.path).transform_metadata
    )
    assert without_raw_files.log_loss == pytest.approx(expected.log_loss, abs=1e-6)


@pytest.mark.parametrize("max_vocab", [None, 8])
def test_prepared_rows_get_the_scores_of_their_raw_rows(mill, base, days, tmp_path, max_vocab):
    def scores(*inputs):
        return scores_in(mill.predict(inputs, model="lr", out=tmp_path / "scores.parquet").path)

    new = write_text(tmp_path / "logs/new", make_rows(100, seed=1).drop(columns="label"))
    mill.prepare(new, part_rows=200, **{"max_vocab": max_vocab} if max_vocab else {})
    mill.train(valid_fraction=0.5, **QUICK)
    shutil.rmtree(base / ".clickmill/refit")
    folders, expected = (
        [base / "crit_parquet", base / "crit_parquet_unlabelled"],
        scores(*days, new),
    )
    np.testing.assert_allclose(scores(*folders), expected, atol=1e-6)
    first, second, *_ = sorted(shutil.copytree(folders[0], tmp_path / "copy").iterdir())
    if max_vocab:  # The prepared rows have lost values that the model has, so it needs raw days.
        with pytest.raises(DataError, match="prepared by another fit"):
            scores(first)
        return
    shutil.rmtree(new.parent)
    start = len(pd.read_parquet(first))
    np.testing.assert_allclose(scores(second), expected[start:300], atol=1e-6)
    with pytest.raises(DataError, match="prepared by another fit"):
        scores(second.replace(first))


def test_valid_fraction_evaluates_on_the_rows_that_export_calls_valid(mill, base, days, tmp_path):
    result = mill.train(valid_fraction=0.1, **QUICK)
    assert Model(result.path).transform_metadata.rows == 810
    mill.prepare(recipe="raw")
    mill.export(format="parquet", split="8:1:1", out=tmp_path / "out")
    valid = tmp_path / "out/valid"
    scores = scores_in(mill.predict(valid, model="lr", out=tmp_path / "scores.parquet").path)
    labels = pd.read_parquet(valid)["label"]
    assert result.log_loss == pytest.approx(log_loss(labels, scores), abs=1e-5)


def test_nothing_that_is_learned_depends_on_drawn_validation_rows(mill, tmp_path):
    day = write_text(tmp_path / "day_0", ROWS.assign(I1=range(len(ROWS))))
    mill.prepare(day, recipe="raw")
    mill.export(format="parquet", split="3:1", out=tmp_path / "out")
    drawn = pd.read_parquet(tmp_path / "out/valid")["I1"].tolist()
    others = make_rows(len(drawn), seed=1).set_axis(drawn).assign(label=1)
    changed = pd.concat([ROWS.drop(index=drawn), others]).sort_index()
    versions = []
    for rows in ROWS, changed:
        mill.prepare(write_text(day, rows), recipe="default")
        versions.append(mill.train(valid_fraction=0.25, **QUICK).path)
    assert contents(versions[0], LEARNED) == contents(versions[1], LEARNED)
    assert metrics_of(versions[1])["clicks"] == len(drawn)
    mill.train(from_model="lr", valid_fraction=0.25, seed=1)  # The same rows are held out again.
    with pytest.raises(DataError, match="has learned from day_0"):
        mill.train(from_model="lr", valid_fraction=0.25, split_seed=1)


@pytest.mark.parametrize("has_raw_files", [True, False])
def test_from_keeps_its_transform_after_a_new_day(mill, base, days, tmp_path, has_raw_files):
    first = mill.train(train_days=0, valid_days=1, **QUICK)
    mill.prepare(write_text(tmp_path / "logs/day_3", make_rows(200, seed=1)))
    out = tmp_path / "scores.parquet"
    expected = log_loss(
        ROWS["label"][600:], scores_in(mill.predict(days[2], model="lr", out=out).path)
    )
    if not has_raw_files:
        shutil.rmtree(days[0].parent)
    second = mill.train(from_model="lr", valid_days=2, learning_rate=0, embedding_learning_rate=0)
    assert second.days == ("day_1", "day_3")
    assert contents(second.path, ["transform"]) == contents(first.path, ["transform"])
    assert second.log_loss == pytest.approx(expected, abs=1e-5)


def test_a_benchmarks_recipe_keeps_its_fit_on_all_days(mill, base, days, tmp_path):
    mill.prepare(recipe=write(tmp_path / "mine.toml", built_in_recipes()["dlrm"].encode()))
    result = mill.train(
        preset="mlperf-dlrm", valid_days=2, valid_rows=150, learning_rate=0, **QUICK
    )
    assert result.transform_saw_validation
    assert contents(result.path, ["transform"]) == contents(base, ["transform"])
    assert metrics_of(result.path)["clicks"] == ROWS["label"][600:750].sum()


def test_a_day_named_test_trains_only_when_asked_for(mill, tmp_path):
    parts = {"train": ROWS[:400], "valid": ROWS[400:600], "test": ROWS[600:]}
    mill.prepare([write_text(tmp_path / f"{n}.tsv", rows) for n, rows in parts.items()])
    for options, trained in [
        ({"valid_days": "valid"}, ("train",)),
        ({"valid_fraction": 0.2}, ("train", "valid")),
    ]:
        result = mill.train(**options, **QUICK)
        assert result.days == trained
        assert "abcdef01" not in vocabulary(result.path)
    assert mill.train(valid_days="valid", train_days="test", **QUICK).days == ("test",)
    with pytest.raises(UsageError, match="test trains only if --train-days"):
        mill.train(valid_days="train,valid", **QUICK)


def test_a_refused_or_failed_run_leaves_every_result_and_input(mill, base, days, tmp_path):
    config = write(base / "models/lr/settings.toml", b"epochs = 1")
    mill.train(model="lr", valid_days=2, config=config)
    copies = {"day_3": ROWS[:300][::-1], "day_4": ROWS[300:400]}
    mill.prepare([write_text(tmp_path / name, rows) for name, rows in copies.items()])
    mill.train(model="lr", valid_days=2, train_days=0, config=config)
    names = "crit_parquet", "transform", "models", ".clickmill/refit"
    before = contents(base, names), contents(tmp_path, ["logs"])
    for options, message in [
        ({"valid_days": 3}, "day_0 and day_3 hold the same rows"),
        ({"valid_days": 4}, "day_4 is largely a copy"),
        ({"valid_days": 3, "from_model": "lr"}, "has learned from day_3"),
        ({"model": "dcn", "name": "lr", "optimizer": "sgd", "learning_rate": 1000}, "diverged"),
    ]:
        with pytest.raises(DataError, match=message):
            mill.train(**{"model": "lr", "valid_days": 2, "config": config} | options)
    assert (contents(base, names), contents(tmp_path, ["logs"])) == before
    mill.train(model="lr", valid_days=2, config=config)
    assert "read:" not in last_log(base)  # This run reuses the copy that the diverged run made.


@pytest.fixture
def sorted_days(mill, tmp_path):
    """Makes two days with their clicks first. The labels are independent of the features."""
    rows = make_rows(6000, seed=2)
    for name, some in ("day_0", rows[:4000]), ("day_1", rows[4000:]):
        write_text(tmp_path / "logs" / name, some.sort_values("label", ascending=False))
    mill.prepare(tmp_path / "logs", fit_days=0)
    return rows


def test_holdout_and_valid_rows_of_sorted_days_are_uniform_samples(mill, sorted_days):
    found = metrics_of(mill.train(model="lr", valid_days=1, valid_rows=1000, epochs=2).path)
    assert found["rows"] == 1000
    assert found["clicks"] / 1000 == pytest.approx(sorted_days["label"][4000:].mean(), abs=0.04)
    assert found["calibration"] == pytest.approx(1, abs=0.15)
    assert found["curve"][-1]["auc"] is not None


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("split", [{"valid_days": 1}, {"valid_fraction": 0.3}])
def test_a_sorted_day_of_many_windows_gives_a_calibrated_model(mill, base, sorted_days, split):
    result = mill.train(model="lr", epochs=1, **split)
    assert result.calibration == pytest.approx(1, abs=0.15)
    assert not (base / ".clickmill/drafts").exists()


@pytest.mark.usefixtures("small_windows")
def test_rows_in_a_random_order_are_not_copied_to_be_shuffled(mill, base, days):
    mill.train(valid_days=2, **QUICK)
    assert "shuffled" not in last_log(base)


@pytest.mark.usefixtures("small_windows")
def test_dataset_mixes_a_sorted_day(base, sorted_days, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = clickmill.dataset(base_dir=base, days=0, batch_size=400)
    clicks = np.array([int(labels.sum()) for *_, labels in rows])
    assert clicks.sum() == sorted_days["label"][:4000].sum()
    np.testing.assert_allclose(clicks / 400, 0.3, atol=0.1)
    assert list(tmp_path.glob("clickmill-*"))
    del rows
    gc.collect()
    assert not list(tmp_path.glob("clickmill-*"))
