"""Implements `clickmill predict`, which scores files with a model and writes one file.

- job.py has the steps of the command, in order.
- steps.py divides the inputs into tasks, each of which writes one chunk of the scores.
- origins.py finds the raw values of files that another transform than the model's has prepared.
- tasks.py holds what the workers run.

What it shares with `assign` is in `jobs/row_output/`.
"""
