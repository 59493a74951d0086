"""This module gives new values ids at the end of a vocabulary, and keeps all its earlier ids.

The new values are chosen and numbered as in a fit, from the counts of the new rows alone. They are
then appended to the vocabulary table and merged into the look-up file, neither of which is sorted
again.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Counts, SeenCounts
from clickmill.counts.runs import select_counts
from clickmill.storage.files import FileFingerprint
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.look_up import LookUp, merge_look_ups
from clickmill.transform.metadata import GROWN_FORMAT, Growth, TransformMetadata
from clickmill.transform.rules import Rules
from clickmill.transform.text_vocabulary import NO_ID, TextLookUp, merge_text_look_ups
from clickmill.transform.vocabulary import append_table


@dataclass(frozen=True)
class ColumnGrowth:
    """Everything that a task needs to grow one vocabulary."""

    fit: ColumnFit
    """The column's rules, the counts of the new rows, and the folder of the grown transform."""
    parent_folder: Path
    """The folder of the transform that grows."""
    value_count: int
    """The number of values that the vocabulary has so far."""

    def run(self) -> int:
        """Returns the number of new values. If there are any, it writes the vocabulary's files."""
        fit = self.fit
        assert fit.categorical
        # With this first id, the earlier values count as reserved ids towards `max_vocab`.
        first_id = fit.categorical.first_value_id + self.value_count
        if 0 < fit.categorical.max_vocab <= first_id:
            return 0
        rules = msgspec.structs.replace(fit.categorical, first_id=first_id)
        old_table, old_look_up = replace(fit, folder=self.parent_folder).paths
        table, look_up = fit.paths

        fit.scratch.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=fit.scratch))
        try:
            addition = replace(fit, categorical=rules, folder=folder)
            added = addition.write_vocabulary(self._new_counts(old_look_up), {}).values
            if not added:
                return 0
            new_table, new_look_up = addition.paths
            append_table(old_table, new_table, table)
            if fit.has_texts:
                merge_text_look_ups(old_look_up, new_look_up, look_up)
            else:
                old = LookUp.open(old_look_up, self.value_count)
                merge_look_ups(old, LookUp.open(new_look_up, added), look_up)
            return added
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _new_counts(self, look_up_path: Path) -> Iterator[Counts]:
        """Yields the counts of the values that are frequent enough and have no id yet."""
        assert self.fit.categorical
        min_count = self.fit.categorical.min_count
        if self.fit.has_texts:
            texts = TextLookUp(look_up_path)
            for counts in self.fit.mapped_counts({}):
                frequent = select_counts(counts, counts.rows >= min_count)
                ids = texts.find_ids(frequent.keys, frequent.texts, NO_ID)
                yield select_counts(frequent, ids == NO_ID)
        else:
            keys = LookUp.open(look_up_path, self.value_count)
            for counts in self.fit.mapped_counts({}):
                indices = np.flatnonzero(counts.rows >= min_count)
                indices = indices[keys.find_ids(counts.keys[indices], NO_ID) == NO_ID]
                new = counts[indices]
                if isinstance(counts, SeenCounts):
                    new = SeenCounts(new.keys, new.rows, new.clicks, counts.first_rows[indices])
                yield new


def growing_columns(rules: Rules) -> list[str]:
    """Returns the columns whose vocabularies grow. Those of numbers are normalization, and stay."""
    return [name for name in rules.with_vocabulary if name not in rules.dense]


def columns_without_room(rules: Rules) -> list[str]:
    """Returns the columns that cannot grow, because their rare id follows their last value's."""
    return [name for name in growing_columns(rules) if rules.categorical[name].rare == "last"]


def grown_metadata(
    parent: TransformMetadata,
    days: Sequence[str],
    added: Mapping[str, int],
    files: Mapping[str, FileFingerprint],
) -> TransformMetadata:
    """Returns the metadata of `parent` after it has grown on these days.

    `added` has the number of new values in each vocabulary, and `files` the files that changed.
    """
    added = {name: count for name, count in added.items() if count}
    known_days = set(parent.fit_days)
    new_days = [day for day in days if day not in known_days]
    if not added and not new_days:
        return parent
    vocabularies = {}
    for name, vocabulary in parent.categorical.items():
        values = vocabulary.values + added.get(parent.schema.vocabulary_of(name), 0)
        ids = parent.rules.categorical[name].id_count(values)
        vocabularies[name] = replace(vocabulary, values=values, ids=ids)
    return replace(
        parent,
        format=GROWN_FORMAT,
        fit_days=[*parent.fit_days, *new_days],
        categorical=vocabularies,
        files={**parent.files, **files},
        growths=[*(parent.growths or []), Growth(parent.fingerprint, list(days), added)],
    )
