"""Tells rows that were copied from rows that are equal by chance.

Equal rows occur by chance where the columns have few values. The number of such matches for a row
roughly follows a Poisson distribution, in which exactly one match has a probability of at most 1/e,
whatever the mean. So if the fraction of a day's rows that have exactly one match in other days is
far above 1/e, the day was copied.
"""

import math

import numpy as np

from clickmill.arrays import Array
from clickmill.prepared.table import PreparedRows
from clickmill.schema import Column

SAMPLE_SIZE = 2000
"""At most this many rows are sampled from a day."""
MAX_FRACTION_BY_CHANCE = 0.5
"""A day is never taken for a copy unless more than this fraction of its sample matches."""
NOISE_DEVIATIONS = 4
"""The matching fraction must also exceed 1/e by this many standard deviations."""
MAX_BERNOULLI_VARIANCE = 0.25


def compared_columns(prepared: PreparedRows) -> list[Column]:
    """Returns the label and the scalar features. An added target differs even between copies."""
    schema = prepared.fit.schema
    names = {schema.label, *schema.features}
    return [column for column in prepared.columns if column.name in names and column.is_word]


def hash_words(words: Array) -> Array:
    """Returns each row's hash: the dot product of its 32-bit words and fixed factors."""
    factors = np.random.SeedSequence(0).generate_state(words.shape[1], np.uint64)
    hashes = np.zeros(len(words), np.uint64)
    for column, factor in zip(words.T, factors, strict=True):
        hashes += column * factor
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
