"""This module finds and groups DBSCAN's core points with cuML, on one GPU."""

from typing import Any

import numpy as np
from cuml.cluster import DBSCAN

from clickmill.arrays import Array

BATCH_MEMORY_FRACTION = 0.25
"""cuML may use this fraction of the memory limit for a batch of pairwise distances.

Its own estimate of the free memory overlooks RMM's pool.
"""


def estimator(eps: float, min_samples: int, memory_bytes: int) -> Any:
    """Returns an unfitted cuML DBSCAN whose batches suit a memory limit of `memory_bytes`."""
    batch_mb = max(1, int(BATCH_MEMORY_FRACTION * memory_bytes / 1e6))
    return DBSCAN(
        eps=eps, min_samples=min_samples, max_mbytes_per_batch=batch_mb, output_type="numpy"
    )


def group(memory_bytes: int, rows: Array, weights: Array, eps: float, min_samples: int) -> Array:
    """Returns each core point's group, and -1 for every other row.

    Distances are in float64, as on the CPU. cuML rounds `eps` to float32, so the caller must pass
    a value that float32 holds exactly.
    """
    model = estimator(eps, min_samples, memory_bytes)
    model.fit(np.asarray(rows, np.float64), sample_weight=weights.astype(np.float64))
    groups = np.full(len(rows), -1, np.int32)
    cores = model.core_sample_indices_
    groups[cores] = model.labels_[cores]
    return groups
