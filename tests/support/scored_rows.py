"""These helpers write made-up scores as `evaluate` does, and compute metrics with scikit-learn."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import log_loss, roc_auc_score

from clickmill.evaluation.scored_rows import GROUP, LABEL, SLICE, ScoredRows, score_column


def write_scored(folder, labels, scores, groups=None, slices=None, files=1):
    """Returns `ScoredRows` for the labels and each model's scores. A group of -1 is missing."""
    columns = {LABEL: pa.array(labels.astype(np.uint8))}
    columns |= {score_column(index): each.astype(np.float32) for index, each in enumerate(scores)}
    if groups is not None:
        hashes = groups.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        columns[GROUP] = pa.array(hashes, mask=groups < 0)
    if slices is not None:
        columns[SLICE] = pa.array(slices, pa.string())
    table = pa.table(columns)
    paths = [folder / f"{index}.parquet" for index in range(files)]
    for path, rows in zip(paths, np.array_split(np.arange(len(table)), files), strict=True):
        pq.write_table(table.take(rows), path)
    return ScoredRows(paths, len(scores), folder)


def expected_metrics(labels, scores):
    """Returns the four metrics of float32 scores, with None for those that are undefined."""
    labels, scores = np.asarray(labels, int), np.asarray(scores, np.float32)
    has_both = 0 < labels.sum() < len(labels)
    loss = log_loss(labels, scores, labels=[0, 1])
    baseline = log_loss(labels, np.full(len(labels), labels.mean())) if has_both else None
    return {
        "auc": roc_auc_score(labels, scores) if has_both else None,
        "log_loss": loss,
        "normalized_entropy": loss / baseline if has_both else None,
        "calibration": scores.sum(dtype=float) / labels.sum() if labels.any() else None,
    }


def expected_group_aucs(labels, scores, groups):
    """Returns the rows and the AUC of each group that has both labels. A null is no group."""
    frame = pd.DataFrame({"label": np.asarray(labels, int), "score": scores, "group": groups})
    found = [
        (len(rows), roc_auc_score(rows["label"], rows["score"]))
        for _, rows in frame.groupby("group")
        if rows["label"].nunique() == 2
    ]
    return np.array(found).T
