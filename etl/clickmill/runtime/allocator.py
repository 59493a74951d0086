"""This module tunes glibc's allocator for a process whose threads run one task after another."""

import ctypes
import platform

# These are parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3

KEPT_BYTES = 1 << 26
"""A thread's heap keeps this much freed memory, which is about what a part's codes take."""
MAX_HEAP_ARRAY_BYTES = 1 << 23
"""A larger array is mapped on its own, and goes back to the system when it is freed."""


def keep_freed_memory() -> None:
    """Lets a task reuse the memory of the one before, since each fresh page costs a fault.

    This affects the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        mallopt(M_TOP_PAD, KEPT_BYTES)
        mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ARRAY_BYTES)
