"""This package turns Python functions into kernels. Their modules use it in place of Numba.

Numba compiles a kernel when it is first called, and the machine code goes into a cache on disk. A
later process loads that code with llvmlite alone, because importing Numba takes longer than many
commands do.

- signatures.py describes a kernel's arguments, and checks the ones that it is given.
- functions.py holds the decorators, and kernels.py the object that Python calls.
- compiler.py and entry_point.py produce the machine code. Only they import Numba.
- cache.py stores the machine code, and loader.py makes it callable.
- background.py compiles the kernels that will be needed next, on the other cores.
"""

from clickmill.backends.cpu.jit.functions import arrayobj, cgutils, helper, intrinsic, types
from clickmill.backends.cpu.jit.kernels import kernel, load_kernels
from clickmill.backends.cpu.jit.signatures import FLAG, FLOAT, INT, reads, writes

__all__ = [
    "FLAG",
    "FLOAT",
    "INT",
    "arrayobj",
    "cgutils",
    "helper",
    "intrinsic",
    "kernel",
    "load_kernels",
    "reads",
    "types",
    "writes",
]
