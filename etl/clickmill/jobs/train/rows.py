"""Chooses the rows that a model learns from, stops by, and is judged on."""

from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction

from clickmill.errors import DataError, UsageError
from clickmill.jobs.holdout.split import Division, days_for_testing
from clickmill.jobs.train.options import TrainOptions
from clickmill.prepared.splits import RandomSplit
from clickmill.prepared.table import Prepared, Table
from clickmill.sources.discovery.names import select_days
from clickmill.training.loader import Rows, Sample, Span, identity_of
from clickmill.units import format_names

_SAMPLING = 2
"""Sets the permutation of a sample apart from those of a draw and a shuffle with the same seed."""


def rows_of(table: Table, days: Collection[str], draw: RandomSplit | None = None) -> list[Rows]:
    """Returns the rows of these days: one `Rows` for each split of the draw."""
    splits = [Rows([], draw, split) for split in range(len(draw.sizes) if draw else 1)]
    first_row = 0
    for file in (file for file, day in zip(table.files, table.days, strict=True) if day in days):
        counts = draw.counts(first_row, file.rows) if draw else [file.rows]
        for rows, count in zip(splits, counts, strict=True):
            if count:
                rows.spans.append(Span(str(file.path), first_row, 0, count, identity_of(file.path)))
        first_row += file.rows
    return splits


def require_labels(prepared: Prepared) -> None:
    if not prepared.has_labels:
        raise DataError(
            f"The prepared rows have no column {prepared.fit.schema.label}.\n"
            "Prepare days with labels."
        )


def divide(
    table: Table, options: TrainOptions, seen: Collection[str], seed: int
) -> tuple[Division, list[str]]:
    """Returns the division and the days that validate.

    `seen` are the days that the continued model has learned from.
    """
    sizes = table.rows_by_day
    names, fraction = list(sizes), options.valid_fraction
    valid = select_days(options.valid_days, names) if options.valid_days is not None else []
    tests = [name for name in days_for_testing(names) if name not in valid]
    others = [name for name in names if name not in (*valid, *tests)]
    days = [name for name in others if name not in seen] or others
    if options.train_days is not None:
        days = select_days(options.train_days, names)
    if both := [name for name in days if name in valid]:
        raise UsageError(
            f"{both[0]} is among both --train-days and --valid-days. Leave it out of one."
        )
    if not days:
        remedy = "Prepare more days, or use --valid-fraction."
        if tests:
            remedy += f" {tests[0]} trains only if --train-days names it."
        raise UsageError(f"No day is left to train on, of: {format_names(names)}.\n{remedy}")
    draw = None
    if fraction:
        share = Fraction(str(fraction))
        draw, valid = (
            RandomSplit.from_fractions([1 - share, share], sum(sizes[name] for name in days), seed),
            days,
        )
        if min(draw.sizes) < 1:
            raise UsageError(
                f"--valid-fraction {fraction} leaves one side without rows. Give another."
            )
    needed = [name for name in names if name in days or name in valid]
    return Division(needed, days, valid + [name for name in tests if name not in days], draw), valid


def sample_of(rows: Rows, count: int, seed: int) -> Rows:
    """Returns a uniform sample of at most `count` rows, to which each file gives its share."""
    if count >= rows.total:
        return rows
    sampled = zip(rows.spans, _samples(rows, count, seed), strict=True)
    spans = [replace(span, rows=sample.size, sample=sample) for span, sample in sampled]
    return replace(rows, spans=[span for span in spans if span.rows])


def hold_out(rows: Rows, count: int, seed: int) -> tuple[Rows, Rows]:
    """Returns the rows that remain for training, and a uniform sample of `count` rows."""
    rest = [
        replace(span, rows=span.rows - sample.size, sample=replace(sample, is_left_out=True))
        if sample.size
        else span
        for span, sample in zip(rows.spans, _samples(rows, count, seed), strict=True)
    ]
    return replace(rows, spans=[span for span in rest if span.rows]), sample_of(rows, count, seed)


def _samples(rows: Rows, count: int, seed: int) -> list[Sample]:
    """Returns each span's part of a sample. A span that is a sample already gives a smaller one."""
    samples, before, total = [], 0, rows.total
    for span in rows.spans:
        size = count * (before + span.rows) // total - count * before // total
        whole = span.sample or Sample(span.rows, span.rows, (seed, _SAMPLING, span.first_row))
        samples.append(replace(whole, size=size))
        before += span.rows
    return samples
