"""This module implements the host build, a `Device` that simulates a GPU on the CPU.

The host's C++ compiler builds the CUDA source, and the kernels run on NumPy arrays. That checks the
GPU backend's results where there is no GPU, but says nothing about its speed.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.environment import ON_HOST, visible_ids
from clickmill.backends.gpu.source import kernel_file
from clickmill.caches import cache_folder
from clickmill.errors import ResourceError

MEMORY_BYTES = 8_000_000_000
"""A simulated GPU reports this much memory."""
MAX_ARGUMENTS = 14
"""`launch_on_host` in host.h passes this many 64-bit arguments to every kernel."""

_COMPILER_OPTIONS = "-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"


class HostDevice(Device):
    """A simulated GPU, which runs the kernels on the CPU.

    $CXX names the compiler, and $CXXFLAGS adds options such as -DHOST_THREADS=4.
    """

    xp: Any = np

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._compile_lock = threading.Lock()

    @staticmethod
    def list_gpus() -> list[tuple[str, int]]:
        """Returns a simulated GPU for each entry of CUDA_VISIBLE_DEVICES, and at least one."""
        ids = visible_ids()
        count = len(ids) if ids else 1
        return [("host build", MEMORY_BYTES)] * count

    @staticmethod
    def driver_version() -> None:
        return None

    def launch(self, source: str, name: str, items: int, *arguments: DeviceArray | int) -> None:
        with self._compile_lock:
            if source not in self._libraries:
                self._libraries[source] = _load_library(kernel_file("host.h") + source)
            library = self._libraries[source]
        values = [self.address(arg) if isinstance(arg, np.ndarray) else arg for arg in arguments]
        library.launch_on_host(library[name], (ctypes.c_int64 * MAX_ARGUMENTS)(*values))

    def wait(self) -> None:
        """Does nothing, since launches and copies are synchronous here."""

    def address(self, array: DeviceArray) -> int:
        return int(array.ctypes.data)

    def persistent_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return self.xp.empty(shape, dtype)

    def free_bytes(self) -> int:
        return MEMORY_BYTES

    def free_unused_memory(self) -> None:
        """Does nothing, since NumPy keeps no memory pool."""

    def select(self) -> None:
        """Does nothing, since all simulated GPUs are the same CPU."""

    def new_stream(self) -> Any:
        return nullcontext()

    def pinned(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def _upload_small(self, array: Array) -> DeviceArray:
        copy = self.xp.empty(array.shape, array.dtype)
        self._copy(array, copy)
        return copy

    def _download(self, array: DeviceArray) -> Array:
        copy = np.empty(array.shape, array.dtype)
        self._copy(array, copy)
        return copy

    def _copy(self, source: Any, target: Any) -> None:
        np.copyto(target, source)


def _load_library(source: str) -> ctypes.CDLL:
    """Loads the source as a shared library, and compiles it first unless it is cached."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *_COMPILER_OPTIONS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    digest = hashlib.sha256(repr([platform.machine(), command, source]).encode()).hexdigest()
    file_name = f"{digest[:16]}.so"
    cache = cache_folder("cuda-on-host")
    if cache and (cache / file_name).exists():
        return ctypes.CDLL(str(cache / file_name))
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        path = Path(folder, file_name)
        _compile([*command, "-o", str(path), "-x", "c++", "-"], source)
        if cache:
            path = path.replace(cache / file_name)
        return ctypes.CDLL(str(path))


def _compile(command: list[str], source: str) -> None:
    remedy = f"Install a C++17 compiler or name one in CXX, or unset {ON_HOST}."
    try:
        result = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as error:
        raise ResourceError(
            f"{ON_HOST} is set, but the compiler {command[0]} does not start ({error.strerror}).\n"
            f"{remedy}"
        ) from None
    if result.returncode:
        raise ResourceError(
            f"{ON_HOST} is set, but {command[0]} could not build the kernels:\n"
            f"{result.stderr.strip()}\n{remedy}"
        )
