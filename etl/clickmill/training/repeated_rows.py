"""This module finds holdout rows that also occur among the training rows.

A model that memorizes its training rows keeps improving on those, so early stopping would end it
too late if they were counted.
"""

from collections.abc import Iterable

import numpy as np

from clickmill.arrays import Array
from clickmill.training.loader import (
    CHUNK_ROWS,
    ArrayBatch,
    EpochPartition,
    host_batches,
    window_divisor,
)
from clickmill.training.plan import TrainingPlan

MAX_SEARCHED_ROWS = 5_000_000
"""With more training rows than this, a model sees each one too few times to memorize it."""
_MAX_HASH = np.array([2**64 - 1], np.uint64)


def holdout_masks(plan: TrainingPlan, holdout: Iterable[ArrayBatch]) -> list[Array] | None:
    """Returns a mask of the rows that count in each batch of the holdout, or None if all do."""
    if not plan.stops_early or plan.training.row_count > MAX_SEARCHED_ROWS:
        return None
    inputs = plan.shape.inputs
    chunk_rows = CHUNK_ROWS // window_divisor(inputs)
    return unseen_row_masks(
        holdout, host_batches(plan.training, inputs, chunk_rows, EpochPartition())
    )


def unseen_row_masks(holdout: Iterable[ArrayBatch], training: Iterable[ArrayBatch]) -> list[Array]:
    """Returns a mask for each holdout batch, which is True for the rows that training lacks.

    Rows are compared by their features, not their labels. If every holdout row occurs in training,
    the masks are all True instead, so that there is still something to evaluate.
    """
    batch_hashes = [_row_hashes(batch) for batch in holdout]
    # Adding the largest hash keeps every result of `searchsorted` inside the array.
    holdout_hashes = np.unique(np.concatenate([*batch_hashes, _MAX_HASH]))
    is_in_training = np.zeros(len(holdout_hashes), np.bool_)
    for batch in training:
        training_hashes = _row_hashes(batch)
        positions = holdout_hashes.searchsorted(training_hashes)
        is_match = holdout_hashes[positions] == training_hashes
        is_in_training[positions[is_match]] = True
    masks = [~is_in_training[holdout_hashes.searchsorted(hashes)] for hashes in batch_hashes]
    if any(mask.any() for mask in masks):
        return masks
    return [np.ones_like(mask) for mask in masks]


def _row_hashes(batch: ArrayBatch) -> Array:
    """Returns a 64-bit hash of each row's features: their dot product with fixed random factors."""
    words = np.hstack([batch.dense.view(np.uint32), batch.sparse.view(np.uint32)])
    factors = np.random.SeedSequence(0).generate_state(words.shape[1], np.uint64)
    return np.asarray(words @ factors)
