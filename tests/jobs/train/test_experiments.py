"""`train` keeps a test part, repeats over seeds, excludes columns and drops unclicked rows."""

import numpy as np
import pandas as pd
import pytest

import clickmill
from clickmill import DataError, UsageError, WorkspaceError
from clickmill.models.stored import Model
from clickmill.prepared.splits import RandomSplit
from tests.support.commands import contents
from tests.support.learnable import DAYS, QUICK, write_days
from tests.support.rows import make_rows, write_text
from tests.support.training import in_this_process, metrics_of, scores_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("training")]

LEARNED = ["network.safetensors", "embeddings.safetensors", "transform"]


@pytest.fixture
def days(base, tmp_path):
    paths = write_days(tmp_path / "logs")
    clickmill.prepare(paths, base_dir=base, min_count=2, quiet=True)
    return paths


def test_nothing_that_is_learned_depends_on_the_test_part(base, tmp_path):
    is_test = RandomSplit([320, 40, 40], 5).assign(0, 400) == 2
    changed = pd.concat([DAYS[0][~is_test], make_rows(400, seed=1)[is_test]]).sort_index()
    results = []
    for rows in DAYS[0], changed:
        clickmill.prepare(write_text(tmp_path / "day_0", rows), base_dir=base, min_count=2)
        results.append(clickmill.train(base_dir=base, split="8:1:1", split_seed=5, **QUICK))
    first, second = results
    assert (first.valid_rows, first.test_rows, Model(first.path).transform_metadata.rows) == (
        40,
        40,
        320,
    )
    assert contents(first.path, LEARNED) == contents(second.path, LEARNED)
    assert first.log_loss == second.log_loss


def test_seeds_share_a_split_and_a_stopped_command_repeats_none(mill, base, days):
    def stop_in_the_second_run(message):
        if (base / "models/lr/1").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), in_this_process(stop_in_the_second_run):
        mill.train(split="8:1:1", seeds="3-5", **QUICK)
    result = mill.train(split="8:1:1", seeds="3-5", **QUICK)
    assert [(run.seed, run.version) for run in result.runs] == [(3, 1), (4, 2), (5, 3)]
    assert (result.state, result.held_back) == ("candidate", False)
    assert len({run.log_loss for run in result.runs}) == 3
    assert len({Model(run.path).metadata.transform for run in result.runs}) == 1
    with pytest.raises(WorkspaceError, match=r"No version .* is live"):
        mill.predict(days, model="lr", out=base / "scores.parquet")
    alone = mill.train(split="8:1:1", seed=4, **QUICK)
    assert contents(alone.path, LEARNED) == contents(result.runs[1].path, LEARNED)


def test_from_keeps_a_test_part_only_if_the_parent_kept_it_too(mill, days):
    mill.train(valid_fraction=0.1, split_seed=2, **QUICK)
    with pytest.raises(DataError, match="has learned from"):
        mill.train(from_model="lr", split="8:1:1")
    mill.train(split="8:1:1", split_seed=2, name="kept", **QUICK)
    assert mill.train(from_model="kept", split="8:1:1", quiet=True).test_rows == 120


@pytest.mark.parametrize("excluded", ["C1,I3", "C*"])
def test_scores_do_not_depend_on_excluded_columns(mill, base, days, tmp_path, excluded):
    before = contents(base)
    result = mill.train(valid_days=2, exclude=excluded, **QUICK | {"model": "deepfm"})
    assert (result.state, result.held_back, contents(base)) == ("candidate", False, before)

    def scores(rows):
        path = write_text(tmp_path / "rows", rows)
        return scores_in(mill.predict(path, model="deepfm/1", out=tmp_path / "out.parquet").path)

    expected = scores(DAYS[2])
    np.testing.assert_array_equal(scores(DAYS[2].assign(C1="c0de0000")), expected)
    assert not np.allclose(scores(DAYS[2].assign(I1=7)), expected)
    continued = mill.train(from_model="deepfm/1", valid_days=2, epochs=1)
    assert Model(continued.path).metadata.excluded == Model(result.path).metadata.excluded


def test_options_that_contradict_are_refused_before_any_work(mill, base, days):
    for message, options in [
        ("is not a feature", {"valid_days": 2, "exclude": "C99"}),
        ("leaves no feature", {"valid_days": 2, "exclude": "*"}),
        ("either --seed or --seeds", {"valid_days": 2, "seed": 1, "seeds": "0-1"}),
        ("--seeds must be at most 100", {"valid_days": 2, "seeds": "4-0"}),
        ("--seeds must be at most 100", {"valid_days": 2, "seeds": "0-999999999999"}),
        ("or else --split", {"valid_days": 2, "split": "8:1:1"}),
        ("leaves a part without rows", {"split": "99999:1:1"}),
        ("--negative-rate must be", {"valid_days": 2, "negative_rate": 0}),
    ]:
        with pytest.raises(UsageError, match=message):
            mill.train(**QUICK, **options)
    assert not (base / "models").exists()


@pytest.mark.parametrize("holdout_rows", [None, 0])
def test_dropping_unclicked_rows_keeps_the_scores_calibrated(base, tmp_path, holdout_rows):
    random = np.random.default_rng(0)
    items = random.integers(30, size=60_000)
    rates = 0.02 + 0.01 * items
    rows = pd.DataFrame({"clicked": (random.random(60_000) < rates).astype(int), "item": items})
    rows.assign(item="i" + rows["item"].astype(str)).to_csv(tmp_path / "log.csv", index=False)
    clickmill.prepare(tmp_path / "log.csv", base_dir=base, label="clicked", quiet=True)
    options = QUICK | {"batch_size": 200, "embedding_learning_rate": 0.3, "valid_fraction": 0.1}
    result = clickmill.train(base_dir=base, negative_rate=0.1, holdout_rows=holdout_rows, **options)

    kept = (rows["clicked"].sum() + 0.1 * (1 - rows["clicked"]).sum()) * 0.9
    assert result.rows == pytest.approx(kept * (1 if holdout_rows == 0 else 0.9), rel=0.03)
    assert metrics_of(result.path)["rows"] == 6000  # No validation row is dropped.
    slices = clickmill.evaluate("lr", base_dir=base, days="log", slice="item").slices
    predicted = {each.value: each.models["lr/1"].calibration * each.clicks for each in slices}
    assert sum(predicted.values()) == pytest.approx(rows["clicked"].sum(), rel=0.02)
    for item in 2, 15, 29:  # A wrong correction could still have the right mean.
        assert predicted[f"i{item}"] == pytest.approx(rates[items == item].sum(), rel=0.25)


def test_from_starts_each_new_id_at_the_score_that_its_value_had(mill, base, days, tmp_path):
    mill.prepare(fit_days=0)
    parent = mill.train(train_days=0, valid_days=1, **QUICK | {"model": "deepfm"})
    mill.prepare(grow=True)
    frozen = {"learning_rate": 0, "embedding_learning_rate": 0, "epochs": 1}
    child = mill.train(from_model="deepfm", train_days=1, valid_days=2, **frozen)
    assert Model(child.path).shape.matrix_shape[0] > Model(parent.path).shape.matrix_shape[0]
    out = tmp_path / "scores.parquet"
    before, after = (
        scores_in(mill.predict(days, model=each.path, out=out).path) for each in (parent, child)
    )
    np.testing.assert_allclose(after, before, atol=1e-6)
