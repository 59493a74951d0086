"""The loader yields the right rows and the metrics match scikit-learn's, without torch."""

from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from clickmill import DataError
from clickmill.criteo import CRITEO
from clickmill.jobs.train.rows import hold_out, sample_rows
from clickmill.models.shape import ModelInputs
from clickmill.prepared.splits import RandomSplit
from clickmill.schema import Column
from clickmill.training import loader
from clickmill.training.loader import EpochPartition
from clickmill.training.metrics import FINE_BINS, MetricHistogram
from clickmill.training.repeated_rows import unseen_row_masks
from clickmill.training.row_selection import FileSelection, RowSelection
from tests.support.rows import write_parquet

SIZES = [300, 1, 45, 700, 2, 130, 260, 63]
TOTAL = sum(SIZES)
INPUTS = ModelInputs([Column("I1", "int32")], [Column("C1", "int32", TOTAL)], CRITEO)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Returns a selection of Parquet rows, each of which holds its own row number in C1."""
    monkeypatch.setattr(loader, "WINDOW_ROWS", 200)
    monkeypatch.setattr(loader, "CHUNK_ROWS", 64)
    spans = []
    for first, size in zip(np.cumsum([0, *SIZES]).tolist(), SIZES, strict=False):
        numbers = np.arange(first, first + size, dtype=np.int32)
        table = pa.table({"label": numbers % 2, "I1": -numbers, "C1": numbers})
        spans.append(
            FileSelection(str(write_parquet(tmp_path / str(first), table)), first, 0, size)
        )
    return RowSelection(spans)


def numbers(rows, *arguments):
    found = []
    for dense, sparse, labels, _ in loader.host_batches(rows, INPUTS, *arguments):
        assert (dense == -sparse).all()
        assert (labels == sparse[:, 0] % 2).all()
        found.append(sparse[:, 0].tolist())
    return found


def joined(batches):
    return [number for batch in batches for number in batch]


@pytest.mark.parametrize(
    ("readers", "batch_rows"), [(1, 64), (2, 250), (3, 7), (5, 100), (7, 4000)]
)
def test_each_row_comes_once_and_each_reader_has_as_many_batches(rows, readers, batch_rows):
    shares = [
        numbers(rows, batch_rows, EpochPartition(at, readers), (4, 0)) for at in range(readers)
    ]
    assert sorted(joined(map(joined, shares))) == list(range(TOTAL))
    assert {len(share) for share in shares} == {-(-TOTAL // (readers * batch_rows))}
    assert all(0 < len(batch) <= batch_rows for share in shares for batch in share)


def test_order_follows_the_seed_and_can_be_taken_up_at_any_step(rows):
    assert joined(numbers(rows, 90, EpochPartition())) == list(range(TOTAL))
    whole = numbers(rows, 90, EpochPartition(), (1, 0))
    assert numbers(rows, 90, EpochPartition(), (1, 1)) != whole
    assert np.ptp(whole[0]) > 300
    for step in range(len(whole) + 1):
        assert numbers(rows, 90, EpochPartition(), (1, 0), step) == whole[step:]


def test_training_holdout_and_validation_rows_never_overlap(rows):
    draw = RandomSplit.from_fractions([Fraction(4, 5), Fraction(1, 5)], TOTAL, 3)
    training, validation = (
        RowSelection(
            [
                FileSelection(s.path, s.first_row, 0, draw.counts(s.first_row, s.rows)[n])
                for s in rows.spans
            ],
            draw,
            n,
        )
        for n in range(2)
    )
    parts = [
        joined(numbers(each, 99, EpochPartition(), (0,)))
        for each in (*hold_out(training, 111, 0), validation)
    ]
    assert list(map(len, parts)) == [TOTAL - 411, 111, 300]
    assert sorted(joined(parts)) == list(range(TOTAL))


@pytest.mark.parametrize("count", [1, 150, TOTAL // 2])
def test_samples_are_uniform_and_the_rest_is_all_that_remains(rows, count):
    drawn = []
    for seed in range(8):
        rest, held = (
            joined(numbers(each, 500, EpochPartition())) for each in hold_out(rows, count, seed)
        )
        assert len(held) == count
        assert sorted(rest + held) == list(range(TOTAL))
        drawn += held
    if count > 1:
        tenths = np.bincount(np.array(drawn) * 10 // TOTAL, minlength=10) / len(drawn)
        np.testing.assert_allclose(tenths, 0.1, atol=0.03)


def test_a_sample_of_a_sample_has_some_of_its_rows(rows):
    large = sample_rows(rows, 400, 7)
    small = joined(numbers(sample_rows(large, 90, 7), 50, EpochPartition()))
    assert len({*small}) == 90
    assert {*small} < {*joined(numbers(large, 50, EpochPartition()))}


def test_training_without_the_holdout_can_be_shared_and_resumed(rows):
    rest, _ = hold_out(rows, 300, 1)
    shares = [numbers(rest, 40, EpochPartition(at, 3), (2, 0)) for at in range(3)]
    assert sorted(joined(map(joined, shares))) == sorted(
        joined(numbers(rest, 999, EpochPartition()))
    )
    assert numbers(rest, 40, EpochPartition(1, 3), (2, 0), 6) == shares[1][6:]


def test_held_out_rows_that_also_train_are_not_evaluated(rows):
    held, training = (
        loader.host_batches(rows.between(*at), INPUTS, 3, EpochPartition())
        for at in ((0, 6), (4, 99))
    )
    assert np.array(unseen_row_masks(list(held), training)).tolist() == [[1, 1, 1], [1, 0, 0]]


def test_an_id_outside_its_table_is_refused(rows):
    with pytest.raises(DataError, match="column C1: the id 9 is not from 0 to 8"):
        list(
            loader.host_batches(
                rows, ModelInputs([], [Column("C1", "int32", 9)], CRITEO), 5, EpochPartition()
            )
        )


@pytest.mark.parametrize("spread", [0.02, 1, 4])
def test_metrics_equal_scikit_learns(spread):
    random, tally = np.random.default_rng(0), MetricHistogram(FINE_BINS)
    logits = np.float32(random.normal(-2, spread, 20_000).round(3))
    scores = 1 / (1 + np.exp(-logits.astype(float)))
    labels = np.float32(random.random(len(scores)) < scores)
    for some in np.array_split(np.arange(len(scores)), 7):
        tally.add(logits[some], labels[some])
    found, groups = tally.metrics(), tally.reliability()
    assert found["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-6)
    assert found["log_loss"] == pytest.approx(log_loss(labels, scores))
    assert found["calibration"] == pytest.approx(scores.sum() / labels.sum())
    assert len(groups) == 10
    assert sum(g["rows"] * g["observed"] for g in groups) == pytest.approx(labels.sum())


def test_metrics_without_a_click_are_undefined():
    tally = MetricHistogram(16)
    tally.add(np.zeros(3), np.zeros(3))
    assert (tally.metrics()["auc"], tally.metrics()["calibration"]) == (None, None)
