"""Builds the row selections that the loader reads: whole days, samples of them, and the rest."""

from collections.abc import Collection
from dataclasses import replace

from clickmill.errors import DataError
from clickmill.prepared.splits import RandomSplit
from clickmill.prepared.table import ParquetTable, PreparedRows
from clickmill.training.row_selection import FileSelection, RowSample, RowSelection, size_and_mtime

_SAMPLING_STREAM = 2
"""This is part of a sample's seed, and makes it independent of the split and the shuffle."""


def require_labels(prepared: PreparedRows) -> None:
    """Raises a DataError if the prepared rows have no label column."""
    if not prepared.has_labels:
        raise DataError(
            f"The prepared rows have no column {prepared.fit.schema.label}.\n"
            "Prepare days with labels."
        )


def select_rows(
    table: ParquetTable, days: Collection[str], random_split: RandomSplit | None = None
) -> list[RowSelection]:
    """Returns the rows of these days as one selection, or as one for each of the random splits."""
    split_count = len(random_split.sizes) if random_split else 1
    selections = [RowSelection([], random_split, split) for split in range(split_count)]
    first_row = 0
    for file, day in zip(table.files, table.file_days, strict=True):
        if day not in days:
            continue
        row_counts = random_split.counts(first_row, file.rows) if random_split else [file.rows]
        for selection, row_count in zip(selections, row_counts, strict=True):
            if row_count:
                selection.spans.append(
                    FileSelection(
                        str(file.path), first_row, 0, row_count, size_and_mtime(file.path)
                    )
                )
        first_row += file.rows
    return selections


def sample_rows(rows: RowSelection, count: int, seed: int) -> RowSelection:
    """Returns a uniform sample of at most `count` rows. Files contribute in proportion to size."""
    if count >= rows.row_count:
        return rows
    files = [
        replace(file, rows=sample.size, sample=sample)
        for file, sample in zip(rows.spans, _sample_each_file(rows, count, seed), strict=True)
        if sample.size
    ]
    return replace(rows, spans=files)


def hold_out(rows: RowSelection, count: int, seed: int) -> tuple[RowSelection, RowSelection]:
    """Returns the rows that remain for training, and the uniform sample of `count` rows."""
    remaining = []
    for file, sample in zip(rows.spans, _sample_each_file(rows, count, seed), strict=True):
        rest = file
        if sample.size:
            inverted = replace(sample, is_left_out=True)
            rest = replace(file, rows=file.rows - sample.size, sample=inverted)
        if rest.rows:
            remaining.append(rest)
    return replace(rows, spans=remaining), sample_rows(rows, count, seed)


def _sample_each_file(rows: RowSelection, count: int, seed: int) -> list[RowSample]:
    """Returns one sample for each file, with `count` rows between them.

    A file that is already sampled keeps its seed, so its new sample is a subset of the old one.
    """
    samples = []
    total_rows = rows.row_count
    rows_before = 0
    for file in rows.spans:
        rows_after = rows_before + file.rows
        size = count * rows_after // total_rows - count * rows_before // total_rows
        if file.sample:
            samples.append(replace(file.sample, size=size))
        else:
            samples.append(RowSample(file.rows, size, (seed, _SAMPLING_STREAM, file.first_row)))
        rows_before = rows_after
    return samples
