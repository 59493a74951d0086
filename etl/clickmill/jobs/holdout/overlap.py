"""Detects leakage between the training days and the held-out days, by looking for copied rows."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.counts.runs import map_runs
from clickmill.errors import DataError
from clickmill.jobs.holdout.copied_rows import (
    SAMPLE_SIZE,
    RowHasher,
    copied_fraction,
    count_matches,
)
from clickmill.jobs.holdout.split import PreparedDayCounts, table_of_days
from clickmill.jobs.session import Session
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.table import PreparedRows
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.units import format_names

SAMPLED_VALUES = 2000
"""At most this many values are sampled from a run of counts."""
MIN_SAMPLED_VALUES = 20
"""A column is skipped unless its sample has at least this many values that occur only once."""
MIN_KNOWN_FRACTION = 0.7
"""A day is not a copy if the other days have less than this fraction of one column's sample.

The sample consists of values that occur only once in the day.
"""


def refuse_overlap(
    session: Session,
    prepared: PreparedRows,
    day_counts: PreparedDayCounts,
    train_days: Collection[str],
    held_out_days: Sequence[str],
) -> None:
    """Raises a DataError if a held-out day and the training days share too many rows.

    That is so if most rows of a held-out day are training rows, or if a held-out day contains most
    rows of a smaller training day.
    """
    rows_by_day = prepared.table.rows_by_day
    if not RowHasher.of(prepared).columns:
        return
    ordered_train_days = [day for day in rows_by_day if day in train_days]
    for day in held_out_days:
        if day in train_days:  # A random split divides this day's rows.
            continue
        _refuse_copied(session, prepared, day_counts, [day], ordered_train_days)
        smaller_days = [
            other for other in ordered_train_days if rows_by_day[other] < rows_by_day[day]
        ]
        _refuse_copied(session, prepared, day_counts, smaller_days, [day])


def _refuse_copied(
    session: Session,
    prepared: PreparedRows,
    day_counts: PreparedDayCounts,
    days: Sequence[str],
    originals: Sequence[str],
) -> None:
    """Raises an error if most rows of one of `days` are copies of rows of `originals`."""
    original_counts = day_counts.count_files(originals)
    schema = prepared.fit.schema
    samples = {}
    for day in days:
        counts = day_counts.count_files([day])
        if counts and original_counts and _has_new_values(counts, original_counts, schema):
            continue  # The counts show that it is not a copy, so no row needs to be read.
        samples[day] = _sample_hashes(session, prepared, day)
    if not samples:
        return

    all_hashes = np.concatenate(list(samples.values()))
    occurrences = _count_occurrences(session, prepared, originals, all_hashes)
    sample_ends = np.cumsum([len(sample) for sample in samples.values()])
    occurrences_by_sample = np.split(occurrences, sample_ends[:-1], axis=1)
    for day, sample_occurrences in zip(samples, occurrences_by_sample, strict=True):
        _refuse_if_beyond_chance(day, originals, sample_occurrences)


def _refuse_if_beyond_chance(day: str, originals: Sequence[str], occurrences: Array) -> None:
    """Raises an error if too many sampled rows occur exactly once in the original days.

    `occurrences` has a row for each original day, and a column for each sampled row of `day`.
    """
    fraction = copied_fraction(occurrences)
    if not fraction:
        return
    matching_days = [
        name for name, counts in zip(originals, occurrences, strict=True) if counts.any()
    ]
    raise DataError(
        f"{day} is largely a copy: about {fraction:.0%} of its rows are also in "
        f"{format_names(matching_days)}, so a model would be evaluated on rows that it has "
        "learned from.\nHold out another day, or remove the shared rows from one side."
    )


def _has_new_values(counts: Sequence[Path], other_counts: Sequence[Path], schema: Schema) -> bool:
    """Returns whether the day has so many values that the other days lack that it is not a copy.

    Only a sample of the values that occur once is tested, and one column is enough.
    """
    # The categorical columns are last in the schema, and have the most rare values.
    for column in reversed(schema.features):
        samples = []
        for run in map_runs(counts, [column])[column]:
            stride = 1 + len(run.keys) // SAMPLED_VALUES
            occurs_once = run.small_rows[::stride] == 1
            samples.append(run.keys[::stride][occurs_once])
        if sum(len(sample) for sample in samples) < MIN_SAMPLED_VALUES:
            continue

        keys = np.concatenate(samples)
        is_known = np.zeros(len(keys), np.bool_)
        for run in map_runs(other_counts, [column])[column]:
            if len(run.keys):
                is_known |= run.keys.take(run.keys.searchsorted(keys), mode="clip") == keys
        if is_known.mean() < MIN_KNOWN_FRACTION:
            return True
    return False


def _sample_hashes(session: Session, prepared: PreparedRows, day: str) -> Array:
    """Returns the distinct hashes of a uniform sample of the day's rows, in ascending order."""
    table = table_of_days(prepared.table, [day])
    sampled_rows = Permutation(table.rows, (0,)).positions(0, min(table.rows, SAMPLE_SIZE))
    hasher = RowHasher.of(prepared)
    tasks = []
    for file in table.files:
        indices = sampled_rows - file.first_row
        indices = indices[(indices >= 0) & (indices < file.rows)]
        call = partial(hasher.hash_file, file.path, indices)
        tasks.append(Task(call, file.rows, file.rows))
    hashes_by_file = [hashes for _, hashes in session.runtime.run("sample", tasks)]
    return np.unique(np.concatenate(hashes_by_file))


def _count_occurrences(
    session: Session, prepared: PreparedRows, days: Sequence[str], sample: Array
) -> Array:
    """Returns how often each sampled hash occurs in each day, with the shape (days, hashes)."""
    table = table_of_days(prepared.table, days)
    hasher = RowHasher.of(prepared)
    tasks = [
        Task(partial(_count_matches, hasher, file.path, sample), file.rows, file.rows)
        for file in table.files
    ]
    occurrences = np.zeros((len(days), len(sample)), np.int64)
    for index, matches in session.runtime.run("look for copies", tasks):
        occurrences[days.index(table.file_days[index])] += matches
    return occurrences


def _count_matches(hasher: RowHasher, path: Path, sample: Array) -> Array:
    """Returns how many rows of the file have each of the sampled hashes."""
    return count_matches(hasher.hash_file(path), sample)
