"""`predict` and `assign` both write one result for each input row, in input order.

- computation.py defines what such a command computes.
- raw_rows.py runs it on an input split, with log_rows.py for a user's own log.
- kept_columns.py reads the columns of --keep that Criteo's readers pass over.
- chunks.py runs the tasks, each of which writes a chunk, and files.py joins those into the output.
"""
