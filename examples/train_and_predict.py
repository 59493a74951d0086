"""Trains a click model on days 0 and 1, validates it on day 2, and scores a raw file with it.

Usage: python examples/train_and_predict.py WORKSPACE

Run pipeline.py on the same workspace first. This needs the `train` extra.
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq

import clickmill

workspace = Path(sys.argv[1])

trained = clickmill.train(base_dir=workspace, model="deepfm", valid_days="2", epochs=2)
print(f"Trained {trained.name}, version {trained.version}")
print(f"Validation AUC: {trained.auc:.4f}")

# `predict` takes raw rows, and encodes them with the model's own copy of the Transform.
predicted = clickmill.predict(
    workspace / "crit_orig" / "day_2",
    base_dir=workspace,
    model="deepfm",
    out=workspace / "scores.parquet",
)
scores = pq.read_table(predicted.path)["score"]
print(f"First scores: {[round(score, 4) for score in scores[:3].to_pylist()]}")
