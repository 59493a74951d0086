"""Decides what runs the work of `cluster`: clickmill's own kernels, cuML, or a caller's solver."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from clickmill.arrays import Array
from clickmill.backends import GPU
from clickmill.backends.gpu.environment import VISIBLE_DEVICES
from clickmill.clustering.lloyd import Solver
from clickmill.errors import ResourceError, UsageError
from clickmill.jobs.cluster import tasks
from clickmill.jobs.cluster.needs import CELL_BYTES
from clickmill.jobs.cluster.options import ClusterOptions, ClusterSettings
from clickmill.jobs.session import Session
from clickmill.runtime.backend_choice import BackendChoice, find_local_gpus
from clickmill.runtime.dask_arrays import array_from_futures
from clickmill.runtime.runtime import Runtime
from clickmill.transform.segments.space import ClusterSpace
from clickmill.units import format_bytes

CUML_SHARE = 0.45
"""cuML may take this fraction of the GPUs' memory. clickmill's own passes hold about as much."""
CUML_BYTES_PER_ROW = 32
"""A generous estimate of the label, weight, norm and nearest center that cuML adds to each row."""

SolverFactory = Callable[[Sequence[Any], list[int]], Solver]
"""A function that makes a solver, given the futures of the shards and their numbers of rows."""


def choose_solver(
    session: Session[ClusterOptions],
    settings: ClusterSettings,
    space: ClusterSpace,
    row_count: int,
    custom_solver: Solver | None,
) -> SolverFactory | None:
    """Returns what makes the solver of KMeans, or None if clickmill's own kernels do the work.

    This is decided before the rows are loaded, so that an impossible request fails at once. cuML
    runs only on request, since it needs a Dask cluster and a second copy of the rows.
    """
    if custom_solver:
        if settings.sweep:
            raise UsageError("An external solver can fit only one k at a time.")
        if space.categories:
            raise UsageError("An external solver cannot cluster by categories.")
        return lambda _shards, _sizes: partial(_run_monitored, session.runtime, custom_solver)
    if session.options.solver == "cuml":
        _check_cuml(session, settings, space, row_count)
        return partial(_cuml_solver, session.runtime, space.center_width)
    return None


def dbscan_uses_cuml(session: Session[ClusterOptions]) -> bool:
    """Returns whether cuML finds DBSCAN's core points, and records what is left to the CPU."""
    choice = session.runtime.backend_choice
    requested = session.options.solver
    if choice.backend == GPU and requested != "native" and "cuML" in choice.libraries:
        session.fall_back("cuML found DBSCAN's core points, and the CPU labelled the rows.")
        return True
    if requested == "cuml":
        raise ResourceError(
            "Cannot use --solver cuml: not every worker has cuML and a GPU.\nUse --solver native."
        )
    if choice.backend == GPU:
        reason = "--solver native was given" if requested == "native" else "cuML is not available"
        session.fall_back(f"The CPU ran DBSCAN, as {reason}.")
    return False


def cuml_obstacle(
    choice: BackendChoice, row_count: int, column_count: int, memory_limit: int | None = None
) -> str | None:
    """Returns why cuML cannot fit KMeans to a table of this size, or None if it can.

    `memory_limit` is the --device-memory-limit of each GPU, in bytes.
    """
    if "cuML" not in choice.libraries:
        return "cuML is not installed, with its extra `dask`, for every worker"
    needed_bytes = row_count * (CELL_BYTES * column_count + CUML_BYTES_PER_ROW)
    gpu_bytes = min(gpu.memory_bytes for gpu in choice.gpus)
    if memory_limit:
        gpu_bytes = min(gpu_bytes, memory_limit)
    available_bytes = CUML_SHARE * len(choice.gpus) * gpu_bytes
    if needed_bytes > available_bytes:
        return (
            f"cuML would need {format_bytes(needed_bytes)} for the rows, and the GPUs have room "
            f"for {format_bytes(available_bytes)}"
        )
    return None


def _check_cuml(
    session: Session[ClusterOptions], settings: ClusterSettings, space: ClusterSpace, row_count: int
) -> None:
    """Raises an error if cuML cannot run this KMeans fit."""
    choice = session.runtime.backend_choice
    if choice.backend != GPU:
        raise UsageError(
            "With --engine nvtabular, `run` leaves the GPUs to NVTabular.\n"
            "Run `clickmill cluster --solver cuml` now."
        )
    memory_limit = session.options.device_memory_limit
    obstacle = cuml_obstacle(choice, row_count, space.center_width, memory_limit)
    if space.categories:
        obstacle = "cuML cannot cluster by categories"
    if not obstacle and len(settings.all_k) > 1:
        obstacle = "cuML cannot fit several values of k in the same passes"
    if not obstacle and not session.runtime.is_local and "cuML" not in find_local_gpus().libraries:
        obstacle = "cuML needs a GPU on the client's machine too"
    if obstacle:
        raise ResourceError(f"Cannot use --solver cuml: {obstacle}.\nUse --solver native.")


def _cuml_solver(
    runtime: Runtime, column_count: int, shards: Sequence[Any], shard_sizes: list[int]
) -> Solver:
    """Copies the shards into a Dask array on the GPUs, and returns a solver that runs cuML."""
    runtime.confine_nccl()
    # cuML brings each fitted model to the client, so CUDA must start there on a GPU of this job.
    first_gpu = runtime.backend_choice.gpus[0].id
    with _only_visible_gpu(first_gpu) if runtime.is_local else nullcontext():
        from clickmill.backends.gpu import cuml_kmeans

        empty_table = cuml_kmeans.blank_table()
    chunks = [runtime.submit(tasks.device_table, shard) for shard in shards]
    table = array_from_futures(chunks, shard_sizes, column_count, empty_table)

    def solve(centers: Array, max_iter: int) -> tuple[Array, int]:
        iterate = partial(cuml_kmeans.iterate, runtime.client, table)
        try:
            return _run_monitored(runtime, iterate, centers, max_iter)
        except Exception as error:  # cuML, NCCL and Dask raise errors of many types.
            first_line = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ResourceError(
                f"cuML did not finish its iterations: {first_line}\n"
                "Use --solver native to resume from the last checkpoint without cuML."
            ) from None

    return solve


def _run_monitored(
    runtime: Runtime, solver: Solver, centers: Array, max_iter: int
) -> tuple[Array, int]:
    """Calls the solver in such a way that a stall ends the wait with an error."""
    return runtime.wait_for(partial(solver, centers, max_iter))


@contextmanager
def _only_visible_gpu(gpu_id: str) -> Iterator[None]:
    """Sets CUDA_VISIBLE_DEVICES to one GPU within the block."""
    previous = os.environ.get(VISIBLE_DEVICES)
    os.environ[VISIBLE_DEVICES] = gpu_id
    try:
        yield
    finally:
        if previous is None:
            del os.environ[VISIBLE_DEVICES]
        else:
            os.environ[VISIBLE_DEVICES] = previous
