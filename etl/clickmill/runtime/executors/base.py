"""This module defines the interface that every executor implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any

from clickmill.errors import ResourceError
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.progress import Stage
from clickmill.runtime.sizing import Capacity
from clickmill.runtime.tasks import Outcome, Task


class Executor(ABC):
    """A place where tasks run.

    Creating an executor must start no workers, because a job may turn out to have nothing to do.
    `Runtime` calls `start` once, before it hands over any work.
    """

    is_in_process = False
    """Whether the tasks run on threads of the calling process."""

    @abstractmethod
    def choose_backend(self) -> BackendChoice:
        """Returns the backend and the GPUs that tasks will use. The answer must never change."""

    @abstractmethod
    def capacity(self, part_rows: int | None) -> Capacity:
        """Returns how many tasks can run at once, and how much memory each may use.

        `part_rows` is the size of the largest part, if that is known. An executor that knows that
        such a part cannot fit raises ResourceError.
        """

    @abstractmethod
    def run(
        self, tasks: Sequence[Task[Outcome]], slots: int, stage: Stage
    ) -> Generator[tuple[int, Outcome, str], None, None]:
        """Runs about `slots` tasks at a time, and reports their progress to `stage`.

        Yields each task's index, its outcome and the name of its node, as the tasks finish. If a
        task fails, earlier tasks still finish, and the error of the earliest failed task is raised.
        """

    @abstractmethod
    def submit(
        self, function: Callable[..., Any], *arguments: Any, name: str, worker: str | None = None
    ) -> Any:
        """Starts a call and returns its future.

        An argument that is a future is replaced by its result before the function is called. `name`
        labels the call. If `worker` is an address, only that worker may run it.
        """

    @abstractmethod
    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Waits for futures from `submit`, and returns their values in order."""

    @abstractmethod
    def on_each_worker(
        self, function: Callable[..., Outcome], *arguments: Any
    ) -> dict[str, Outcome]:
        """Runs a call as a task on every worker, and returns the outcomes by worker address."""

    def query_workers(
        self, function: Callable[..., Outcome], *arguments: Any, timeout: float | None = None
    ) -> dict[str, Outcome]:
        """Runs a quick call on every worker, and returns the outcomes by worker address.

        An executor whose workers may be busy or lost overrides this, so that the call skips their
        queues, leaves out workers that fail, and gives up after `timeout` seconds.
        """
        return self.on_each_worker(function, *arguments)

    def fits(self, part_rows: int) -> bool:
        """Returns whether the workers have enough memory for parts of this many rows."""
        try:
            self.capacity(part_rows)
        except ResourceError:
            return False
        return True

    def spans_nodes(self) -> bool:
        """Returns whether any worker runs on a node other than this one."""
        return False

    def start(self, part_rows: int | None) -> None:  # noqa: B027
        """Starts the workers, sized for parts of `part_rows` rows. The default does nothing."""

    def close(self) -> None:  # noqa: B027
        """Stops whatever the executor started. It may be called without `start`."""
