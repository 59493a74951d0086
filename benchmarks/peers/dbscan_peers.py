"""This baseline runs DBSCAN with scikit-learn or the `dbscan` package, on all cores.

It clusters the dense columns of prepared rows, and saves each row's cluster label.

usage: dbscan_peers.py {sklearn,dbscan} PARQUET_FOLDER EPS MIN_SAMPLES LABELS_OUT.npy
"""

import sys

import numpy as np
import polars as pl

library, folder, eps, min_samples, out = sys.argv[1:]
columns = [f"I{n}" for n in range(1, 14)]
rows = pl.read_parquet(f"{folder}/*.parquet", columns=columns).to_numpy(order="c").astype(float)
if library == "sklearn":
    from sklearn.cluster import DBSCAN

    labels = DBSCAN(float(eps), min_samples=int(min_samples), n_jobs=-1).fit_predict(rows)
else:
    from dbscan import DBSCAN

    labels, _ = DBSCAN(rows, eps=float(eps), min_samples=int(min_samples))
np.save(out, labels)
