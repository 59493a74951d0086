"""Sorted runs of counts merge exactly, and their summaries do not depend on the key ranges."""

import statistics

import numpy as np
import pandas as pd
import pytest

from clickmill.arrays import Counts
from clickmill.counts import merging, runs
from clickmill.counts.moments import Moments
from clickmill.counts.parts import PartSummary
from clickmill.criteo import CRITEO
from clickmill.jobs.stats.columns import FrequentValues
from clickmill.jobs.stats.summary import describe_dense
from clickmill.storage.array_file import write_arrays


def random_run(random, span):
    keys = np.unique(random.integers(*span, 3000, np.uint32))
    rows = random.choice([1, 1, 1, 255, 256, 2**33], len(keys))
    return Counts(keys, rows, random.integers(0, rows + 1))


def as_frame(ranges):
    return pd.concat(
        pd.DataFrame(vars(counts)).drop(columns="texts") for counts in ranges
    ).reset_index(drop=True)


@pytest.mark.parametrize("span", [(0, 2**32), (0, 5000), (2**32 - 9000, 2**32)])
def test_merge_is_exact_and_bounded_however_keys_are_spread(span, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MAX_MERGE_ENTRIES", 1000)
    monkeypatch.setattr(merging, "PARTITION_ENTRIES", 1)
    random = np.random.default_rng(span[0])
    parts = {tmp_path / str(n): random_run(random, span) for n in range(9)}
    for path, run in parts.items():
        write_arrays(path, runs.run_groups("C1", run))
    distinct = [300_000 * (name == "C1") for name in CRITEO.features]
    shares = merging.plan_merge([PartSummary(1, 0, [], distinct)] * len(parts), CRITEO)
    assert len(shares) >= 9
    merged = [tmp_path / f"share-{n}" for n in range(len(shares))]
    for share, path in zip(shares, merged, strict=True):
        merging.merge_partition(list(parts), share, path, CRITEO)

    expected = as_frame(parts.values()).groupby("keys", as_index=False).sum()
    for files in parts, merged:
        ranges = list(runs.column_counts(files, "C1"))
        assert max(map(len, ranges)) <= 1600
        pd.testing.assert_frame_equal(as_frame(ranges), expected)


def test_moments_do_not_cancel_or_overflow():
    moments, values = Moments(), [25304792, 25304793, 25304794, 25304794]
    moments.add(np.array(values), np.ones(4, np.int64))
    assert (moments.mean(), moments.std()) == (
        statistics.mean(values),
        pytest.approx(statistics.stdev(values), rel=1e-15),
    )
    full_size = Moments()
    full_size.add(np.array([2**58 - 1, 2**58 - 3]), np.array([2**32, 2**32]))
    assert full_size.std() == pytest.approx(1, rel=1e-9)


@pytest.mark.parametrize("step", [1, 7, 700])
def test_summaries_do_not_depend_on_where_ranges_end(step):
    keys, ones = np.arange(2**31 + 1, 2**31 + 701, dtype=np.uint32), np.ones(700, np.int64)

    def ranges(rows):
        return [Counts(keys, rows, ones)[at : at + step] for at in range(0, 700, step)]

    found, _ = describe_dense(ranges(ones), 700, fractional=False)
    assert found["quantiles"] == {"0.01": 7, "0.25": 175, "0.5": 350, "0.75": 525, "0.99": 693}
    assert (found["min"], found["max"], found["mean"]) == (1, 700, 350.5)
    common = FrequentValues(30)
    list(common.watch(ranges(ones + (keys == keys[-1]))))
    assert (common.counts.keys - 2**31).tolist() == [700, *range(1, 20)]
