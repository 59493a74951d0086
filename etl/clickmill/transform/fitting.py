"""Fits one column to its counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.counts.runs import column_counts, map_runs, map_seen_runs
from clickmill.transform.keys import KeyMapper
from clickmill.transform.rules import Categorical, Dense
from clickmill.transform.steps import Learned, fit_steps
from clickmill.transform.vocabulary import Vocabulary, build_vocabulary, vocabulary_files


@dataclass(frozen=True)
class ColumnFit:
    column: str
    dense: Dense | None
    categorical: Categorical | None
    counts: Sequence[Path]
    starts: Sequence[int]
    """For each of those files, the fitted rows that come before its day."""
    nulls: int
    first_null: int | None
    folder: Path
    scratch: Path

    @property
    def paths(self) -> tuple[Path, Path]:
        table, look_up = vocabulary_files(self.column)
        return self.folder / table, self.folder / look_up

    def run(self) -> tuple[Learned, Vocabulary | None]:
        learned: Learned = {}
        if self.dense:
            ranges = partial(column_counts, self.counts, self.column)
            learned = fit_steps(self.dense.steps, ranges, self.nulls, self.scratch)
        if not self.categorical or not self.categorical.has_vocabulary:
            return learned, None
        key_mapper, names = KeyMapper(self.categorical, self.dense, learned), [self.column]
        if self.categorical.order == "first-seen":
            seen = map_seen_runs(self.counts, self.starts, names)[self.column]
            counts = key_mapper.counts(seen, self.nulls, self.first_null, self.scratch)
        else:
            runs = map_runs(self.counts, names)[self.column]
            counts = key_mapper.counts(runs, self.nulls, None, self.scratch)
        nulls = self.nulls if key_mapper.missing_key is None else 0
        return learned, build_vocabulary(counts, nulls, key_mapper, self.paths, self.scratch)
