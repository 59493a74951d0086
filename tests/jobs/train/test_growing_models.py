"""In a workspace that grows, models get new ids only from training rows, and score exactly."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

from clickmill import DataError
from tests.support import growing, oracle, shop
from tests.support.commands import contents
from tests.support.growing import DAYS, MIN_COUNT, day_files, write_days
from tests.support.rows import write_text
from tests.support.training import scores_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("training")]

QUICK = {"epochs": 1, "batch_size": 50}


@pytest.fixture
def logs(mill, tmp_path):
    """Fits on day 0, and grows on day 1 and then on day 2."""
    paths = write_days(tmp_path / "logs", range(5))
    for path in paths[:3]:
        mill.prepare(path, grow=True, min_count=MIN_COUNT)
    return paths


@pytest.fixture
def scores(mill, tmp_path):
    def score(model, inputs):
        return scores_in(mill.predict(inputs, model=model, out=tmp_path / "scores.parquet").path)

    return score


def copied_days(base):
    return {path.name[:10] for path in (base / ".clickmill/refit").glob("*.parquet")}


def test_from_grows_on_the_training_day_and_copies_only_what_differs(mill, base, logs, scores):
    mill.train(model="lr", train_days=0, valid_days=1, **QUICK)
    result = mill.train(from_model="lr", train_days=1, valid_days=2, candidate=True, **QUICK)
    growing.assert_vocabularies(result.path / "transform", DAYS[:2])
    assert copied_days(base) == {"day_000002"}
    expected = scores("lr/2", logs[:3])
    assert result.log_loss == pytest.approx(log_loss(DAYS[2]["label"], expected[400:]), abs=1e-5)

    # Day 0 lacks an id that the model has, and day 2 has ids that the model lacks.
    np.testing.assert_allclose(scores("lr/2", base / "crit_parquet"), expected, atol=1e-6)
    for path in logs[:3]:
        path.unlink()
    np.testing.assert_allclose(scores("lr/2", day_files(base, 1)), expected[200:400], atol=1e-6)
    np.testing.assert_allclose(scores("lr/2", day_files(base, 2)), expected[400:], atol=1e-6)
    with pytest.raises(DataError, match="another fit"):
        scores("lr/2", day_files(base, 0))


def test_a_parent_with_its_own_fit_grows_without_its_validation_rows(mill, base, logs):
    mill.prepare(drop=0)
    parent = mill.train(model="lr", train_days=1, valid_days=2, **QUICK)
    growing.assert_vocabularies(parent.path / "transform", [DAYS[1]])
    mill.prepare(logs[3])
    result = mill.train(from_model="lr", valid_days=3, candidate=True, **QUICK)
    growing.assert_vocabularies(result.path / "transform", DAYS[1:3])
    assert copied_days(base) == {"day_000002", "day_000003"}

    mill.prepare(logs[4], grow=False)
    assert not copied_days(base)
    frozen = mill.train(from_model="lr/2", train_days=3, valid_days=4, candidate=True, **QUICK)
    assert contents(frozen.path, ["transform"]) == contents(result.path, ["transform"])


def test_a_random_split_grows_on_its_training_rows_alone(mill, base, logs):
    mill.train(model="lr", train_days=0, valid_days=1, **QUICK)
    rows = DAYS[3].copy()
    rows["C1"] = "bbbbbbbb"
    mill.prepare(write_text(logs[3], rows))
    result = mill.train(from_model="lr", train_days=3, valid_fraction=0.25, candidate=True, **QUICK)
    table = pd.read_parquet(result.path / "transform/vocab/C1.parquet")
    assert table["value"].tolist() == [*growing.vocabularies(DAYS[:1])["C1"], "bbbbbbbb"]
    assert table["count"].iloc[-1] == 150


@pytest.mark.extended
def test_a_model_of_a_log_continues_with_larger_shared_tables(mill, tmp_path, scores):
    days = [shop.make_rows(count, seed) for seed, count in enumerate([60, 300, 300])]
    paths = [shop.write_csv(tmp_path / f"day_{n}.csv", rows) for n, rows in enumerate(days)]
    mill.prepare(paths[:2], schema=shop.write_schema(tmp_path), grow=True)
    parent = mill.train(model="fm", valid_days=1, **QUICK)
    mill.prepare(paths[2])
    result = mill.train(from_model="fm", valid_days=2, candidate=True, **QUICK)
    old, new = (
        pd.read_parquet(each.path / "transform/vocab/item.parquet")["value"].tolist()
        for each in (parent, result)
    )
    counts = shop.count_values(shop.kept(days[1]), "item", "history")
    assert new == old + [value for value, count in counts if count >= 2 and value not in old]
    assert len(new) > len(old)
    assert np.isfinite(scores("fm/2", paths[2])).all()


def test_an_export_keeps_grown_days_out_of_its_fit(mill, logs, tmp_path):
    out = mill.export(format="parquet", valid_days=2, out=tmp_path / "out").folder
    expected = oracle.prepared(DAYS[2], fit=pd.concat(DAYS[:2]), min_count=MIN_COUNT)
    oracle.assert_prepared(pq.read_table(out / "valid"), expected)
    mill.cluster(k=2)
    out = mill.export(format="parquet", valid_days=2, segments="kmeans", out=tmp_path / "s").folder
    oracle.assert_prepared(pq.read_table(out / "valid").drop_columns("segment"), expected)


def test_rows_of_several_generations_never_pass_for_a_models_own(
    mill, base, logs, scores, tmp_path
):
    mill.prepare(logs[3], grow=False)
    mill.prepare(logs[4], grow=True)
    result = mill.train(model="lr", valid_days=3, **QUICK)  # Nothing has grown on this day.
    growing.assert_vocabularies(result.path / "transform", [*DAYS[:3], DAYS[4]])
    assert copied_days(base) == {"day_000003"}
    expected = log_loss(DAYS[3]["label"], scores("lr", logs[3]))
    assert result.log_loss == pytest.approx(expected, abs=1e-5)
    out = mill.export(format="parquet", split="none", out=tmp_path / "out")
    with pytest.raises(DataError, match="another fit"):
        scores("lr", [path for path in out.files if path.suffix == ".parquet"])


def test_a_copy_is_found_although_a_later_generation_prepared_it(mill, logs):
    mill.prepare(write_text(logs[3], pd.concat([DAYS[0]] * MIN_COUNT).tail(-1)))
    mill.prepare(write_text(logs[4], DAYS[0].head(150)))  # Every value now has an id of its own.
    with pytest.raises(DataError, match="day_4 is largely a copy: about 100%"):
        mill.train(model="lr", train_days=0, valid_days=4, **QUICK)
