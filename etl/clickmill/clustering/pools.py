"""This module defines what a KMeans fit needs from the threads or workers that hold its shards."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Pool(Protocol):
    """An executor that runs tasks and keeps their results, as a Dask client does."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Schedules a call, and returns its future.

        A future among the arguments, alone or in a list, reaches the function as its result.
        """

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Waits for the futures, and returns their results in the same order."""
