"""A preload for Dask-CUDA's workers, which keeps them on the cores that the job was granted.

Dask-CUDA moves each worker to the cores near its GPU, granted or not. Under a cpuset that fails
with a warning, and under taskset or Slurm's task/affinity it takes the cores of other jobs.
"""

import os
from typing import Any


def dask_setup(worker: Any) -> None:
    granted = os.sched_getaffinity(0)

    async def return_to_granted() -> None:
        await worker  # Its plugins have run once it has started.
        cores = os.sched_getaffinity(0) & granted or granted
        for thread in os.listdir("/proc/self/task"):
            try:
                os.sched_setaffinity(int(thread), cores)
            except ProcessLookupError:
                continue

    worker.loop.add_callback(return_to_granted)
