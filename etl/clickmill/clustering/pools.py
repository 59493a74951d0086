"""Where the shards of a fit are held and worked on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol


class Pool(Protocol):
    """A future among the arguments, alone or in a list, arrives as its value."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any: ...

    def gather(self, futures: Sequence[Any]) -> list[Any]: ...


class ThreadPool:
    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        # Tasks start in order, so whatever one waits for is already running.
        return self._executor.submit(lambda: function(*map(_value, arguments)))

    def gather(self, futures: Sequence[Future[Any]]) -> list[Any]:
        return [future.result() for future in futures]


def _value(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_value(item) for item in argument]
    return argument.result() if isinstance(argument, Future) else argument
