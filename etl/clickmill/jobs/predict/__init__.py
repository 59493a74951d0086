"""Implements `clickmill predict`, which scores files with a model and writes one Parquet file.

- job.py has the steps of the command, in order.
- steps.py divides the inputs into tasks, each of which writes one chunk of the scores.
- origins.py finds the raw values of files that another transform than the model's has prepared.
- tasks.py holds what the workers run.
- output.py checks that the output may be written, and joins the chunks into it.
"""
