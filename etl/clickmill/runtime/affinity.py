"""This Dask preload module keeps Dask-CUDA's workers on the cores that were allocated to the job.

Dask-CUDA moves each worker to the cores near its GPU, whether or not the job may use them. Under a
cpuset that fails with a warning. Under taskset or Slurm's task/affinity it takes other jobs' cores.
"""

import os
from contextlib import suppress
from typing import Any


def dask_setup(worker: Any) -> None:
    """Arranges for the worker to return to the allocated cores. Dask calls this at its start."""
    allocated = os.sched_getaffinity(0)

    async def restore_affinity() -> None:
        await worker  # Dask-CUDA's plugins have run once the worker has started.
        cores = os.sched_getaffinity(0) & allocated
        if not cores:  # None of the cores near the GPU belongs to the job.
            cores = allocated
        for thread_id in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread_id), cores)

    worker.loop.add_callback(restore_affinity)
