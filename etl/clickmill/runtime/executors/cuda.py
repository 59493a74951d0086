"""This executor starts a Dask-CUDA cluster on this machine. It is the default with several GPUs."""

from contextlib import closing
from typing import TYPE_CHECKING

from clickmill.runtime.cuda_workers import CudaWorkerConfig, CudaWorkers
from clickmill.runtime.executors.local import LocalExecutor
from clickmill.runtime.monitor import FIRST_START_SECONDS

if TYPE_CHECKING:
    from distributed import Client


class CudaExecutor(LocalExecutor):
    """A local executor with one Dask-CUDA worker for each GPU."""

    def _start_cluster(self, slots: int) -> "Client":
        config = CudaWorkerConfig.for_job(self._settings, self._choice, slots)
        workers = self._stack.enter_context(closing(CudaWorkers(config, self._monitor.log)))
        self._monitor.worker_process = workers.process
        return workers.connect(FIRST_START_SECONDS)
