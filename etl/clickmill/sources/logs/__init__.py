"""This package reads users' own logs, whose columns a schema file describes.

A row passes through these files in order:

- formats/ reads delimited text, JSON lines or Parquet into Arrow tables of raw cells.
- rows.py directs the rest. It joins the side tables (joins.py), and runs the SQL (sql.py).
- cells.py finds each column's distinct cells. numbers.py, times.py and categories.py convert only
  those, and bad_rows.py collects the ones that cannot be converted.

A schema is parsed by schema_file.py or guessed by inference/. binding.py then compares it with the
first rows of the log, which sampling.py reads.
"""
