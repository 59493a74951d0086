"""Applies a fitted Transform to raw rows in memory, and clusters the result with KMeans.

Usage: python examples/transform_and_kmeans.py WORKSPACE

Run pipeline.py on the same workspace first. Nothing here starts Dask or writes a file.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import clickmill

DENSE = [f"I{number}" for number in range(1, 14)]
CATEGORICAL = [f"C{number}" for number in range(1, 27)]

workspace = Path(sys.argv[1])

# The hashes must be read as strings. Type inference would turn one without a letter into a number.
raw = pyarrow.csv.read_csv(
    workspace / "crit_orig" / "day_2",
    read_options=pyarrow.csv.ReadOptions(column_names=["label", *DENSE, *CATEGORICAL]),
    parse_options=pyarrow.csv.ParseOptions(delimiter="\t"),
    convert_options=pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(CATEGORICAL, pa.string()), strings_can_be_null=True
    ),
)

transform = clickmill.Transform.load(workspace / "transform")
prepared = transform.apply(raw)
print(f"First ids of C1: {prepared['C1'][:5].to_pylist()}")

model = clickmill.KMeans(6, random_state=0).fit(prepared.select(DENSE))
print(f"Cluster sizes: {np.bincount(model.labels_).tolist()}")
