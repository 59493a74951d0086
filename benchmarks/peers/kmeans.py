"""KMeans as scikit-learn, faiss and clickmill run it. Prints one line of JSON.

usage: kmeans.py fit {sklearn,faiss,clickmill} ROWS.npy START.npy ITERATIONS CENTRES_OUT.npy
       kmeans.py converge PARQUET_FOLDER K
"""

import json
import sys
import time

import numpy as np

DENSE = [f"I{n}" for n in range(1, 14)]
SEED = 100


def fit(library: str, rows_path: str, start_path: str, iterations: str, out: str) -> dict:
    rows, start, count = np.load(rows_path), np.load(start_path), int(iterations)
    if library == "faiss":
        import faiss

        # Without max_points_per_centroid, faiss would train on 256 rows for each centre.
        model = faiss.Kmeans(
            rows.shape[1], len(start), niter=count, max_points_per_centroid=2**31 - 1
        )
        began = time.perf_counter()
        model.train(rows, init_centroids=start)
        seconds, centres, done = time.perf_counter() - began, model.centroids, len(model.obj)
    else:
        if library == "sklearn":
            from sklearn.cluster import KMeans

            model = KMeans(len(start), init=start, n_init=1, max_iter=count, tol=0, copy_x=False)
        else:
            from clickmill import KMeans

            model = KMeans(len(start), init=start, max_iter=count, tol=0)
        began = time.perf_counter()
        model.fit(rows)
        seconds, centres, done = time.perf_counter() - began, model.cluster_centers_, model.n_iter_
    np.save(out, centres)
    return {"fit_seconds": seconds, "iterations": int(done)}


def converge(folder: str, k: str) -> dict:
    import polars as pl
    from sklearn.cluster import KMeans

    rows = pl.read_parquet(f"{folder}/*.parquet", columns=DENSE).to_numpy(order="c")
    model = KMeans(int(k), random_state=SEED, copy_x=False).fit(rows)
    return {"centers": model.cluster_centers_.tolist(), "iterations": int(model.n_iter_)}


if __name__ == "__main__":
    print(json.dumps({"fit": fit, "converge": converge}[sys.argv[1]](*sys.argv[2:])))
