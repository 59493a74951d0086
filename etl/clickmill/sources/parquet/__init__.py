"""This package checks and converts the columns of raw Parquet files, for `readers.parquet`.

`names` and `partition_columns` find the column of each role. `fast_path` decides whether a backend
can decode the pages itself. Otherwise `slow_path` reads them with pyarrow, and `columns` converts
them to keys.
"""
