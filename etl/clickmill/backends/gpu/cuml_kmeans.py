"""Lloyd iterations by cuML, across all GPUs of a Dask cluster."""

from typing import Any

import cupy
import numpy as np
from cuml.dask.cluster import KMeans

from clickmill.arrays import Array

TOLERANCE = 1e-9
"""cuML also stops once the inertia falls by less than this share, which is not our rule."""


def blank_table() -> Any:
    """Tells Dask what the chunks of an array are. It also starts CUDA in this process."""
    return cupy.zeros((1, 1), np.float32)[:0, :0]


def estimator(client: Any, centers: Array, iterations: int) -> Any:
    return KMeans(
        client=client,
        n_clusters=len(centers),
        init=centers.astype(np.float32),
        n_init=1,  # "auto" would run the same start ten times.
        max_iter=iterations,
        tol=TOLERANCE,
        random_state=0,
    )


def iterate(client: Any, table: Any, centers: Array, iterations: int) -> tuple[Array, int]:
    """The centers after at most so many iterations, and how many it took."""
    with client.as_current():  # Parts of cuML ask Dask for the default client.
        model = estimator(client, centers, iterations).fit(table)
        return cupy.asnumpy(model.cluster_centers_), int(model.n_iter_)
