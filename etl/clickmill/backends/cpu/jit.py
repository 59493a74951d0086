"""This module compiles each kernel with Numba once, and loads it from a disk cache afterwards."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import config
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from clickmill.caches import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need neither the GIL nor Numba's reference counting.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}

_IMPORT = re.compile(r"^from (clickmill[\w.]*) import (\([^)]*|.*)", re.MULTILINE)

# These are the types of scalar arguments in a kernel's signature.
INT = types.int64
FLAG = types.boolean


def reads(dtype: str, ndim: int = 1) -> Any:
    """Returns the Numba type of a C-contiguous array that a kernel only reads."""
    return types.Array(getattr(types, dtype), ndim, "C", readonly=True)


def writes(dtype: str, ndim: int = 1) -> Any:
    """Returns the Numba type of a C-contiguous array that a kernel may write to."""
    return types.Array(getattr(types, dtype), ndim, "C")


def helper(function: Function) -> Function:
    """Marks a function that only kernels call. Numba inlines it into them."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def kernel(*signatures: tuple[Any, ...]) -> Callable[[Function], Function]:
    """Marks a function that Python calls, and compiles it for these argument types only.

    The function is compiled, or loaded from the cache, when it is first called.
    """

    def declare(function: Function) -> Function:
        return cast(Function, _Kernel(function, signatures))

    return declare


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    """A Numba function that gets its declared signatures, and no others, on first use."""

    def __init__(self, function: Callable[..., Any], signatures: Sequence[Any]) -> None:
        super().__init__(
            function, targetoptions={"nopython": True, "boundscheck": None, **_OPTIONS}
        )
        self._declared_signatures = signatures
        # The source is read now, because it may have changed by the time of the first call.
        self._digest = _source_digest(function.__module__)

    def _load(self) -> None:
        with global_compiler_lock:
            if not self._can_compile:
                return
            if folder := cache_folder(self._digest, os.environ.get("NUMBA_CACHE_DIR")):
                self._cache = _KernelCache(self.py_func, folder)
            for signature in self._declared_signatures:
                self.compile(signature)
            self.disable_compile()

    def _compile_for_args(self, *args: Any) -> Any:
        """Numba calls this when Python first calls the kernel, and then calls the result."""
        self._load()
        return self

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Numba calls this when it compiles another kernel that calls this one."""
        self._load()
        return super().get_call_template(args, kws)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A Numba cache that lives in clickmill's own folder, and survives damage or a full disk."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        # Numba reads the folder from its global settings, which belong to the user.
        settings: Any = config
        user_cache_dir = settings.CACHE_DIR
        settings.CACHE_DIR = str(folder)
        try:
            super().__init__(function)
        finally:
            settings.CACHE_DIR = user_cache_dir

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first spends 0.4 s setting up the compiler, which cached code never uses.
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # A damaged entry costs a compilation, and is then replaced.
            self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError:  # A full disk loses the cache, not the job.
            return


@cache
def _source_digest(module: str) -> str:
    """Returns a hash of all the source that a module's kernels can use.

    Numba notices a change to a kernel's own file, but not to the helpers and constants that it
    inlines from other files.
    """
    sources = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in sources:
            sources[name] = _source(name)
            pending += _imported_modules(sources[name])
    digest = hashlib.sha256(repr(sorted(sources.items())).encode())
    digest.update(f"{numba.__version__} {os.environ.get('NUMBA_BOUNDSCHECK')}".encode())
    return digest.hexdigest()[:16]


@cache
def _source(module: str) -> str:
    """Returns the source of one of clickmill's modules, or "" if the name is not a module's."""
    path = Path(__file__).parents[3].joinpath(*module.split("."))
    for file in path.with_suffix(".py"), path / "__init__.py":
        if file.is_file():
            return file.read_text("utf-8")
    return ""


def _imported_modules(source: str) -> Iterator[str]:
    """Yields every name in the source's imports from clickmill that may be a module's."""
    for module, names in _IMPORT.findall(source):
        yield module
        yield from (f"{module}.{name}" for name in re.findall(r"\w+", names))
