"""This package holds the executors, each of which runs tasks in one kind of place.

`base.Executor` is the interface, and `selection.select_executor` picks one of these:

- `in_process` runs tasks on threads of this process, for a job on one GPU.
- `local` runs them on a Dask cluster that it starts on this machine.
- `cuda` runs them on a Dask-CUDA cluster that it starts on this machine.
- `external` runs them on the user's own Dask cluster.
- `slurm` runs them on the Dask cluster that the ranks of a Slurm job have formed.

The last four share `dask_base.DaskExecutor`.
"""
