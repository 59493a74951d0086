"""This package runs clickmill inside a Slurm job.

`batch`, `containers` and `submitting` write and submit the batch script. Within the job, every
Slurm task is a rank: `rank_info` says which one, and `roles` starts its part of the Dask cluster.
The ranks find each other through the directory in `rendezvous`.
"""
