"""These helpers read days in this process, and return rows as lists that compare with ==."""

import numpy as np
import pandas as pd

from clickmill.backends import backend, host
from clickmill.criteo import CRITEO
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.input_splits import cut_day
from clickmill.sources.problems import Rejection
from clickmill.sources.reading import ReadSettings, SplitReader
from tests.support.oracle import CATEGORICAL, DENSE


def block_rows(block):
    """Returns each row of a block as a list of its label, if any, and its keys (-1 if missing)."""
    labels, keys, missing = (
        array.get() if hasattr(array, "get") else np.array(array)  # CuPy arrays need `get`.
        for array in (block.labels, block.keys, block.missing)
    )
    keys = np.where(missing, -1, keys.astype(np.int64))
    return (np.vstack([labels, keys]) if block.labelled else keys).T.tolist()


def splits_of(path, part_rows=10_000):
    """Returns the input splits of the single day at `path`."""
    [day] = DayFinder(CRITEO).find([str(path)]).values()
    return cut_day(day, part_rows, CRITEO)


def read_days(*inputs):
    """Returns the rows of each day that the inputs name."""
    days = DayFinder(CRITEO).find(list(map(str, inputs)))
    return {name: _rows_of(cut_day(day, 10_000, CRITEO), 10_000) for name, day in days.items()}


def read(path, part_rows=10_000, **options):
    """Returns the rows of the single day at `path`, in the form of `block_rows`."""
    return _rows_of(splits_of(path, part_rows), part_rows, **options)


def read_counted(path, part_rows=10_000):
    """Returns the same as `read`, from the counts and codes that `prepare` makes of the rows."""
    rows = []
    for split in splits_of(path, part_rows):
        for item in SplitReader(split, ReadSettings(), only_for_counting=True).read():
            *features, label = host().count(item, CRITEO, first_rows=False).columns
            labels = label.counts.keys[host().unpack_codes(label.codes)]
            columns = []
            for column in label, *features:
                codes = host().unpack_codes(column.codes)
                counts = column.counts
                assert (np.diff(counts.keys.astype(np.int64)) > 0).all()
                assert counts.rows.all()
                assert counts.rows.tolist() == np.bincount(codes)[: len(counts)].tolist()
                assert counts.clicks.tolist() == np.bincount(codes, labels)[: len(counts)].tolist()
                columns.append(np.append(counts.keys.astype(np.int64), -1)[codes])
            rows += np.transpose(columns).tolist()
    return rows


def _rows_of(splits, part_rows, *, spare_core=False, **settings):
    rows = []
    for split in splits:
        options = {"backend": backend(), "spare_core": spare_core}
        for item in SplitReader(split, ReadSettings(**settings), **options).read():
            if not isinstance(item, Rejection):
                assert 0 < len(item) <= part_rows
                rows += block_rows(item)
    return rows


def keys_of(rows):
    """Returns the rows that `read` must give for a data frame."""

    def key(name, cell):
        if cell is pd.NA:
            return -1
        return int(cell, 16) if name in CATEGORICAL else cell + 2**31 * (name in DENSE)

    return np.array([[key(name, cell) for cell in rows[name].tolist()] for name in rows]).T.tolist()
