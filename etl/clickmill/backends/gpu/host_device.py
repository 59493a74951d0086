"""The host build: the CUDA source, built by the host's C++ compiler and run on NumPy arrays.

It checks the GPU backend where there is no GPU, and says nothing about its speed.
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
"""The size that the pretended GPU reports."""
MAX_ARGUMENTS = 14
"""`launch_on_host` in host.h passes this many words."""

_OPTIONS = "-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"


class HostDevice(Device):
    """$CXX names the compiler, and $CXXFLAGS adds options such as -DHOST_THREADS=4."""

    xp: Any = np

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._building = threading.Lock()

    @staticmethod
    def cards() -> list[tuple[str, int]]:
        """There is a pretended GPU for each entry of CUDA_VISIBLE_DEVICES, or else one."""
        return [("host build", MEMORY_BYTES)] * len(visible_ids() or ["0"])

    @staticmethod
    def driver_version() -> None:
        return None

    def launch(self, source: str, name: str, items: int, *arguments: DeviceArray | int) -> None:
        with self._building:
            if source not in self._libraries:
                self._libraries[source] = _library(kernel_file("host.h") + source)
            library = self._libraries[source]
        words = [self.address(each) if isinstance(each, np.ndarray) else each for each in arguments]
        library.launch_on_host(library[name], (ctypes.c_int64 * MAX_ARGUMENTS)(*words))

    def wait(self) -> None:
        """Every launch and copy has ended by the time that it returns."""

    def address(self, array: DeviceArray) -> int:
        return int(array.ctypes.data)

    def lasting_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return self.xp.empty(shape, dtype)

    def free_bytes(self) -> int:
        return MEMORY_BYTES

    def free_unused_memory(self) -> None:
        """NumPy keeps no pool."""

    def select(self) -> None:
        """There is nothing to select."""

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


def _library(source: str) -> ctypes.CDLL:
    """Builds the source, unless the cache has it from the same command."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *_OPTIONS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    name = hashlib.sha256(repr([platform.machine(), command, source]).encode()).hexdigest()[:16]
    cache = cache_folder("cuda-on-host")
    if cache and (cache / f"{name}.so").exists():
        return ctypes.CDLL(str(cache / f"{name}.so"))
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, f"{name}.so")
        _compile([*command, "-o", str(built), "-x", "c++", "-"], source)
        return ctypes.CDLL(str(built.replace(cache / built.name) if cache else built))


def _compile(command: list[str], source: str) -> None:
    remedy = f"Install a C++17 compiler or name one in CXX, or unset {ON_HOST}."
    try:
        ended = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as error:
        raise ResourceError(
            f"{ON_HOST} is set, and {command[0]} does not start ({error.strerror}).\n{remedy}"
        ) from None
    if ended.returncode:
        raise ResourceError(
            f"{ON_HOST} is set, and {command[0]} could not build the kernels:\n"
            f"{ended.stderr.strip()}\n{remedy}"
        )
