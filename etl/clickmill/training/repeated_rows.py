"""Finds held-out rows that also stand among the training rows.

A model that learns rows by heart does ever better on those, and would be stopped too late.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from clickmill.arrays import Array
from clickmill.training.loader import Batch

MAX_SEARCHED_ROWS = 5_000_000
"""With more, a model sees each row too few times to learn it by heart."""


def unrepeated(holdout: Sequence[Batch], training: Iterable[Batch]) -> list[Array]:
    """For each batch, which rows to judge by. If every row is a repeat, that is all of them."""
    hashes = list(map(_hashes, holdout))
    known = np.unique(np.concatenate([*hashes, np.array([2**64 - 1], np.uint64)]))
    is_repeated = np.zeros(len(known), np.bool_)
    for found in map(_hashes, training):
        places = known.searchsorted(found)
        is_repeated[places[known[places] == found]] = True
    masks = [~is_repeated[known.searchsorted(each)] for each in hashes]
    return masks if any(mask.any() for mask in masks) else [~mask for mask in masks]


def _hashes(batch: Batch) -> Array:
    words = np.hstack([batch.dense.view(np.uint32), batch.sparse.view(np.uint32)])
    factors = np.random.SeedSequence(0).generate_state(words.shape[1], np.uint64)
    return np.asarray(words @ factors)
