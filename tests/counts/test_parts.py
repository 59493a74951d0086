"""A staged part gives back the rows that it was given, and takes little space."""

import numpy as np
import pytest

import clickmill
from clickmill.arrays import Block
from clickmill.backends import host
from clickmill.counts.parts import read_part, stage_part
from clickmill.criteo import CRITEO
from clickmill.jobs.requirements import bytes_in
from clickmill.jobs.scan import staging

ROWS = 20_001


def staged_block(path, common_share):
    """Stages random rows. In a share of them, odd columns are missing and even ones hold a 7."""
    random = np.random.default_rng(0)
    block = Block.empty(CRITEO, ROWS, labelled=True)
    is_common = random.random(block.keys.shape) < common_share
    block.labels[:] = random.random(ROWS) < 0.03
    block.keys[:] = np.where(is_common, 7, random.integers(200, size=block.keys.shape))
    block.missing[:] = is_common
    block.missing[::2] = False
    counted = host().count(block, CRITEO, first_rows=False)
    stage_part(counted, ROWS, path, lambda codes: codes.packed, CRITEO)
    return block


@pytest.mark.parametrize("common_share", [0, 0.5, 0.99, 1])
def test_staged_part_has_every_cell(common_share, tmp_path):
    block = staged_block(tmp_path / "part", common_share)
    part = read_part(tmp_path / "part", CRITEO)
    for name, keys, missing in zip(CRITEO.features, block.keys, block.missing, strict=True):
        codes = host().unpack_codes(part[name].codes)
        np.testing.assert_array_equal(codes == len(part[name].keys), missing)
        np.testing.assert_array_equal(part[name].keys[codes[~missing]], keys[~missing])


def test_nearly_constant_rows_take_little_space(tmp_path):
    staged_block(tmp_path / "varied", 0)
    staged_block(tmp_path / "constant", 0.99)
    assert (tmp_path / "constant").stat().st_size < (tmp_path / "varied").stat().st_size / 3


@pytest.mark.slow
def test_scratch_is_under_twice_the_output_and_both_are_near_the_plan(base, monkeypatch):
    staged_sizes = []

    def stage_and_measure(counted, rows, path, pack, schema):
        result = stage_part(counted, rows, path, pack, schema)
        staged_sizes.append(path.stat().st_size)
        return result

    monkeypatch.setattr(staging, "stage_part", stage_and_measure)
    clickmill.synth(base_dir=base, days="0", rows=1_600_000, format="parquet")
    plan = clickmill.plan(job="prepare", base_dir=base)
    clickmill.prepare(base_dir=base)
    scratch, output = sum(staged_sizes), bytes_in(base / "crit_parquet")
    assert output < scratch < 2 * output
    assert plan.scratch_bytes == pytest.approx(scratch, rel=0.1)
    assert output < plan.output_bytes < 1.5 * output
