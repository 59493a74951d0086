"""This module fits and applies count and target encoding, which a recipe adds to a category.

A row that the fit saw must not get a target that depends on its own label. So the rows of a day are
dealt into folds by their numbers, and each gets its target from the other folds alone. Leaving out
only the row itself would not do: its target would then be lower whenever its label is 1.

A column's table is a file of counts, with one set of runs for all rows and one for each fold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, ArrowArray
from clickmill.counts.finding import RunIndex, counts_of
from clickmill.counts.parts import StagedColumn
from clickmill.counts.runs import map_runs, merge_runs, run_groups, with_batch_size
from clickmill.splitmix import INCREMENT, MIX_FIRST, MIX_SECOND
from clickmill.storage.array_file import write_arrays
from clickmill.storage.files import FileFingerprint
from clickmill.transform.rules import COUNT, TARGET, Additions
from clickmill.transform.vocabulary import BATCH_ENTRIES, file_stem

FOLDS = 5
ALL_ROWS = "all"
"""The name of the runs that count all folds together."""


@dataclass(frozen=True)
class FoldTotals:
    """The totals of one fold in one column. The field names are stored in transform.json."""

    rows: int = 0
    clicks: int = 0
    missing_rows: int = 0
    missing_clicks: int = 0

    def __add__(self, other: "FoldTotals") -> "FoldTotals":
        return FoldTotals(
            self.rows + other.rows,
            self.clicks + other.clicks,
            self.missing_rows + other.missing_rows,
            self.missing_clicks + other.missing_clicks,
        )


def table_file(column: str) -> str:
    """Returns the path of a column's table, relative to the transform's folder."""
    return f"encodings/{file_stem(column)}.counts"


def fold_count(additions: Additions) -> int:
    """Returns the number of folds that a column needs. Counts alone reveal no label."""
    return FOLDS if TARGET in additions.add else 1


def folds_of(first_row: int, row_count: int) -> Array:
    """Returns the fold of each of these rows of a day. No period in the log can line up with it."""
    state = np.arange(first_row + 1, first_row + row_count + 1, dtype=np.uint64) * INCREMENT
    for multiplier, shift in (MIX_FIRST, 30), (MIX_SECOND, 27):
        state = (state ^ (state >> np.uint64(shift))) * multiplier
    return ((state >> np.uint64(32)) % np.uint64(FOLDS)).astype(np.uint8)


def fold_name(column: str, fold: int) -> str:
    """Returns the name under which a part's file has a column's counts in one fold."""
    return f"{fold} {column}"


def write_table(column: str, folds: int, paths: Sequence[Path], path: Path) -> FileFingerprint:
    """Merges the counts that the parts' files have for each fold, and writes the column's table."""
    runs = list(map_runs(paths, [fold_name(column, fold) for fold in range(folds)]).values())
    named_runs = {ALL_ROWS: [run for fold_runs in runs for run in fold_runs]}
    if folds > 1:
        named_runs |= {str(fold): fold_runs for fold, fold_runs in enumerate(runs)}

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        for name, some_runs in named_runs.items():
            for counts in with_batch_size(merge_runs(some_runs), BATCH_ENTRIES):
                yield from run_groups(name, counts)

    return write_arrays(path, groups())


class AddedColumns:
    """An encoder of the columns that a recipe adds to one category."""

    def __init__(
        self, column: str, additions: Additions, totals: Sequence[FoldTotals], folder: Path
    ) -> None:
        self._column = column
        self._additions = additions
        self._totals = {ALL_ROWS: sum(totals, FoldTotals())}
        self._totals |= {str(fold): each for fold, each in enumerate(totals)}
        runs = map_runs([folder / table_file(column)], list(self._totals))
        self._indexes = {name: RunIndex(some_runs) for name, some_runs in runs.items()}

    def encode(
        self, keys: Array, texts: ArrowArray | None, codes: Array, folds: Array | None = None
    ) -> dict[str, Array]:
        """Returns the added columns. A row's code is its index in `keys`.

        A missing cell's code is `len(keys)`. `folds` has each row's fold if the rows belong to a
        day of the fit.
        """
        counts = self._counts(ALL_ROWS, keys, texts)
        total = self._totals[ALL_ROWS]
        outputs = {}
        for kind in self._additions.add:
            if kind == COUNT:
                values = counts[0].astype(np.float32)[codes]
            elif folds is None:
                values = self._targets(counts, total.rows, total.clicks)[codes]
            else:
                targets_by_fold = [
                    self._targets(
                        counts - self._counts(str(fold), keys, texts),
                        total.rows - self._totals[str(fold)].rows,
                        total.clicks - self._totals[str(fold)].clicks,
                    )
                    for fold in range(FOLDS)
                ]
                values = np.stack(targets_by_fold)[folds, codes]
            outputs[f"{self._column}_{kind}"] = values
        return outputs

    def encode_staged(self, column: StagedColumn, folds: Array | None) -> dict[str, Array]:
        """Returns the added columns of a staged column, whose codes must be in host memory."""
        return self.encode(column.keys, column.texts, column.unpacked_codes(), folds)

    def _counts(self, name: str, keys: Array, texts: ArrowArray | None) -> Array:
        """Returns the rows and the clicks of each value, and then those of the missing cells."""
        missing = self._totals[name].missing_rows, self._totals[name].missing_clicks
        return np.column_stack([counts_of(self._indexes[name], keys, texts), missing])

    def _targets(self, counts: Array, all_rows: int, all_clicks: int) -> Array:
        rows, clicks = counts
        click_rate = all_clicks / max(1, all_rows)
        smoothing = self._additions.smoothing
        targets = np.full(len(rows), click_rate)
        np.divide(clicks + smoothing * click_rate, rows + smoothing, out=targets, where=rows > 0)
        return targets.astype(np.float32)
