"""This script runs KMeans with scikit-learn, faiss or clickmill, and prints one line of JSON.

usage: kmeans.py fit {sklearn,faiss,clickmill} ROWS.npy START.npy ITERATIONS CENTERS_OUT.npy
       kmeans.py converge PARQUET_FOLDER K
"""

import json
import sys
import time

import numpy as np

DENSE = [f"I{n}" for n in range(1, 14)]
SEED = 100


def fit_once(
    library: str, rows: np.ndarray, start: np.ndarray, count: int
) -> tuple[np.ndarray, int]:
    """Runs up to `count` iterations from `start`, and returns the centers and iteration count."""
    if library == "faiss":
        import faiss

        # Without max_points_per_centroid, faiss would train on 256 rows for each center.
        limits = {"min_points_per_centroid": 1, "max_points_per_centroid": 2**31 - 1}
        # With its default threshold of 0, faiss stops once its float32 inertia repeats, even while
        # rows still change cluster. No change is below -1, so it runs every iteration.
        limits["early_stop_threshold"] = -1
        model = faiss.Kmeans(rows.shape[1], len(start), niter=count, **limits)
        model.train(rows, init_centroids=start)
        return model.centroids, len(model.obj)
    if library == "sklearn":
        from sklearn.cluster import KMeans

        model = KMeans(len(start), init=start, n_init=1, max_iter=count, tol=0, copy_x=False)
    else:
        from clickmill import KMeans

        model = KMeans(len(start), init=start, max_iter=count, tol=0)
    return model.fit(rows).cluster_centers_, model.n_iter_


def fit(library: str, rows_path: str, start_path: str, iterations: str, out: str) -> dict:
    """Times one fit after a warm-up, saves its centers, and returns its time and iterations."""
    rows, start = np.load(rows_path), np.load(start_path)
    fit_once(library, rows[:5000].copy(), start, 1)  # This keeps imports out of the fit's time.
    began = time.perf_counter()
    centers, done = fit_once(library, rows, start, int(iterations))
    seconds = time.perf_counter() - began
    np.save(out, centers)
    return {"fit_seconds": seconds, "iterations": int(done)}


def converge(folder: str, k: str) -> dict:
    """Runs scikit-learn's KMeans to convergence, and returns its centers and iteration count."""
    import polars as pl
    from sklearn.cluster import KMeans

    rows = pl.read_parquet(f"{folder}/*.parquet", columns=DENSE).to_numpy(order="c")
    model = KMeans(int(k), random_state=SEED, copy_x=False).fit(rows)
    return {"centers": model.cluster_centers_.tolist(), "iterations": int(model.n_iter_)}


if __name__ == "__main__":
    print(json.dumps({"fit": fit, "converge": converge}[sys.argv[1]](*sys.argv[2:])))
