"""Implements `clickmill graph build`, which stores a graph and partitions it.

- job.py has the steps of the command, in order.
- from_files.py and from_columns.py copy the nodes and the edges to Parquet files of one form.
- files.py recognizes a user's files, tables.py finds the roles of their columns, and features.py
  turns cells into features.
- numbering.py numbers and sorts those copies (copies.py) with DuckDB (database.py).
- partition.py divides the nodes into parts, and metis.py is the process that runs METIS.
"""
