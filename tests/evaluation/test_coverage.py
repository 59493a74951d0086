"""The 95% intervals hold the true values about that often, in simulated samples."""

import pytest

from benchmarks.coverage import coverage, true_values


@pytest.mark.slow
def test_every_interval_is_neither_too_narrow_nor_too_wide(tmp_path):
    shares = coverage(tmp_path, true_values(-1.3, 300_000), 500, -1.3, samples=400)
    assert len(shares) == 10
    assert {key: share for key, share in shares.items() if not 0.915 <= share <= 0.985} == {}
