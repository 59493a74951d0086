"""A job does not take the row numbers of a very short file for labels."""

import pytest

from clickmill import DataError
from tests.support.rows import make_rows, write


def test_two_rows_with_an_index_are_refused_beside_a_longer_day_of_that_format(mill, tmp_path):
    rows = make_rows(50).drop(columns="label")
    long, short = (
        write(tmp_path / name, some.to_csv(sep="\t", header=False).encode())
        for name, some in (("day_0", rows), ("day_1", rows[:2]))
    )
    with pytest.raises(DataError, match=r"day_1 has too few rows .* an index, as in .*day_0"):
        mill.stats([long, short])
    assert mill.stats(long).rows == 50
    with pytest.raises(DataError, match="day_1 has too few rows"):
        mill.stats(short)
