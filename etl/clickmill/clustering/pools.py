"""Where the shards of a fit are held and worked on."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Pool(Protocol):
    """A future among the arguments, alone or in a list, arrives as its value."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any: ...

    def gather(self, futures: Sequence[Any]) -> list[Any]: ...
