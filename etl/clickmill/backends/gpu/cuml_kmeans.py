"""This module runs Lloyd iterations with cuML, across all GPUs of a Dask cluster."""

from typing import Any

import cupy
import numpy as np
from cuml.dask.cluster import KMeans

from clickmill.arrays import Array

TOLERANCE = 1e-9
"""cuML also stops once the inertia falls by less than this fraction.

That is not clickmill's rule for convergence, so the value is tiny.
"""


def blank_table() -> Any:
    """Returns an empty CuPy array, which tells Dask the type of an array's chunks (its `meta`).

    Calling it also initializes CUDA in this process.
    """
    return cupy.zeros((1, 1), np.float32)[:0, :0]


def estimator(client: Any, centers: Array, max_iter: int) -> Any:
    """Returns an unfitted cuML KMeans that starts from these centers."""
    return KMeans(
        client=client,
        n_clusters=len(centers),
        init=centers.astype(np.float32),
        n_init=1,  # "auto" would run the same start ten times.
        max_iter=max_iter,
        tol=TOLERANCE,
        random_state=0,
    )


def iterate(client: Any, table: Any, centers: Array, max_iter: int) -> tuple[Array, int]:
    """Runs up to `max_iter` iterations, and returns the centers and the number that ran."""
    with client.as_current():  # Parts of cuML ask Dask for the default client.
        model = estimator(client, centers, max_iter).fit(table)
        return cupy.asnumpy(model.cluster_centers_), int(model.n_iter_)
