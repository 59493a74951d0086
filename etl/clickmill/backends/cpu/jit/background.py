"""This module compiles kernels in other processes, since Numba compiles one at a time in each.

The processes share nothing with their parent but the cache and its locks. They are new interpreters
rather than forks, so the parent may have threads, and its main script is not run again. If one
fails, the parent compiles the kernel itself when it needs it, and sees the error then.
"""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence

from clickmill.backends.cpu.jit import cache

MAX_PROCESSES = 3
"""Each takes about 150 MB and half a second to import Numba, so more would gain little."""
READER_MODULES = "text.parser", "parquet.page_headers"
"""A command that reads raw days starts with the kernels in one of these modules."""
LATER_MODULES = (
    "counting.hash_table",
    "counting.cross_products",
    "counting.columns",
    "counting.merging",
    "counting.bit_packing",
    "counting.look_up",
    "parquet.rows",
    "clustering.passes",
    "clustering.kmeans",
    "clustering.tiling",
    "clustering.seeding",
    "parquet.cells",
)
"""`clickmill run` then calls kernels in these modules, in this order. Only speed depends on it."""
LOG_MODULES = (
    "text.records",
    "counting.texts",
    "counting.text_index",
    "counting.lists",
    "parquet.strings",
)
"""A command that reads a user's own log starts with these, and needs no hash table of keys."""

_PACKAGE = "clickmill.backends.cpu"
_PROGRAM = f"import {_PACKAGE}.jit.kernels as kernels; kernels.compile_for_parent()"

_processes: list[subprocess.Popen[bytes]] = []
_reapers: list[threading.Thread] = []


def modules_after(module: str) -> list[str]:
    """Returns the modules whose kernels a command probably needs after a kernel in this one."""
    later = [f"{_PACKAGE}.{name}" for name in LATER_MODULES]
    if module.removeprefix(f"{_PACKAGE}.") in READER_MODULES:
        return later
    if module.removeprefix(f"{_PACKAGE}.") in LOG_MODULES:
        return [*(f"{_PACKAGE}.{name}" for name in LOG_MODULES[1:]), *later[1:]]
    return later[later.index(module) :] if module in later else [module]


def start(names: Sequence[str]) -> None:
    """Starts compiling these cache entries on the other cores, unless that is under way."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = min(cores - 1, len(names), MAX_PROCESSES)
    if not (count and cache.folder() and sys.executable):
        return
    flags = "-PB" if sys.dont_write_bytecode else "-P"
    command = [sys.executable, flags, "-c", _PROGRAM, str(os.getpid()), *names]
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    # The lock is held until the processes have ended. Without it, each of the workers on a machine
    # would start processes of its own.
    stack = contextlib.ExitStack()
    is_locked = stack.enter_context(cache.try_lock(f"host-{os.uname().nodename}"))
    is_idle = not any(process.returncode is None for process in _processes)
    with contextlib.suppress(OSError):
        for _ in range(count if is_locked and is_idle else 0):
            process = subprocess.Popen(
                command,
                env=os.environ | {"PYTHONPATH": import_path, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _processes.append(stack.enter_context(process))
    _reapers.append(threading.Thread(target=stack.close, name="compile", daemon=True))
    _reapers[-1].start()


@atexit.register
def stop() -> None:
    """Ends the processes and the threads that wait for them. Finished kernels stay in the cache."""
    while _processes:
        _processes.pop().kill()
    while _reapers:
        _reapers.pop().join()
