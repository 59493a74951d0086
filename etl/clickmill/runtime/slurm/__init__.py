"""Dask inside a Slurm job: the batch script, and the roles that its ranks take."""
