"""Decides who runs the iterations of `cluster`: cuML, or our own kernels."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from clickmill.arrays import Array
from clickmill.backends import GPU
from clickmill.backends.gpu.environment import VISIBLE_DEVICES
from clickmill.clustering.lloyd import Solver
from clickmill.errors import ResourceError, UsageError
from clickmill.jobs.cluster import tasks
from clickmill.jobs.cluster.options import ClusterOptions
from clickmill.jobs.session import Session
from clickmill.runtime.backend_choice import BackendChoice, find_local_gpus
from clickmill.runtime.dask_arrays import array_from_futures
from clickmill.units import format_bytes

CUML_SHARE = 0.45
"""cuML may take this share of the GPUs' memory. Our own passes hold about as much."""
CUML_BYTES_PER_ROW = 32
"""Beside the rows: a label, a weight, a norm and a nearest center. An estimate, with a margin."""


def cuml_obstacle(
    choice: BackendChoice, rows: int, columns: int, limit: int | None = None
) -> str | None:
    needed = rows * (4 * columns + CUML_BYTES_PER_ROW)
    memory = min(gpu.memory_bytes for gpu in choice.gpus)
    room = CUML_SHARE * len(choice.gpus) * min(memory, limit or memory)
    if "cuML" not in choice.libraries:
        return "cuML is not installed, with its extra `dask`, for every worker"
    if needed > room:
        return (
            f"cuML would need {format_bytes(needed)} for the rows, and the GPUs have room for "
            f"{format_bytes(room)}"
        )
    return None


def takes_cuml(session: Session[ClusterOptions], rows: int, columns: int, fits: int) -> bool:
    """cuML runs only on request, since it needs a Dask cluster and a second copy of the rows."""
    if session.options.solver != "cuml":
        return False
    choice, limit = session.runtime.backend_choice, session.options.device_memory_limit
    if choice.backend != GPU:
        raise UsageError(
            "With --engine nvtabular, `run` leaves the GPUs to NVTabular.\n"
            "Run `clickmill cluster --solver cuml` now."
        )
    obstacle = cuml_obstacle(choice, rows, columns, limit)
    if not obstacle and fits > 1:
        obstacle = "several k share their passes, which cuML cannot do"
    if not obstacle and not session.runtime.is_local and "cuML" not in find_local_gpus().libraries:
        obstacle = "cuML needs a GPU on the client's machine too"
    if obstacle:
        raise ResourceError(f"--solver cuml was asked for, and {obstacle}.\nUse --solver native.")
    return True


def cuml_solver(session: Session, shards: Sequence[Any], sizes: list[int], columns: int) -> Solver:
    runtime = session.runtime
    runtime.confine_nccl()
    with _showing_only(runtime.backend_choice.gpus[0].id) if runtime.is_local else nullcontext():
        from clickmill.backends.gpu import cuml_kmeans

        blank = cuml_kmeans.blank_table()
    chunks = [runtime.submit(tasks.device_table, shard) for shard in shards]
    table = array_from_futures(chunks, sizes, columns, blank)

    def solve(centers: Array, iterations: int) -> tuple[Array, int]:
        call = partial(cuml_kmeans.iterate, runtime.client, table, centers, iterations)
        try:
            return runtime.wait_for(call)
        except Exception as error:  # Its own, NCCL's and Dask's are of many kinds.
            what = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ResourceError(
                f"cuML did not finish its iterations: {what}\n"
                "--solver native goes on from the last checkpoint, without cuML."
            ) from None

    return solve


@contextmanager
def _showing_only(gpu: str) -> Iterator[None]:
    """cuML brings each fitted model to the client, so CUDA must start there on a GPU of ours."""
    before, os.environ[VISIBLE_DEVICES] = os.environ.get(VISIBLE_DEVICES), gpu
    try:
        yield
    finally:
        del os.environ[VISIBLE_DEVICES]
        os.environ.update({} if before is None else {VISIBLE_DEVICES: before})
