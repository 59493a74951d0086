"""Days whose values drift, and a pandas oracle for vocabularies that grow."""

from collections import Counter

import pandas as pd
import pyarrow.parquet as pq

from tests.support import oracle
from tests.support.rows import make_rows, write_text

MIN_COUNT = 3


def drifting_day(number, count=200):
    """Returns Criteo rows whose C1 has a new value that the day before had only once."""
    rows = make_rows(count, seed=number)
    rows.loc[10:29, "C1"] = f"aaaa{number:04}"
    rows.loc[30, "C1"] = f"aaaa{number + 1:04}"
    return rows


DAYS = [drifting_day(number) for number in range(5)]


def write_days(folder, numbers):
    return [write_text(folder / f"day_{number}", DAYS[number]) for number in numbers]


def vocabularies(steps, max_vocab=None):
    """Returns each column's counts by value, in id order, after a fit and then growth on frames."""
    columns = {name: {} for name in oracle.CATEGORICAL}
    for rows in steps:
        for name, known in columns.items():
            counts = Counter(cell for cell in rows[name].tolist() if cell is not pd.NA)
            for value, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
                if count >= MIN_COUNT and (not max_vocab or len(known) + 3 < max_vocab):
                    known.setdefault(value, count)
    return columns


def prepared(rows, steps, max_vocab=None):
    """Returns the rows as the default recipe prepares them after those steps."""
    expected = oracle.prepared(rows, fit=steps[0])
    for name, known in vocabularies(steps, max_vocab).items():
        ids = {value: number for number, value in enumerate(known, 3)}
        expected[name] = [1 if cell is pd.NA else ids.get(cell, 2) for cell in rows[name].tolist()]
    return expected


def assert_vocabularies(folder, steps, max_vocab=None):
    for name, known in vocabularies(steps, max_vocab).items():
        assert pq.read_table(folder / f"vocab/{name}.parquet").to_pydict() == {
            "id": list(range(3, 3 + len(known))),
            "value": list(known),
            "count": list(known.values()),
        }


def day_files(base, number, folder="crit_parquet"):
    return sorted((base / folder).glob(f"day_{number:06}-*.parquet"))


def read_day(base, number, folder="crit_parquet"):
    return pq.read_table(day_files(base, number, folder))
