"""This module selects the executor that suits a job's settings."""

from clickmill.runtime.backend_choice import choose_locally
from clickmill.runtime.executors.base import Executor
from clickmill.runtime.executors.cuda import CudaExecutor
from clickmill.runtime.executors.external import ExternalExecutor
from clickmill.runtime.executors.in_process import InProcessExecutor
from clickmill.runtime.executors.local import LocalExecutor
from clickmill.runtime.executors.slurm import SlurmExecutor, is_slurm_client
from clickmill.runtime.monitor import Monitor
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import RuntimeSettings

# Threads take turns at running Python code, which is about a tenth of the work of `prepare`. So a
# large job on many cores ends sooner in processes, although those take a second or two to start.
MAX_BUSY_THREADS = 4
MAX_ROWS_ON_MANY_THREADS = 20_000_000


def outgrows_threads(slots: int, rows: float) -> bool:
    """Returns whether a stage of this many rows is worth starting worker processes for."""
    return slots > MAX_BUSY_THREADS and rows > MAX_ROWS_ON_MANY_THREADS


def select_executor(settings: RuntimeSettings, monitor: Monitor, progress: Progress) -> Executor:
    """Returns the executor for these settings. This may probe the GPUs, but starts no workers."""
    if settings.client is not None and is_slurm_client(settings.client):
        return SlurmExecutor(settings, monitor, progress)
    if not settings.is_local:
        return ExternalExecutor(settings, monitor, progress)
    choice = choose_locally(settings, allow_in_process=True)
    uses_cpu_threads = not (choice.gpus or settings.workers or settings.needs_processes)
    if uses_cpu_threads or choice.in_process_gpu is not None:
        return InProcessExecutor(settings, choice, monitor)
    if "Dask-CUDA" in choice.libraries:
        return CudaExecutor(settings, choice, monitor, progress)
    return LocalExecutor(settings, choice, monitor, progress)
