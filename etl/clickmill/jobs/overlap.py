"""Notices a held-out day that is mostly a copy of training rows, such as the head of a file.

Equal rows also occur by chance where the columns have few values. But however likely a row is,
chance puts it among the training rows exactly once with a probability of about 1/e at most. So a
day of which far more rows occur exactly once was copied.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.counts.runs import map_runs
from clickmill.errors import DataError
from clickmill.exporting.permutation import Permutation
from clickmill.exporting.rows import read_rows
from clickmill.jobs.division import PreparedDays, table_of_days
from clickmill.jobs.session import Session
from clickmill.jobs.table import Prepared
from clickmill.runtime.tasks import Task
from clickmill.schema import CRITEO, Array, Column
from clickmill.units import format_names

SAMPLE_SIZE = 2000
MIN_VALUES, MIN_KNOWN_SHARE = 20, 0.7
"""A day is new, without a look at its rows, if training lacks so many of a column's rare values."""
MAX_SHARE_BY_CHANCE, DEVIATIONS = 0.5, 4


def refuse_overlap(
    session: Session,
    prepared: Prepared,
    known: PreparedDays,
    train_days: Collection[str],
    held_out_days: Sequence[str],
) -> None:
    """Raises an error if most rows of a held-out day are copies of rows of the training days."""
    trained = [day for day in prepared.table.rows_by_day if day in train_days]
    training_counts = known.count_files(trained)
    for day in held_out_days:
        if day in train_days:  # A draw divides its rows.
            continue
        counts = known.count_files([day])
        if counts and training_counts and _has_new_values(counts, training_counts):
            continue
        sample = _sample_hashes(session, prepared, day)
        by_day = _occurrences(session, prepared, trained, sample)
        # Each day is also judged alone, since the training days may repeat each other.
        share = max(float(np.mean(each == 1)) for each in (*by_day, by_day.sum(axis=0)))
        noise = DEVIATIONS * math.sqrt(0.25 / len(sample))
        if share > max(MAX_SHARE_BY_CHANCE, 1 / math.e + noise):
            raise DataError(
                f"{day} is largely a copy: about {share:.0%} of its rows are also in "
                f"{format_names(trained)}, so a model would be judged on rows that it has learned "
                "from.\nHold out another day, or remove the same rows from one side."
            )


def _has_new_values(counts: Sequence[Path], training_counts: Sequence[Path]) -> bool:
    """Returns whether some column has many values that occur once, and never in training."""
    for column in reversed(CRITEO.features):
        samples = []
        for run in map_runs(counts, [column])[column]:
            stride = 1 + len(run.keys) // SAMPLE_SIZE
            samples.append(run.keys[::stride][run.small_rows[::stride] == 1])
        if sum(map(len, samples)) < MIN_VALUES:
            continue
        keys = np.concatenate(samples)
        is_known = np.zeros(len(keys), np.bool_)
        for run in map_runs(training_counts, [column])[column]:
            if len(run.keys):
                is_known |= run.keys.take(run.keys.searchsorted(keys), mode="clip") == keys
        if is_known.mean() < MIN_KNOWN_SHARE:
            return True
    return False


def _sample_hashes(session: Session, prepared: Prepared, day: str) -> Array:
    """Returns the distinct hashes of a uniform sample of the day's rows, in rising order."""
    table = table_of_days(prepared.table, [day])
    sampled = Permutation(table.rows, (0,)).of(0, min(table.rows, SAMPLE_SIZE))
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
