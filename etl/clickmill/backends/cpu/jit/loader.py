"""This module loads a kernel's machine code into the process, with llvmlite."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding

METH_O = 0x8
"""With this flag, Python passes a C function the object that it is bound to, and one argument."""


class _PyMethodDef(ctypes.Structure):
    """The description of a C function in Python's C API."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def load(code: bytes, symbol: str, bound_to: Any) -> Callable[[tuple[Any, ...]], Any]:
    """Links an object file into the process, and returns its entry point. It is never unloaded."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    definition = _PyMethodDef(symbol.encode(), engine.get_function_address(symbol), METH_O)
    _keep_forever(definition)
    return _new_function(ctypes.addressof(definition), bound_to, None)  # type: ignore[no-any-return]


@cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    _keep_forever(engine)
    return engine


def _keep_forever(value: Any) -> None:
    """Leaks a reference, as a daemon thread may be in a kernel while Python frees its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
