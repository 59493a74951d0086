"""This module holds the configuration of every Dask scheduler and worker that clickmill starts."""

from typing import Any

LOOPBACK = "127.0.0.1"
WITHOUT_HTTP = "clickmill.runtime.without_http"
"""The preload module that closes the HTTP port of a scheduler or a worker."""

DASK_ENVIRONMENT = {
    # One task runs on each core, so libraries must not start threads of their own.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_LOGGING__DISTRIBUTED": "warning",
}
"""The environment variables of every Dask process."""

FORKED_WORKER_ENVIRONMENT = DASK_ENVIRONMENT | {
    # A single heap keeps freed memory for the next task, because each fresh page costs a fault.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 23),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 25),
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
}
"""The environment variables of the supervisor and the workers that it forks."""

SCHEDULER_OPTIONS: dict[str, Any] = {
    "dashboard": False,
    "dashboard_address": f"{LOOPBACK}:0",
    "preload": [WITHOUT_HTTP],
}
"""The keywords that leave a `Scheduler` without a dashboard or an HTTP port."""

CLUSTER_OPTIONS: dict[str, Any] = {
    "host": LOOPBACK,
    "protocol": "tls://",
    "scheduler_port": 0,
    "dashboard_address": None,
    "scheduler_kwargs": SCHEDULER_OPTIONS,
}
"""The keywords that `LocalCluster` and `LocalCUDACluster` have in common."""


def scheduler_config(folder: str) -> dict[str, Any]:
    """Returns Dask's configuration for a scheduler. `folder` must be closed to other users."""
    return {
        # A scheduler imports from a folder in this one. Any user could have made Dask's default.
        "temporary-directory": folder,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.profile.enabled": False,
        # A task that loses more workers than this is taken to be what kills them.
        "distributed.scheduler.allowed-failures": 6,
    }
