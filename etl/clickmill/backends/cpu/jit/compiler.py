"""This module compiles a kernel to an object file that runs without Numba.

Left to itself, Numba optimizes each helper, wraps it for Python and generates its machine code, and
then optimizes it again inside the caller. Here Numba only translates functions to LLVM IR. A kernel
and its helpers are then inlined, vectorized and turned into machine code together, once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import numpy as np
from numba import extending
from numba.core import codegen, errors, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.np.numpy_support import from_dtype

from clickmill.backends.cpu.jit.entry_point import write_entry_point
from clickmill.backends.cpu.jit.signatures import ArrayType, Signature

_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    # Kernels allocate nothing, so they do not need Numba's reference counting.
    "_nrt": False,
}
_NUMBA_SYMBOLS = "numba_", "NRT_", "__svml_"
"""Functions whose names start like this exist only in a process that has imported Numba."""


def compile_kernel(function: Callable[..., Any], signature: Signature, symbol: str) -> bytes:
    """Returns an object file in which `symbol` is the kernel's entry point."""
    with global_compiler_lock, _translating_only() as context:
        dispatcher = _Dispatcher(function)
        argument_types = tuple(map(_numba_type, signature))
        dispatcher.compile(argument_types)
        compiled = dispatcher.overloads[argument_types]
        library = context.codegen().create_library(symbol)
        library.add_ir_module(write_entry_point(context, compiled, symbol))
        library.add_linking_library(compiled.library)
        library.finalize()
        return _machine_code(library, symbol)


def helper_type(function: Callable[..., Any]) -> Any:
    """Returns the Numba type of a helper."""
    dispatcher = _Dispatcher(function)
    _dispatchers.append(dispatcher)
    return types.Dispatcher(dispatcher)


_dispatchers: list[Any] = []
"""This keeps the helpers alive, because a Numba type has only a weak reference to its function."""


def intrinsic_type(definition: Callable[..., Any]) -> Any:
    """Returns the Numba type of an intrinsic."""

    @wraps(definition)
    def define(*arguments: Any) -> Any:
        if not (defined := definition(*arguments)):
            return None
        signature, generate = defined  # The signature may have INT, FLOAT or FLAG in it.
        return signature.replace(args=tuple(map(_numba_type, signature.args))), generate

    registered = extending.intrinsic(define)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(registered)


def _numba_type(declared: Any) -> Any:
    if isinstance(declared, ArrayType):
        dtype = _numba_type(declared.dtype)
        return types.Array(dtype, declared.ndim, declared.layout, readonly=not declared.is_written)
    if isinstance(declared, tuple):
        return types.Tuple([_numba_type(item) for item in declared])
    return from_dtype(np.dtype(declared)) if isinstance(declared, str) else declared


def _machine_code(library: Any, symbol: str) -> bytes:
    """Optimizes a library as Numba would for this CPU, and returns it as an object file."""
    module = library._final_module
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"  # This lets LLVM drop whatever it has inlined.
    passes, pass_builder = library.codegen._module_pass_manager()
    passes.run(module, pass_builder)
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and value.name.startswith(_NUMBA_SYMBOLS):
            raise TypeError(f"The kernel {symbol} needs {value.name}, which is a part of Numba.")
    return library.codegen._tm.emit_object(module)  # type: ignore[no-any-return]


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    """A Numba function that is translated once, whichever constants it is called with."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, targetoptions=dict(_OPTIONS))

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # To Numba, each constant is a type of its own. LLVM folds them anyway when it inlines.
        try:
            return super().get_call_template(tuple(map(types.unliteral, args)), kws)
        except errors.TypingError:  # An intrinsic may need to know the constant.
            # Numba has kept the error, whose frames would keep the caller's arrays alive.
            self._compiler._failed_cache.clear()
            return super().get_call_template(args, kws)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The LLVM IR of a function and of all that it calls, which cannot be run.

    Each function is still simplified by itself. Without that, some kernels are a third slower.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Codegen(codegen.JITCPUCodegen):  # type: ignore[misc]
    _library_class = _Library

    def set_env(self, name: str, environment: Any) -> None:
        """Does nothing, because only code that handles Python objects has an environment."""


@cache
def _codegen() -> _Codegen:
    cpu_target.target_context.refresh()  # This compiles Numba's own runtime, in the usual way.
    return _Codegen("clickmill")


@contextmanager
def _translating_only() -> Iterator[Any]:
    """Makes Numba produce `_Library` objects. The caller must hold Numba's compiler lock.

    The change is to Numba's one CPU context, because built-ins such as `min` are compiled in that.
    It is undone afterwards, as the user's program may use Numba too.
    """
    context = cpu_target.target_context
    usual_codegen, context._internal_codegen = context._internal_codegen, _codegen()
    try:
        yield context
    finally:
        context._internal_codegen = usual_codegen
