"""This package scores model versions on the same labelled rows.

`evaluate`, `promote --if-better-on` and the gate of `train` all use it.

- day_rows.py says which rows of a day are compared, and which of them a model has learned from.
- sources.py decides where each day's rows are read from, and batches.py reads them.
- columns.py finds the columns of --group-by and --slice.
- scoring.py runs the tasks in tasks.py, whose files `clickmill.evaluation` turns into metrics.
- copies.py looks for training rows in days that have another name or form.
- gate.py decides whether a version is clearly worse than the live one.
"""
