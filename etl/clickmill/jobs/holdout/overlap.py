"""Notices a held-out day that is mostly a copy of training rows, or that holds a training day.

Equal rows also occur by chance where the columns have few values. But however likely a row is,
chance puts it among the training rows exactly once with a probability of about 1/e at most. So a
day of which far more rows occur exactly once was copied.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.counts.runs import map_runs
from clickmill.errors import DataError
from clickmill.jobs.holdout.split import PreparedDays, table_of_days
from clickmill.jobs.session import Session
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.row_matrix import read_rows
from clickmill.prepared.table import Prepared
from clickmill.runtime.tasks import Task
from clickmill.schema import Column, Schema
from clickmill.units import format_names

SAMPLE_SIZE = 2000
MIN_VALUES, MIN_KNOWN_SHARE = 20, 0.7
"""A day is new, without a look at its rows, if others lack so many of a column's rare values."""
MAX_SHARE_BY_CHANCE, DEVIATIONS = 0.5, 4


def refuse_overlap(
    session: Session,
    prepared: Prepared,
    known: PreparedDays,
    train_days: Collection[str],
    held_out_days: Sequence[str],
) -> None:
    """Refuses a held-out day that is mostly training rows, or holds most of a training day."""
    sizes = prepared.table.rows_by_day
    trained = [day for day in sizes if day in train_days]
    for day in held_out_days:
        if day not in train_days:  # Otherwise a draw divides its rows.
            _refuse_copied(session, prepared, known, [day], trained)
            smaller = [other for other in trained if sizes[other] < sizes[day]]
            _refuse_copied(session, prepared, known, smaller, [day])


def _refuse_copied(
    session: Session,
    prepared: Prepared,
    known: PreparedDays,
    days: Sequence[str],
    originals: Sequence[str],
) -> None:
    """Raises an error if most rows of one of `days` are copies of rows of `originals`."""
    original_counts, samples = known.count_files(originals), {}
    for day in days:
        counts = known.count_files([day])
        if not (
            counts
            and original_counts
            and _has_new_values(counts, original_counts, prepared.fit.schema)
        ):
            samples[day] = _sample_hashes(session, prepared, day)
    if not samples:
        return
    found = _occurrences(session, prepared, originals, np.concatenate(list(samples.values())))
    ends = np.cumsum([len(sample) for sample in samples.values()])
    for day, by_original in zip(samples, np.split(found, ends[:-1], axis=1), strict=True):
        # Each original is also judged alone, since they may repeat each other.
        share = max(float(np.mean(each == 1)) for each in (*by_original, by_original.sum(axis=0)))
        noise = DEVIATIONS * math.sqrt(0.25 / len(samples[day]))
        if share > max(MAX_SHARE_BY_CHANCE, 1 / math.e + noise):
            holders = [
                name for name, each in zip(originals, by_original, strict=True) if each.any()
            ]
            raise DataError(
                f"{day} is largely a copy: about {share:.0%} of its rows are also in "
                f"{format_names(holders)}, so a model would be judged on rows that it has learned "
                "from.\nHold out another day, or remove the same rows from one side."
            )


def _has_new_values(counts: Sequence[Path], other_counts: Sequence[Path], schema: Schema) -> bool:
    """Returns whether some column has many values that occur once, and not in the others."""
    for column in reversed(schema.features):
        samples = []
        for run in map_runs(counts, [column])[column]:
            stride = 1 + len(run.keys) // SAMPLE_SIZE
            samples.append(run.keys[::stride][run.small_rows[::stride] == 1])
        if sum(map(len, samples)) < MIN_VALUES:
            continue
        keys = np.concatenate(samples)
        is_known = np.zeros(len(keys), np.bool_)
        for run in map_runs(other_counts, [column])[column]:
            if len(run.keys):
                is_known |= run.keys.take(run.keys.searchsorted(keys), mode="clip") == keys
        if is_known.mean() < MIN_KNOWN_SHARE:
            return True
    return False


def _sample_hashes(session: Session, prepared: Prepared, day: str) -> Array:
    """Returns the distinct hashes of a uniform sample of the day's rows, in rising order."""
    table = table_of_days(prepared.table, [day])
    sampled = Permutation(table.rows, (0,)).positions(0, min(table.rows, SAMPLE_SIZE))
    tasks = []
    for file in table.files:
        positions = sampled[(sampled >= file.first_row) & (sampled < file.first_row + file.rows)]
        call = partial(_hashes, file.path, prepared.columns, positions - file.first_row)
        tasks.append(Task(call, file.rows, file.rows))
    return np.unique(np.concatenate([each for _, each in session.runtime.run("sample", tasks)]))


def _occurrences(session: Session, prepared: Prepared, days: Sequence[str], sample: Array) -> Array:
    """Returns how often each sampled row occurs in each day, with a row for each day."""
    table, found = table_of_days(prepared.table, days), np.zeros((len(days), len(sample)), np.int64)
    tasks = [
        Task(partial(_count_matches, file.path, prepared.columns, sample), file.rows, file.rows)
        for file in table.files
    ]
    for index, matches in session.runtime.run("look for copies", tasks):
        found[days.index(table.days[index])] += matches
    return found


def _count_matches(path: Path, columns: Sequence[Column], sample: Array) -> Array:
    hashes = np.sort(_hashes(path, columns, slice(None)))
    return np.asarray(hashes.searchsorted(sample, "right") - hashes.searchsorted(sample, "left"))


def _hashes(path: Path, columns: Sequence[Column], rows: Array | slice) -> Array:
    words = read_rows(path, columns)[rows]
    factors = np.random.SeedSequence(0).generate_state(words.shape[1], np.uint64)
    hashes = np.zeros(len(words), np.uint64)
    for column, factor in zip(words.T, factors, strict=True):
        hashes += column * factor
    return hashes
