"""Lets both backends compile one source."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def compiled(module: ModuleType, decorator: Callable[[Any], Any]) -> dict[str, Any]:
    """Decorated copies of the module's functions, which call each other rather than its own."""
    names = dict(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, FunctionType):
            names[name] = decorator(FunctionType(value.__code__, names))
    return names
