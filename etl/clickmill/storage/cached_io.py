"""Defines a cached property for values that take a file or network read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class cached_io(Generic[Value]):  # noqa: N801
    """A `functools.cached_property` that lets threads read different objects at the same time.

    In Python 3.11, the standard one holds a single lock for all instances of a class.
    """

    def __init__(self, read: Callable[[Any], Value]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._read(instance)
        instance.__dict__[self._read.__name__] = value  # Later look-ups find this first.
        return value
