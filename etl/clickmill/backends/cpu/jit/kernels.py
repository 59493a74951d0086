"""This module holds the kernels that Python calls, and gets their machine code on first use."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, cast

from clickmill.backends.cpu.jit import background, cache
from clickmill.backends.cpu.jit.functions import Function, Helper
from clickmill.backends.cpu.jit.signatures import Signature, accepts, describe, expected_objects
from clickmill.backends.notices import announce_compilation

MAX_WAIT_SECONDS = 10
"""How long to wait for another process that is compiling the same kernel. It may be suspended."""
POLL_SECONDS = 0.005

EntryPoint = Callable[[tuple[Any, ...]], Any]

_variants: list["Variant"] = []
"""The variants of all kernels, in the order of their declaration."""
_loading_lock = threading.Lock()
# A fork waits for the lock, because the child would not have the thread that releases it.
os.register_at_fork(
    before=_loading_lock.acquire,
    after_in_parent=_loading_lock.release,
    after_in_child=_loading_lock.release,
)


class KernelError(RuntimeError):
    """One of Numba's checks failed in a kernel. Kernels report bad input through their results.

    Numba checks a range's step and an assignment's shapes, and with NUMBA_BOUNDSCHECK=1 each index.
    """


def kernel(*signatures: Signature) -> Callable[[Function], Function]:
    """Marks a function that Python calls, with these argument types only.

    The function runs without the GIL. It may return None, a scalar or a tuple of scalars. It is
    compiled, or loaded from the cache, when it is first called.
    """

    def declare(function: Function) -> Function:
        return cast(Function, Kernel(function, signatures))

    return declare


class Kernel(Helper):
    """A compiled function that checks its arguments. Other kernels may call it like a helper."""

    def __init__(self, function: Callable[..., Any], signatures: Sequence[Signature]) -> None:
        super().__init__(function)
        assert not function.__closure__, "The cache cannot tell the closures of a function apart."
        source_digest = cache.source_digest(function.__module__)
        self.variants = [
            Variant(function, signature, source_digest, is_first=not index)
            for index, signature in enumerate(signatures)
        ]
        self._entry_points: tuple[EntryPoint, ...] = ()
        _variants.extend(self.variants)

    def __call__(self, *arguments: Any) -> Any:
        for entry_point in self._entry_points:
            result = entry_point(arguments)
            if result is not NotImplemented:
                break
        else:
            entry_point = self._variant_for(arguments).load()
            self._entry_points += (entry_point,)
            result = entry_point(arguments)
        if result is Ellipsis:
            raise KernelError(
                f"The kernel {self.function.__name__} raised an exception. This is a bug."
            )
        return result

    def _variant_for(self, arguments: tuple[Any, ...]) -> "Variant":
        for variant in self.variants:
            if accepts(variant.signature, arguments):
                return variant
        raise TypeError(f"The kernel {self.function.__name__} cannot take {describe(arguments)}.")


@dataclass(eq=False)
class Variant:
    """A kernel with one of its signatures, which is the unit that is compiled and cached."""

    function: Callable[..., Any]
    signature: Signature
    source_digest: str
    is_first: bool
    """Whether this is the kernel's first signature, which should be the one that jobs use."""
    _code: bytes | None = None
    _entry_point: EntryPoint | None = None

    @cached_property
    def name(self) -> str:
        """Returns the name of the cache entry, which is also the symbol of the entry point."""
        identity = self.function.__module__, self.function.__qualname__, self.signature
        return cache.entry_name(self.function.__name__, f"{identity} {self.source_digest}")

    def load(self, upcoming: Sequence["Variant"] | None = None) -> EntryPoint:
        """Returns the entry point, which takes a tuple of arguments.

        If the variant has to be compiled, other processes compile the `upcoming` ones meanwhile.
        """
        from clickmill.backends.cpu.jit import loader

        with _loading_lock:
            if self._entry_point is None:
                if not self.is_compiled():
                    self._compile_among(_likely_after(self) if upcoming is None else upcoming)
                assert self._code
                self._entry_point = loader.load(
                    self._code, self.name, expected_objects(self.signature)
                )
            return self._entry_point

    def is_compiled(self) -> bool:
        """Returns whether the machine code is at hand, after looking for it in the cache."""
        self._code = self._code or cache.read(self.name)
        return self._code is not None

    def try_compile(self) -> bool:
        """Compiles the variant, unless another process is doing so. Returns whether it is done."""
        with cache.try_lock(self.name) as is_locked:
            if is_locked and not self.is_compiled():
                self._compile()
        return is_locked

    def _compile(self) -> None:
        from clickmill.backends.cpu.jit import compiler

        self._code = compiler.compile_kernel(self.function, self.signature, self.name)
        cache.write(self.name, self._code)

    def _compile_among(self, upcoming: Sequence["Variant"]) -> None:
        """Compiles this variant. While another process does that, it compiles upcoming ones."""
        announce_compilation()
        others = [other for other in upcoming if other is not self and not other.is_compiled()]
        background.start([other.name for other in others])
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while not (self.is_compiled() or self.try_compile()):
            if time.monotonic() > deadline:
                self._compile()
                return
            if others:
                others.pop(0).try_compile()
            else:
                time.sleep(POLL_SECONDS)


def _all_variants() -> list[Variant]:
    """Imports the whole backend, and returns the variants of its kernels."""
    from clickmill.backends import cpu

    for module in cpu.EXPORTS:
        import_module(f"{cpu.__name__}.{module}")
    return _variants


def _likely_after(needed: Variant) -> list[Variant]:
    """Returns the variants that a command probably needs after this one, the soonest first."""
    modules = background.modules_after(needed.function.__module__)
    return [
        variant
        for module in modules
        for variant in _all_variants()
        if variant.function.__module__ == module and variant.is_first
    ]


def load_kernels() -> None:
    """Loads every kernel now, so that no later call waits and forked processes share the code."""
    variants = _all_variants()
    for variant in variants:
        variant.load(upcoming=variants)
    background.stop()


def compile_for_parent() -> None:
    """Runs a process of background.py. Its arguments are the parent's id and names of variants."""
    gc.disable()  # The process is short-lived.
    parent, *names = sys.argv[1:]
    variants = {variant.name: variant for variant in _all_variants()}
    for name in names:
        # A name is unknown if the source has changed since the parent started.
        if name in variants and os.getppid() == int(parent):
            variants[name].try_compile()
    os._exit(0)
