"""Tells rows that were copied from rows that are equal by chance.

Equal rows occur by chance where the columns have few values. The number of such matches for a row
roughly follows a Poisson distribution, in which exactly one match has a probability of at most 1/e,
whatever the mean. So if the fraction of a day's rows that have exactly one match in other days is
far above 1/e, the day was copied.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.prepared.row_matrix import read_rows
from clickmill.prepared.table import PreparedRows
from clickmill.schema import Column

SAMPLE_SIZE = 2000
"""At most this many rows are sampled from a day."""
MAX_FRACTION_BY_CHANCE = 0.5
"""A day is never taken for a copy unless more than this fraction of its sample matches."""
NOISE_DEVIATIONS = 4
"""The matching fraction must also exceed 1/e by this many standard deviations."""
MAX_BERNOULLI_VARIANCE = 0.25


class _RareIds(NamedTuple):
    """The ids of a column that count as one, because they are rare in some prepared day."""

    first_bucket: int
    bucket_count: int
    first_newer: int
    """The first id that the oldest generation of the transform did not have."""

    def merge(self, ids: Array) -> Array:
        is_bucket = (ids >= self.first_bucket) & (ids < self.first_bucket + self.bucket_count)
        return np.where(is_bucket | (ids >= self.first_newer), np.uint32(self.first_bucket), ids)


@dataclass(frozen=True)
class RowHasher:
    """A hash of prepared rows, which is the same whichever generation prepared a row."""

    columns: Sequence[Column]
    """The label and the scalar features. An added target differs even between copies."""
    rare_ids: Mapping[str, _RareIds]

    @classmethod
    def of(cls, prepared: PreparedRows) -> "RowHasher":
        """Returns the hasher for these rows, and for any others that their transform encodes."""
        fit = prepared.fit
        names = {fit.schema.label, *fit.schema.features}
        columns = [column for column in prepared.columns if column.name in names and column.is_word]
        generations = set(prepared.earlier_generations.values())
        oldest = fit.generation(min(generations, key=fit.lineage.index, default=fit.fingerprint))
        rare_ids = {}
        for name, vocabulary in fit.categorical.items():
            rules, usable = fit.rules.categorical[name], oldest.usable_values(name)
            if usable < vocabulary.values:
                first_newer = rules.first_value_id + usable
                rare_ids[name] = _RareIds(rules.rare_id(usable), rules.rare_buckets, first_newer)
        return cls(columns, rare_ids)

    def hash_file(self, path: Path, selection: Array | slice = slice(None)) -> Array:
        """Returns the hashes of the selected rows of a prepared file."""
        return self.hash_words(read_rows(path, self.columns)[selection])

    def hash_words(self, words: Array) -> Array:
        """Returns each row's hash: the dot product of its 32-bit words and fixed factors."""
        factors = np.random.SeedSequence(0).generate_state(words.shape[1], np.uint64)
        by_index = {index: self.rare_ids.get(each.name) for index, each in enumerate(self.columns)}
        hashes = np.zeros(len(words), np.uint64)
        for index, (column, factor) in enumerate(zip(words.T, factors, strict=True)):
            rare_ids = by_index.get(index)  # A null bitmap may follow the columns.
            hashes += (rare_ids.merge(column) if rare_ids else column) * factor
        return hashes


def count_matches(hashes: Array, sample: Array) -> Array:
    """Returns how often each of the sampled hashes is among `hashes`."""
    hashes = np.sort(hashes)
    return np.asarray(hashes.searchsorted(sample, "right") - hashes.searchsorted(sample, "left"))


def copied_fraction(occurrences: Array) -> float:
    """Returns the fraction of the sampled rows that were copied, or 0 if chance explains them.

    `occurrences` has a row for each original day, and a column for each sampled row.
    """
    # The originals are tested together and also one by one, since they may repeat each other.
    candidates = [*occurrences, occurrences.sum(axis=0)]
    fraction = max(float(np.mean(counts == 1)) for counts in candidates)
    noise = NOISE_DEVIATIONS * math.sqrt(MAX_BERNOULLI_VARIANCE / occurrences.shape[1])
    return fraction if fraction > max(MAX_FRACTION_BY_CHANCE, 1 / math.e + noise) else 0
