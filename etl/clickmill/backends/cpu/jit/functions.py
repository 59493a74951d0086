"""This module marks the functions that only kernels call, without importing Numba."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class _LazyModule:
    """A module that is imported when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._name), name)


# Intrinsics use these parts of Numba. A use outside a function would import Numba in every process.
types: Any = _LazyModule("numba.core.types")
cgutils: Any = _LazyModule("numba.core.cgutils")
arrayobj: Any = _LazyModule("numba.np.arrayobj")


class Helper:
    """A Python function that Numba compiles into each kernel that calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def _numba_type_(self) -> Any:
        """Numba reads this attribute of any object that compiled code names."""
        from clickmill.backends.cpu.jit import compiler

        return compiler.helper_type(self.function)


class _Intrinsic:
    """A function that writes LLVM IR into each kernel that calls it."""

    def __init__(self, definition: Callable[..., Any]) -> None:
        self._definition = definition

    @cached_property
    def _numba_type_(self) -> Any:
        from clickmill.backends.cpu.jit import compiler

        return compiler.intrinsic_type(self._definition)


def helper(function: Function) -> Function:
    """Marks a function that only kernels call. It is inlined into them."""
    return cast(Function, Helper(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Marks an operation that is written in LLVM IR, as `numba.extending.intrinsic` does."""
    return cast(Callable[..., Any], _Intrinsic(definition))
