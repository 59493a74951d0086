"""This module compiles each kernel with Numba once, and loads it from a disk cache afterwards."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import config
from numba.core.caching import FunctionCache

from clickmill.caches import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need neither the GIL nor Numba's reference counting.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}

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

    The function is compiled, or loaded from the cache, when its module is imported.
    """

    def load(function: Function) -> Function:
        dispatcher: Any = numba.njit(**_OPTIONS)(function)
        if folder := _kernel_folder():
            dispatcher._cache = _KernelCache(function, folder)
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return cast(Function, dispatcher)

    return load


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
def _kernel_folder() -> Path | None:
    """Returns the cache folder, which is named by a hash of all the source that kernels use.

    Numba notices a change to a kernel's own file, but not to the helpers and constants that it
    inlines from other files.
    """
    package = Path(__file__).parent
    constant_files = "../tiles.py", "../parquet_chunks.py", "../../arrays.py", "../../schema.py"
    sources = [*sorted(package.rglob("*.py")), *(package / name for name in constant_files)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    digest.update(f"{numba.__version__} {os.environ.get('NUMBA_BOUNDSCHECK')}".encode())
    return cache_folder(digest.hexdigest()[:16], os.environ.get("NUMBA_CACHE_DIR"))
