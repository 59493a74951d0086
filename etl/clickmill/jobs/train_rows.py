"""Chooses the rows that a model learns from, stops by, and is judged on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from clickmill.errors import DataError, UsageError
from clickmill.exporting.splits import Draw
from clickmill.jobs.table import Prepared, Table
from clickmill.models.loading import Rows, Span, identity_of
from clickmill.schema import CRITEO, LABEL_COLUMN
from clickmill.sources.names import select_days
from clickmill.units import format_names

HOLDOUT_FILES = 8


@dataclass(frozen=True)
class Division:
    training: Rows
    validation: Rows
    train_days: list[str]
    valid_days: list[str]


def rows_of(table: Table, days: Collection[str], draw: Draw | None = None) -> list[Rows]:
    """One for each split of the draw."""
    splits = [Rows([], draw, split) for split in range(len(draw.sizes) if draw else 1)]
    first_row = 0
    for file in (file for file, day in zip(table.files, table.days, strict=True) if day in days):
        counts = draw.counts(first_row, file.rows) if draw else [file.rows]
        for rows, count in zip(splits, counts, strict=True):
            rows.spans.extend(
                [Span(str(file.path), first_row, 0, count, identity_of(file.path))] * bool(count)
            )
        first_row += file.rows
    return splits


def require_labels(prepared: Prepared) -> None:
    if LABEL_COLUMN not in prepared.columns:
        raise DataError(
            f"The prepared rows have no column {CRITEO.label}.\nPrepare days with labels."
        )


def divide(table: Table, options: Mapping[str, Any], seen: Collection[str], seed: int) -> Division:
    """`seen` are the days of the model that is continued."""
    sizes = table.rows_by_day
    names, fraction = list(sizes), options.get("valid_fraction")
    valid = select_days(options["valid_days"], names) if not fraction else []
    others = [name for name in names if name not in valid]
    days = [name for name in others if name not in seen] or others
    if "train_days" in options:
        days = select_days(options["train_days"], names)
    if both := [name for name in days if name in valid]:
        raise UsageError(
            f"{both[0]} is among both --train-days and --valid-days. Leave it out of one."
        )
    if not days:
        raise UsageError(
            f"No day is left to train on, of: {format_names(names)}.\n"
            "Prepare more days, or use --valid-fraction."
        )
    if fraction:
        share = Fraction(str(fraction))
        draw = Draw.by([1 - share, share], sum(sizes[name] for name in days), seed)
        if min(draw.sizes) < 1:
            raise UsageError(
                f"--valid-fraction {fraction} leaves one side without rows. Give another."
            )
        (training, validation), valid = rows_of(table, days, draw), days
    else:
        [training], [validation] = rows_of(table, days), rows_of(table, valid)
    validation = validation.between(0, options.get("valid_rows", validation.total))
    return Division(training, validation, days, valid)


def hold_out(rows: Rows, count: int) -> tuple[Rows, Rows]:
    """The rest, and about `count` rows from the starts of a few files, which are cheap to read."""
    if count > rows.total // 2:
        raise UsageError(
            f"--holdout-rows is over half of the {rows.total:,} training rows. Lower it."
        )
    for files in HOLDOUT_FILES, len(rows.spans):
        chosen = {*np.linspace(0, len(rows.spans) - 1, files).round().astype(int).tolist()}
        if (room := sum(rows.spans[index].rows for index in chosen)) >= 2 * count:
            break
    rest, held, before = [], [], 0
    for index, span in enumerate(rows.spans):
        after = before + span.rows * (index in chosen)
        taken, before = count * after // room - count * before // room, after
        held.append(replace(span, rows=taken))
        rest.append(replace(span, skip=taken, rows=span.rows - taken))
    return replace(rows, spans=[s for s in rest if s.rows]), replace(
        rows, spans=[s for s in held if s.rows]
    )
