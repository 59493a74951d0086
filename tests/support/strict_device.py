"""This module makes the host build reject what would go wrong on a real GPU.

With plain NumPy, a host array that reaches a kernel or a copy that nobody waits for would go
unnoticed. Here device arrays are a class of their own, launches are checked against the kernels'
signatures, new memory is filled with garbage, and copies are complete only after a wait.
"""

import functools
import re
import threading
import weakref

import numpy as np

from clickmill.backends.gpu.host_device import HostDevice

PROVEN_FUNCTIONS = {"argsort", "cumsum", "empty", "flatnonzero", "full", "zeros"}
"""The GPU backend may use only these CuPy functions, which have run on a GPU."""
GARBAGE = 0xCD
DTYPES = {
    "bool": ["bool"],
    "u8": ["uint8"],
    "int": ["int32"],
    "u32": ["uint32"],
    "i64": ["int64"],
    "u64": ["uint64", "int64"],
    "float": ["float32"],
    "double": ["float64"],
    "Entry": ["uint64"],
    "LineRules": ["int64"],
    "Segment": ["int64"],
}
"""The NumPy types that a kernel's pointer parameter accepts, by its C type."""


class Memory:
    """A record of the bytes in each live device array, and of their peak total."""

    def __init__(self):
        self.sizes = {}
        self.peak = 0

    def track(self, array):
        """Counts an array's bytes until it is freed."""
        self.sizes[id(array)] = array.nbytes
        self.peak = max(self.peak, sum(self.sizes.copy().values()))
        weakref.finalize(array, self.sizes.pop, id(array))


memory = Memory()


def _unwrap(value):
    """Unwraps device arrays for NumPy, and rejects host arrays."""
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if type(value) is np.ndarray and value.ndim:
        raise TypeError("A host array was used on the device.")
    return value.view(np.ndarray) if isinstance(value, DeviceArray) else value


def _on_device(function, *arguments, **options):
    """Calls a NumPy function on device arrays, and returns the result as a new device array."""
    result = function(*_unwrap(arguments), **{name: _unwrap(v) for name, v in options.items()})
    if "out" in options:
        return options["out"][0]
    if not isinstance(result, np.ndarray):
        raise TypeError("A device array was read without a download.")
    owner = DeviceArray(result.shape, result.dtype)
    owner.view(np.ndarray)[...] = result
    if function is np.empty:
        owner.view(np.ndarray).reshape(-1).view(np.uint8)[:] = GARBAGE
    memory.track(owner)
    return owner


def _refuse(*_):
    raise TypeError("A device array was read without a download.")


class DeviceArray(np.ndarray):
    """A NumPy array that, like memory on a GPU, cannot be read without a download."""

    __bool__ = __int__ = __index__ = __iter__ = tolist = tobytes = item = _refuse
    data = property(_refuse)

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _on_device(getattr(ufunc, method), *arguments, **options)

    def __array_function__(self, function, *_):
        raise TypeError(f"A device array was passed to NumPy's {function.__name__}.")

    def __getitem__(self, index):
        if isinstance(index, np.ndarray):
            return _on_device(np.ndarray.__getitem__, self, index)
        item = super().__getitem__(index)
        return item if isinstance(item, DeviceArray) else _refuse()

    def __setitem__(self, index, value):
        _unwrap(self)[_unwrap(index)] = _unwrap(value)


class _ArrayModule:
    """A stand-in for the `cupy` module that offers only PROVEN_FUNCTIONS."""

    def __getattr__(self, name):
        if name not in PROVEN_FUNCTIONS:
            raise AttributeError(f"{name} is not among the functions that have run on a GPU.")
        return functools.partial(_on_device, getattr(np, name))


@functools.cache
def signatures(source):
    """Returns each kernel's parameters, each as its type, a star for a pointer, and its name."""
    return {
        name: [re.fullmatch(r"\s*(?:const )?(\w+)(\*?) (\w+)", p).groups() for p in ps.split(",")]
        for name, ps in re.findall(r"^KERNEL (\w+)\((.*?)\) \{", source, re.MULTILINE | re.DOTALL)
    }


class StrictDevice(HostDevice):
    """A simulated GPU that checks every launch, and completes copies only in `wait`."""

    xp = _ArrayModule()

    def __init__(self, index):
        super().__init__(index)
        self._pending = threading.local()

    def launch(self, source, name, items, *arguments):
        assert self.stream
        assert items > 0, name
        for (c_type, is_pointer, parameter), argument in zip(
            signatures(source)[name], arguments, strict=True
        ):
            if not is_pointer:
                assert (c_type, type(argument)) == ("i64", int), (name, parameter)
            elif type(argument) is int:
                assert argument == 0, (name, parameter)
            else:
                assert isinstance(argument, DeviceArray), (name, parameter)
                assert argument.dtype.name in DTYPES[c_type], (name, parameter)
                assert argument.flags.c_contiguous or parameter in ("keys", "missing"), name
        super().launch(source, name, items, *arguments)

    def wait(self):
        for source, target, content in vars(self._pending).pop("copies", []):
            if isinstance(source, DeviceArray):
                target[:] = content
            else:
                assert np.array_equal(source, content), "A pinned buffer changed during its copy."

    def _upload_small(self, array):
        return _on_device(lambda: array)

    def _download(self, array):
        assert isinstance(array, DeviceArray)
        if hasattr(self._thread, "stream"):
            self.wait()
        return _unwrap(array).copy()

    def _copy(self, source, target):
        assert isinstance(source, DeviceArray) != isinstance(target, DeviceArray)
        assert source.flags.c_contiguous
        assert target.flags.c_contiguous
        assert source.nbytes == target.nbytes
        content = source.view(np.ndarray).copy()
        target.view(np.ndarray)[:] = GARBAGE if isinstance(source, DeviceArray) else content
        vars(self._pending).setdefault("copies", []).append((source, target, content))
