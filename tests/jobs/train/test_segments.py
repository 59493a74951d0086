"""A segment is a feature that exports carry, and that a model computes from raw rows."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from clickmill import DataError, UsageError
from tests.support.rows import as_table, as_text, make_rows, write_text
from tests.support.segments import labels_of
from tests.support.serving import Server
from tests.support.training import metrics_of, scores_in


def corner_rows(count, seed):
    """Returns rows that are clicked where exactly one of two numbers is high."""
    random = np.random.default_rng(seed)
    is_high = random.random((2, count)) < 0.5
    values = np.where(is_high, 1000, 10) + random.integers(5, size=(2, count))
    rows = make_rows(count, seed)
    return rows.assign(I1=values[0], I2=values[1], label=(is_high[0] != is_high[1]).astype(int))


@pytest.fixture
def days(mill, tmp_path):
    paths = [write_text(tmp_path / f"day_{n}", corner_rows(1500, n)) for n in range(2)]
    mill.prepare(paths, part_rows=1000)
    return paths


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"k": 4}, {"algorithm": "dbscan", "eps": 0.03, "min_samples": 40}]
)
def test_exports_carry_the_segment(mill, base, days, tmp_path, options):
    result = mill.cluster(name="corners", columns="I1,I2", labels=True, **options)
    labels = labels_of(result)
    assert (labels == -1).any() == ("eps" in options)
    expected = np.where(labels == -1, len(result.sizes), labels)
    mill.export(format="parquet", out=tmp_path / "plain", segments="corners")
    exported = pd.read_parquet(tmp_path / "plain")
    assert (exported.pop("segment") == expected).all()
    assert exported.equals(pd.read_parquet(base / "crit_parquet"))
    assert mill.export(format="parquet", out=tmp_path / "plain", segments="corners").reused

    mill.export(format="parquet", out=tmp_path / "split", split="day", segments="corners")
    transform = clickmill.Transform.load(tmp_path / "split/_transform")
    applied = transform.apply(as_table(corner_rows(1500, 1))).to_pandas()
    assert applied.equals(pd.read_parquet(tmp_path / "split/valid"))
    assert (applied["segment"] == expected[1500:]).all()
    with pytest.raises(DataError, match="fixed layout"):
        mill.export(format="hugectr", out=tmp_path / "fixed", segments="corners")


@pytest.mark.slow
@pytest.mark.usefixtures("training")
def test_linear_model_learns_from_the_segment_and_computes_it_itself(mill, base, days, tmp_path):
    mill.cluster(k=4, columns="I1,I2", missing="flag")
    mill.train(model="lr", valid_days="1", segments="kmeans")
    auc = metrics_of(base / "models/lr/1")["auc"]
    assert auc > 0.95  # No linear function of the two numbers can beat 0.75.

    mill.cluster(k=2)
    with pytest.raises(UsageError, match="--from keeps the features"):
        mill.train(from_model="lr", valid_days="1", segments="kmeans")
    shutil.rmtree(base / "clusters")
    rows, out = corner_rows(1500, 1), tmp_path / "scores.parquet"
    mill.predict(days[1], model="lr", out=out)
    scores = scores_in(out)
    assert roc_auc_score(rows["label"], scores) == pytest.approx(auc, abs=1e-4)
    mill.predict(base / "crit_parquet", model="lr", out=tmp_path / "scores.csv")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "scores.csv")["score"][1500:], scores, atol=1e-6
    )
    with Server(base) as server:
        _, served = server.score("lr", as_text(rows[:50]).decode().splitlines())
    np.testing.assert_allclose(served, scores[:50], atol=1e-5)
