"""This executor starts a Dask cluster on this machine. It serves --workers and large jobs."""

from contextlib import closing
from typing import TYPE_CHECKING

from clickmill.runtime import sizing
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.executors.dask_base import DaskExecutor
from clickmill.runtime.local_workers import acquire_local_workers
from clickmill.runtime.monitor import Monitor
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import RuntimeSettings

if TYPE_CHECKING:
    from distributed import Client


class LocalExecutor(DaskExecutor):
    """An executor with one single-threaded Dask worker for each slot.

    With GPUs but without Dask-CUDA, it has one multi-threaded worker for each GPU instead.
    """

    def __init__(
        self, settings: RuntimeSettings, choice: BackendChoice, monitor: Monitor, progress: Progress
    ) -> None:
        super().__init__(settings, monitor, progress)
        self._choice = choice
        self._client: Client | None = None
        self._started_capacity: sizing.Capacity | None = None

    @property
    def client(self) -> "Client":
        assert self._client is not None, "The executor has not been started."
        return self._client

    def choose_backend(self) -> BackendChoice:
        return self._choice

    def capacity(self, part_rows: int | None) -> sizing.Capacity:
        return sizing.machine_capacity(
            self._settings, self._choice, part_rows, self._started_capacity
        )

    def start(self, part_rows: int | None) -> None:
        capacity = self.capacity(part_rows)
        self._client = self._start_cluster(capacity.slots)
        self._started_capacity = capacity
        worker_count = len(self._choice.gpus) or capacity.slots
        self._monitor.wait_for_workers(self._client, worker_count, self._progress)

    def _start_cluster(self, slots: int) -> "Client":
        """Starts a cluster that runs `slots` tasks at once, and returns its client."""
        workers = self._stack.enter_context(closing(acquire_local_workers(self._settings.preload)))
        self._monitor.worker_process = workers.process
        gpu_ids = self._choice.gpu_ids or (None,) * slots
        return workers.connect(gpu_ids, slots // len(gpu_ids), self._monitor.log)
