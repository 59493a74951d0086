"""This package reads the rows in crit_parquet/ for the jobs that come after `prepare`.

`table` lists the files, from the manifest entries that `days` finds. `row_matrix` loads a file into
memory. `splits` assigns rows to training, validation and test, and `permutation` provides the
random order for that and for shuffles.
"""
