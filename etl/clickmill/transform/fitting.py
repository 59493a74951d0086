"""This module fits one column's rules to its counts. It reads no rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.arrays import Counts
from clickmill.counts.runs import column_counts, map_runs, map_seen_runs
from clickmill.transform.keys import KeyMapper
from clickmill.transform.rules import Categorical, Dense
from clickmill.transform.steps import Learned, fit_steps
from clickmill.transform.text_vocabulary import build_text_vocabulary
from clickmill.transform.vocabulary import Vocabulary, build_vocabulary, vocabulary_files


@dataclass(frozen=True)
class ColumnFit:
    """Everything that a task needs to fit one column.

    A dense column of the type "category" has both `dense` and `categorical` rules.
    """

    column: str
    dense: Dense | None
    categorical: Categorical | None
    counts: Sequence[Path]
    """The files that hold the counts of the rows to fit on."""
    row_offsets: Sequence[int]
    """For each of those files, the number of fitted rows that come before its day."""
    nulls: int
    """The number of missing cells among the fitted rows."""
    first_null: int | None
    """The row index of the first missing cell, if it is known. Only first-seen order needs it."""
    folder: Path
    """The folder that the transform is written to."""
    scratch: Path
    """A folder for temporary files."""
    has_texts: bool = False
    """Whether the vocabulary's values are texts."""
    sharing_columns: Sequence[str] = ()
    """The other columns that use this one's vocabulary, and whose counts therefore add to it."""

    @property
    def paths(self) -> tuple[Path, Path]:
        """Returns the paths of the column's vocabulary table and of its look-up file."""
        files = vocabulary_files(self.column, has_texts=self.has_texts)
        return self.folder / files.table, self.folder / files.look_up

    def run(self) -> tuple[Learned, Vocabulary | None]:
        """Returns what the dense steps learned, and the summary of the vocabulary if there is one.

        It also writes the files of that vocabulary.
        """
        learned: Learned = {}
        if self.dense:
            read_counts = partial(column_counts, self.counts, self.column)
            learned = fit_steps(self.dense.steps, read_counts, self.nulls, self.scratch)
        if not self.categorical or not self.categorical.has_vocabulary:
            return learned, None
        return learned, self.write_vocabulary(self.mapped_counts(learned), learned)

    def write_vocabulary(self, counts: Iterable[Counts], learned: Learned) -> Vocabulary:
        """Writes the vocabulary of these counts of mapped keys, and returns its summary."""
        key_mapper = self._key_mapper(learned)
        # If missing cells count as a key, they are among the counts already.
        missing_rows = self.nulls if key_mapper.missing_key is None else 0
        if self.has_texts:
            rules = key_mapper.rules
            return build_text_vocabulary(counts, missing_rows, rules, self.paths, self.scratch)
        return build_vocabulary(counts, missing_rows, key_mapper, self.paths, self.scratch)

    def mapped_counts(self, learned: Learned) -> Iterator[Counts]:
        """Returns the counts of the mapped keys, with their first rows if the order needs them."""
        key_mapper = self._key_mapper(learned)
        if key_mapper.rules.order == "first-seen":
            seen_runs = map_seen_runs(self.counts, self.row_offsets, [self.column])[self.column]
            return key_mapper.map_counts(seen_runs, self.nulls, self.first_null, self.scratch)
        runs_by_column = map_runs(self.counts, [self.column, *self.sharing_columns])
        runs = [run for column_runs in runs_by_column.values() for run in column_runs]
        return key_mapper.map_counts(runs, self.nulls, None, self.scratch)

    def _key_mapper(self, learned: Learned) -> KeyMapper:
        assert self.categorical
        return KeyMapper(self.categorical, self.dense, learned)
