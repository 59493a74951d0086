"""DBSCAN's core points and their groups, by cuML on one GPU."""

from typing import Any

import numpy as np
from cuml.cluster import DBSCAN

from clickmill.arrays import Array

BATCH_SHARE = 0.25
"""This share of the memory limit is for distances. Left alone, cuML misses RMM's pool."""


def estimator(eps: float, min_samples: int, memory_bytes: int) -> Any:
    batch = max(1, int(BATCH_SHARE * memory_bytes / 1e6))
    return DBSCAN(eps=eps, min_samples=min_samples, max_mbytes_per_batch=batch, output_type="numpy")


def group(memory_bytes: int, rows: Array, weights: Array, eps: float, min_samples: int) -> Array:
    """Distances are in float64, as on the CPU. cuML takes eps as a float32, so it must be one."""
    model = estimator(eps, min_samples, memory_bytes)
    model.fit(np.asarray(rows, np.float64), sample_weight=weights.astype(np.float64))
    groups, cores = np.full(len(rows), -1, np.int32), model.core_sample_indices_
    groups[cores] = model.labels_[cores]
    return groups
