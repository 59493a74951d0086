"""This package turns several models' scores of the same rows into metrics with intervals.

It knows nothing of models or workspaces, and its memory does not grow with the rows.

- scored_rows.py reads the files of scores.
- sorted_scores.py sorts a model's scores on disk, which gives every row its exact rank.
- row_metrics.py computes AUC, log loss, normalized entropy and calibration, overall or by slice.
- slices.py chooses the slices, and group_auc.py computes the AUC within groups.
- estimates.py turns values and their covariances into intervals, also for differences and means.
"""
