"""This module describes the arguments of a kernel, and checks the arguments of a call.

A signature is a tuple of argument types. Each is a scalar type, an array type, or a tuple of types.
"""

from typing import Any, NamedTuple

import numpy as np

# A scalar type is the name of a NumPy dtype.
INT = "int64"
FLOAT = "float64"
FLAG = "bool"

Signature = tuple[Any, ...]


class ArrayType(NamedTuple):
    """The type of an array argument."""

    dtype: str
    ndim: int
    layout: str
    """Either "C" for a C-contiguous array, or "A" for an array with any strides."""
    is_written: bool

    def copy(self, *, layout: str) -> "ArrayType":
        """Returns this type with another layout."""
        return self._replace(layout=layout)


def reads(dtype: str, ndim: int = 1) -> ArrayType:
    """Returns the type of a C-contiguous array that a kernel only reads."""
    return ArrayType(_numpy_name(dtype), ndim, "C", is_written=False)


def writes(dtype: str, ndim: int = 1) -> ArrayType:
    """Returns the type of a C-contiguous array that a kernel may write to."""
    return ArrayType(_numpy_name(dtype), ndim, "C", is_written=True)


def _numpy_name(dtype: str) -> str:
    return "bool" if dtype in ("boolean", "bool_") else dtype


def accepts(expected: Any, value: Any) -> bool:
    """Returns whether the value may be passed for a type. A signature is the type of a tuple.

    This chooses the signature to load. Its entry point then makes the same checks on each call.
    """
    if isinstance(expected, ArrayType):
        return (
            isinstance(value, np.ndarray)
            and (value.dtype, value.ndim) == (np.dtype(expected.dtype), expected.ndim)
            and (value.flags.c_contiguous or expected.layout == "A")
            and (value.flags.writeable or not expected.is_written)
        )
    if isinstance(expected, tuple):
        return (
            type(value) is tuple
            and len(value) == len(expected)
            and all(map(accepts, expected, value))
        )
    return True  # The entry point converts a scalar, and raises TypeError if it cannot.


def expected_objects(expected: Any) -> Any:
    """Returns the objects that an entry point compares with: a class and a dtype for each array."""
    if isinstance(expected, ArrayType):
        return np.ndarray, np.dtype(expected.dtype)
    return tuple(map(expected_objects, expected)) if isinstance(expected, tuple) else None


def describe(value: Any) -> str:
    """Returns the type of an argument, for an error message."""
    if isinstance(value, np.ndarray):
        access = "writable" if value.flags.writeable else "read-only"
        layout = "contiguous" if value.flags.c_contiguous else "strided"
        return f"{access} {layout} {value.ndim}-D {value.dtype} array"
    if type(value) is tuple:
        return f"({', '.join(map(describe, value))})"
    return type(value).__name__
